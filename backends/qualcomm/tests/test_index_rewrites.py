import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from etnpu.backends.qualcomm._passes.ops.index import is_single_lookup
from etnpu.backends.qualcomm._passes.rule_passes import ExportRules
from etnpu.exir.graph.op import Op
from etnpu.exir.tests.toy import Fn

aten = torch.ops.aten


@st.composite
def lookups(draw):
    """Indices on any dims, adjacent or not, that broadcast and may be negative."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    dims = sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    ranks = draw(st.sampled_from([{"min_dims": 1, "max_dims": 3}, {"max_dims": 0}]))  # torch cannot trace a mix.
    shapes = draw(mutually_broadcastable_shapes(num_shapes=len(dims), max_side=3, **ranks)).input_shapes
    dtype = draw(st.sampled_from([torch.int64, torch.int32]))
    indices = [torch.randint(-shape[dim], shape[dim], size, dtype=dtype) for dim, size in zip(dims, shapes)]
    return dims, (torch.randn(shape), *indices)


def flattened(model, inputs):
    return ExportRules()(torch.export.export(model, inputs).module(check_guards=False))


@settings(max_examples=40)
@given(lookups())
def test_any_indexing_becomes_one_lookup(lookup):
    dims, inputs = lookup
    model = Fn(lambda x, *each: aten.index(x, [dict(zip(dims, each)).get(dim) for dim in range(dims[-1] + 1)]))
    module = flattened(model, inputs).graph_module
    assert all(is_single_lookup(Op(n)) for n in module.graph.find_nodes(op="call_function", target=aten.index.Tensor))
    torch.testing.assert_close(module(*inputs), model(*inputs), rtol=0, atol=0)


def test_masks_are_left():
    index = torch.tensor([True, False, True])
    assert not flattened(Fn(lambda x, i: x[i, i]), (torch.randn(3, 3), index)).modified
