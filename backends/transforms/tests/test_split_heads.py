import pytest
import torch
from executorch import exir
from hypothesis import example, given, settings, strategies as st

from etnpu.backends.transforms.propagate_view_copy_permute_pass import PropagateViewCopyPermutePass
from etnpu.backends.transforms.split_heads import SplitHeadsPass
from etnpu.backends.transforms.tests.random_graphs import PERMUTE, aten, nodes_of
from etnpu.exir.tests.toy import Fn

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


def rotated(x):
    return x + torch.cat([-x[..., 1:], x[..., :1]], -1)


# How Q, K and V, as [batch, heads, tokens, depth], come from one tensor of [batch, tokens, 3 * heads * depth].
SOURCES = {
    "chunks": lambda x, heads: [part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in x.chunk(3, -1)],
    "packed": lambda x, heads: x.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind(),
    "packed by head": lambda x, heads: x.unflatten(-1, (heads, 3, -1)).transpose(1, 2).unbind(3),
    "rotated": lambda x, heads: [rotated(part) for part in SOURCES["chunks"](x, heads)],
    "shared keys": lambda x, heads: [SOURCES["chunks"](x, heads)[at] for at in (0, 1, 1)],
    "grouped": lambda x, heads: [
        part[:, :: (2, 3, 2)[heads - 2]].repeat_interleave((2, 3, 2)[heads - 2], 1) if at else part
        for at, part in enumerate(SOURCES["chunks"](x, heads))
    ],
}


@pytest.mark.slow
@settings(max_examples=8)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(2, 4), st.integers(1, 5), st.integers(2, 4)),
    source=st.sampled_from(list(SOURCES)),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=3),
    returns_scores=st.booleans(),
    transposes_each_head=st.booleans(),
)
@example((2, 3, 4, 5), "packed", list(WITHIN_A_HEAD), False, False)
@example((2, 4, 3, 2), "grouped", ["softmax"], False, True)
@example((2, 2, 2, 2), "chunks", list(ACROSS_HEADS), False, True)
def test_split_attention_keeps_its_values(sizes, source, steps, returns_scores, transposes_each_head):
    batch, heads, tokens, depth = sizes

    def attention(x, mask):
        q, k, v = SOURCES[source](x, heads)
        scores = q @ k.transpose(-1, -2)
        for step in steps:
            scores = STEPS[step](scores, mask)
        result = (scores @ v).transpose(1, 2).flatten(2)
        return (result, scores) if returns_scores else (result,)

    inputs = torch.randn(batch, tokens, 3 * heads * depth), torch.randn(batch, heads, tokens, tokens)
    module = exir.to_edge(torch.export.export(Fn(attention), inputs)).exported_program().graph_module
    propagation = PropagateViewCopyPermutePass()
    splitting = SplitHeadsPass(propagation)
    splitting.transposes_each_head = transposes_each_head
    splitting(module)
    module.graph.lint()

    torch.testing.assert_close(tuple(module(*inputs)), attention(*inputs), atol=1e-4, rtol=1e-4)
    if transposes_each_head and tokens > 1 and set(steps) <= set(WITHIN_A_HEAD) and not returns_scores:
        assert len(nodes_of(module, aten.bmm.default)) == 2 * heads
        keys = (2 if heads == 4 else 1) if source == "grouped" else heads
        assert len(nodes_of(module, PERMUTE)) == keys
