import pytest
import torch
from executorch import exir
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.exir.dialects._ops import ops as exir_ops
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from etnpu.backends.arm._passes.propagate_view_copy_permute_pass import PropagateTosaViewCopyPermutePass
from etnpu.backends.arm._passes.split_heads import SplitHeadsPass
from etnpu.backends.arm.tests import harness
from etnpu.backends.transforms.layout.propagate_view_copy_permute_pass import PERMUTE
from etnpu.exir.tests.toy import Fn, assert_matches

pytestmark = pytest.mark.usefixtures("installed")

BMM, MATMUL = exir_ops.edge.aten.bmm.default, exir_ops.backend.tosa.MATMUL.default
U85_PROFILE = harness.spec("u85").tosa_spec

# What may happen to scores of shape [batch, heads, queries, keys], with a mask of that shape.
WITHIN_A_HEAD = {
    "softmax": lambda scores, mask: scores.softmax(-1),
    "softmax of queries": lambda scores, mask: scores.softmax(-2),
    "full mask": lambda scores, mask: scores + mask,
    "bias for each head": lambda scores, mask: scores + mask[0],
    "padding mask": lambda scores, mask: scores + mask[:, :1, :1],
    "square": lambda scores, mask: scores * scores,
    "centre": lambda scores, mask: scores - scores.mean(-1).unsqueeze(-1),
    "flat bias": lambda scores, mask: (scores.flatten(0, 1) + mask.flatten(0, 1)[:, :1]).view_as(scores),
    "shift": lambda scores, mask: torch.cat([scores[..., 1:], mask[..., :1]], -1),
}
ACROSS_HEADS = {
    "softmax of heads": lambda scores, mask: scores.softmax(1),
    "softmax of the batch": lambda scores, mask: scores.softmax(0),
    "flat flip": lambda scores, mask: scores.flatten(0, 1).flip(0).view_as(scores),
    "flat softmax": lambda scores, mask: scores.flatten(1).softmax(1).view_as(scores),
    "first head": lambda scores, mask: scores - scores[:, :1],
    "heads as batch": lambda scores, mask: (scores.view(len(mask[0]), -1) * mask[0, :, 0, :1]).view_as(scores),
}
STEPS = WITHIN_A_HEAD | ACROSS_HEADS


def retarget(module, old, new):
    for node in module.graph.find_nodes(op="call_function", target=old):
        with module.graph.inserting_before(node):
            twin = module.graph.call_function(new, node.args)
        node.replace_all_uses_with(twin, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()


def permutes(module):
    return len(module.graph.find_nodes(op="call_function", target=PERMUTE))


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.integers(1, 4), *[st.integers(2, 4)] * 4),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=3),
    shares_keys=st.booleans(),
    returns_scores=st.booleans(),
)
@example(sizes=(2, 3, 4, 5, 2), steps=list(WITHIN_A_HEAD), shares_keys=False, returns_scores=False)
@example(sizes=(2, 2, 2, 2, 2), steps=list(ACROSS_HEADS), shares_keys=False, returns_scores=False)
def test_split_attention_keeps_its_values_and_gains_no_transpose(sizes, steps, shares_keys, returns_scores):
    batch, heads, queries, keys, depth = sizes

    def attention(q, k, v, mask):
        q, k, v = (x.unflatten(-1, (heads, depth)).transpose(1, 2) for x in (q, k, v))
        scores = q @ k.transpose(-1, -2)
        for step in steps:
            scores = STEPS[step](scores, mask)
        result = (scores @ (k if shares_keys else v)).transpose(1, 2).flatten(2)
        return (result, scores) if returns_scores else (result,)

    inputs = [torch.randn(batch, tokens, heads * depth) for tokens in (queries, keys, keys)]
    inputs.append(torch.randn(batch, heads, queries, keys))
    module = exir.to_edge(torch.export.export(Fn(attention), tuple(inputs))).exported_program().graph_module
    propagation = PropagateTosaViewCopyPermutePass(U85_PROFILE)
    retarget(module, BMM, MATMUL)
    before = permutes(propagation(module).graph_module)
    SplitHeadsPass(propagation)(module)
    retarget(module, MATMUL, BMM)

    torch.testing.assert_close(tuple(module(*inputs)), attention(*inputs))
    assert permutes(module) <= before
    if batch > 1 and set(steps) <= set(WITHIN_A_HEAD) and not (shares_keys or returns_scores):
        assert permutes(module) == 1


class WindowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.bias = nn.Parameter(torch.randn(2, 6, 6))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return self.out(((q @ k.transpose(-1, -2) + self.bias).softmax(-1) @ v).transpose(1, 2).flatten(2))


def test_quantized_attention_has_one_transpose_in_the_profile_of_ethos_u85():
    model, inputs = WindowAttention(), (torch.randn(3, 6, 16),)
    program = harness.export(model, inputs, "u85")
    edge = harness.lower_program(program, "tosa-int", compile_spec=TosaCompileSpec(U85_PROFILE))
    assert harness.tosa_ops(edge).count("TRANSPOSE") == 1
    assert_matches(harness.run(edge, inputs)[0], [model(*inputs).detach()], harness.TOLERANCE["tosa-int"])


def test_vela_takes_split_heads():
    harness.check(WindowAttention(), (torch.randn(3, 6, 16),), "u85", whole=True)
