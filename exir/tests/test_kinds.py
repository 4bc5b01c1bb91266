"""Each op does what its row in the table says."""

import pytest
import torch
from executorch import exir
from hypothesis import given, settings, strategies as st

from etnpu.exir.graph.kinds import Kind, base_name, edge_ops, is_dequantize, is_op, is_quantize, kind_of, names_of
from etnpu.exir.graph.op import Op
from etnpu.exir.tests.toy import Fn

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

# What follows the tensor, for the ops that take more. `x` has the shape [4, 2, n].
ARGUMENTS = {
    "view _unsafe_view reshape": lambda x: ([-1, 2],),
    "view_as reshape_as": lambda x: (x.flatten(),),
    "unflatten": lambda x: (0, [2, 2]),
    "unsqueeze": lambda x: (1,),
    "permute": lambda x: ([2, 0, 1],),
    "transpose swapaxes swapdims movedim moveaxis": lambda x: (0, 2),
    "expand broadcast_to": lambda x: ([2, *x.shape],),
    "expand_as": lambda x: (torch.stack([x, x]),),
    "repeat tile": lambda x: ([1, 2, 3],),
    "slice narrow": lambda x: (0, 1, 2),
    "select": lambda x: (0, 1),
    "flip": lambda x: ([0],),
    "roll": lambda x: ([1], [0]),
    "pixel_shuffle pixel_unshuffle": lambda x: (2,),
}


@pytest.mark.parametrize("name", names_of(Kind.MOVE))
@settings(max_examples=3)
@given(st.integers(2, 4))
def test_an_op_that_moves_values_does_nothing_else(name, half):
    x = torch.randn(4, 2, 2 * half)
    x = x[0] if name == "t" else x
    rest = next((make(x) for names, make in ARGUMENTS.items() if name in names.split()), ())
    op = getattr(aten, name)
    moved, places = op(x, *rest), op(torch.arange(x.numel()).view(x.shape), *rest)
    assert torch.equal(moved, x.flatten()[places])
    assert torch.equal(moved.flatten(), x.flatten()) == (name in names_of(Kind.RESHAPE))


def test_every_name_is_an_op():
    spaces = aten, torch.ops.dim_order_ops, decomposed, torch.ops.torchao
    assert [name for name in names_of(~Kind(0)) if not any(hasattr(space, name) for space in spaces)] == []


@pytest.mark.parametrize(
    ("op", "name", "kind"),
    [
        (aten.view_copy.default, "view", Kind.RESHAPE),
        (aten.view.dtype, "view", Kind(0)),
        (aten.hardswish_.default, "hardswish", Kind.POINTWISE),
        (aten.max.other, "max", Kind.POINTWISE),
        (aten.max.dim, "max", Kind.REDUCE),
        (aten.index_copy.default, "index_copy", Kind(0)),
        (aten._to_copy.default, "_to_copy", Kind.CAST),
        (aten.__and__.Tensor, "__and__", Kind.POINTWISE),
    ],
)
def test_names_and_overloads(op, name, kind):
    assert (base_name(op), kind_of(op)) == (name, kind)


def test_both_dialects_agree():
    def function(x):
        codes = decomposed.quantize_per_tensor(x.permute(1, 0)[1:].unsqueeze(0), 0.1, 0, -128, 127, torch.int8)
        return decomposed.dequantize_per_tensor(codes, 0.1, 0, -128, 127, torch.int8).sum(-1)

    program = torch.export.export(Fn(function), (torch.randn(2, 3),))
    edge = exir.to_edge(program).exported_program()
    for graph in (program.graph, edge.graph):
        *moves, q, dq, total = (node for node in graph.nodes if node.op == "call_function")
        assert all(map(is_op, moves, (Kind.PERMUTE, Kind.SLICE, Kind.RESHAPE)))
        assert [(is_quantize(n), is_dequantize(n)) for n in (q, dq)] == [(True, False), (False, True)]
        assert not is_op(total, Kind.MOVE | Kind.CONVERSION) and Op(total).dims == [2]
    assert all(is_op(node, *edge_ops(Kind.MOVE)) for node in moves)
