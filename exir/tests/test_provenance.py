import pytest
import torch
from torch.fx import Graph

from etnpu.exir.graph.provenance import source_line

MODEL = ("/lib/site-packages/transformers/modeling_llama.py", "hidden = self.norm(hidden)")
OWN_CALL = ("/home/net.py", "return self.inner(*args, **kwargs)")
WRAPPER = ("/lib/site-packages/kernels/layer.py", "return func(self, *args, **kwargs)")
TORCH = (torch.nn.modules.linear.__file__, "return F.linear(input, self.weight, self.bias)")
PASS = ("/lib/site-packages/executorch/backends/qualcomm/_passes/decompose_roll.py", "return torch.cat(parts)")


@pytest.mark.parametrize(
    ("frames", "wanted"),
    [([MODEL, WRAPPER, TORCH], MODEL), ([MODEL, PASS], MODEL), ([MODEL, OWN_CALL, TORCH], OWN_CALL), ([TORCH], None)],
)
def test_the_source_line_is_the_models(frames, wanted):
    node = Graph().placeholder("x")
    node.meta["stack_trace"] = "".join(f'  File "{file}", line 7, in forward\n    {code}\n' for file, code in frames)
    assert source_line(node) == (wanted and "{}:7: {}".format(*wanted))
