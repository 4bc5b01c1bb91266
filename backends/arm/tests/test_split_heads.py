import pytest
import torch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from torch import nn

from etnpu.backends.arm.tests import harness
from etnpu.exir.tests.toy import assert_matches

pytestmark = pytest.mark.usefixtures("installed")

U85_PROFILE = harness.spec("u85").tosa_spec


class WindowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.bias = nn.Parameter(torch.randn(2, 6, 6))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(((q @ k.transpose(-1, -2) + self.bias).softmax(-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.slow
def test_quantized_attention_has_one_transpose_in_the_profile_of_ethos_u85():
    model, inputs = WindowAttention(), (torch.randn(3, 6, 16),)
    program = harness.export(model, inputs, "u85")
    edge = harness.lower_program(program, "tosa-int", compile_spec=TosaCompileSpec(U85_PROFILE))
    assert harness.tosa_ops(edge).count("TRANSPOSE") == 1
    assert_matches(harness.run(edge, inputs)[0], [model(*inputs).detach()], harness.TOLERANCE["tosa-int"])


@pytest.mark.slow
def test_vela_takes_split_heads():
    harness.check(WindowAttention(), (torch.randn(3, 6, 16),), "u85", whole=True)
