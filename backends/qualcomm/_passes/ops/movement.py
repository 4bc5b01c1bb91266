"""Ops that only copy or choose elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule, unfixable
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Need, Stage, as_usual, cpu, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, edge_ops, is_dequantize, is_op, is_quantize, mutates
from etnpu.exir.graph.op import Op, is_static, per_dim, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

_MOST_SLICES = 32  # With more, a lookup can take fewer cycles.


def _is_empty_result(op: Op) -> bool:
    value = op.node.meta["val"]
    is_computed = op.name and op.node.all_input_nodes and not mutates(op.node)
    return bool(is_computed) and is_static(value) and not value.numel()


@rule(
    when=_is_empty_result,
    at=Stage.EXPORT,
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[
        sample(lambda x, y: (F.silu(x).sigmoid_().long(), y.nonzero_static(size=0), y.tanh()), (0, 1, 1, 3), (4,))
    ],
)
def empty_result(op: Op, build: Builder) -> Node:
    """An empty result becomes a constant: exir fails on some strides of one, and its op may have no kernel."""
    return build.constant(torch.empty(op.shape, dtype=op.dtype))


def _empty_state() -> torch.nn.Module:
    holder = torch.nn.Module()
    holder.register_buffer("rows", torch.zeros(0, 4))
    return holder


@rule(
    aten.copy_,
    when=lambda op: is_static(op.value) and not op.value.numel(),
    at=Stage.EXPORT,
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda m, x: (m.rows[:].add_(1), x.tanh())[1], (4,), layer=_empty_state, modes="8a8w")],
)
def write_of_nothing(op: Op, build: Builder) -> Node:
    """A write to an empty tensor is dropped: exir fails on such a buffer whose new value is a constant."""
    return op["self"]


@rule(
    aten.stack,
    when=lambda op: op.dtype.is_floating_point,
    at=Stage.ANNOTATION,
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x, y: torch.stack([x.sigmoid(), y * 5 + 3, x], -1), (2, 6), (2, 6), modes="8a8w 16a8w")],
)
def stack_before_quantizing(op: Op, build: Builder) -> Node:
    """Stock gives all parts the range of the first, and HTP's Pack does not convert. It becomes a `cat`."""
    dim = op["dim"] % op.rank
    return build(aten.cat.default, [build(aten.unsqueeze.default, part, dim) for part in op["tensors"]], dim)


def _is_moved_into_codes(node: Node) -> bool:
    moves = (reader for reader in node.users if not is_quantize(reader))
    return bool(node.users) and all(is_op(move, Kind.MOVE, aten.cat) and _is_moved_into_codes(move) for move in moves)


@rule(
    *edge_ops(Kind.MOVE),
    when=lambda op: is_dequantize(op.source.node) and not op.is_quantized and _is_moved_into_codes(op.node),
    at=Stage.EDGE,
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[sample(lambda x: (*torch.ops.aten.unbind_copy(x, 1), x.tanh().unbind(0)[-1]), (3, 2), modes="8a8w 16a8w")],
)
def piece_of_a_quantized_copy(op: Op, build: Builder) -> Node:
    """An op such as `unbind` is quantized whole, and then taken apart. Each piece gets its source's encoding."""
    return build.encode(build.again(), op.source.encoding)


@rule(
    *edge_ops(Kind.RESHAPE),
    when=lambda op: op.is_quantized and op.source.is_float,
    at=Stage.BUILD,
    on=Trait.QNN,
    otherwise=cpu("HTP's reshape takes floats for quantized codes"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: x.abs().view(-1) * 2, (2, 1, 2, 3, 1, 2), modes="8a8w", whole=False)],
)
def reshape_into_codes(op: Op, qnn: OpSequence) -> Any:
    """QNN lets a reshape have a float operand and a quantized result, and HTP then copies bytes. It is quantized."""
    return qnn.quantized(qnn.step(qnn_ops.OpReshape, qnn.tensor(op["self"])))


@rule(
    aten.roll,
    needs=[static_shapes],
    otherwise=as_usual(hidden_from=[stock.DecomposeRoll]),
    on=Trait.QNN,
    why=STOCK_BUG.exception,
    samples=[sample(lambda x: (x.roll(2, -1), x.roll(-5), x.roll((3, 1), (0, -1)), x.roll(4, 1).tanh()), (3, 4))],
)
def roll(op: Op, build: Builder) -> Node:
    """Stock misreads a negative dim, and makes an empty part of a whole turn. Each dim is two slices, joined."""
    result = op["self"] if op["dims"] else build.reshape(op["self"], [op.value.numel()])
    shape = shape_of(result)
    for shift, dim in zip(per_dim(op["shifts"], len(op["dims"]) or 1), op["dims"] or [0]):
        if shape and (edge := -shift % shape[dim]):
            dim %= len(shape)
            parts = [build.cut(result, dim, edge, shape[dim]), build.cut(result, dim, 0, edge)]
            result = build(aten.cat.default, parts, dim)
    return build.reshape(result, op.shape) if result in build.made else build(aten.clone.default, result)


def _window(op: Op) -> list[Any]:
    return [op[name] for name in ("kernel_size", "dilation", "padding", "stride")]


def _is_tiling(op: Op) -> bool:
    """Stock makes this a pixel shuffle."""
    (height, width), dilation, padding, stride = _window(op)
    image = op if op.is_(aten.col2im) else op.source
    is_plain = {*stride, height} == {width} and {*dilation} == {1} and {*padding} == {0}
    return is_plain and image.rank == 4 and not any(size % width for size in image.shape[2:])


@rule(
    aten.col2im,
    when=lambda op: not _is_tiling(op),
    needs=[static_shapes, floats],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: F.fold(x, (7, 7), 2), (1, 4, 36))],
)
def fold(op: Op, build: Builder) -> Node:
    """With overlap, padding or dilation, each pixel gathers the values that fall on it and adds them up."""
    sources, planes = _sources_of_pixels(op.shape[-2:], _window(op)), math.prod(op.shape[:-2])
    padded = build(aten.pad.default, build.reshape(op["self"], [planes, op.source.value.numel() // planes]), [0, 1])
    gathered = build(aten.index_select.default, padded, 1, build.constant(sources.flatten()))
    return build.reshape(build(aten.sum.dim_IntList, build.reshape(gathered, [planes, *sources.shape]), [1]), op.shape)


def _sources_of_pixels(size: list[int], window: list[Any]) -> Tensor:
    """A table of (most overlaps, pixels), of positions in one plane's columns. Their length stands for none."""
    labels = torch.arange(1, math.prod(size) + 1, dtype=torch.float64).view(1, 1, *size)  # The padding gets 0.
    pixel, position = F.unfold(labels, *window).flatten().long().sort(stable=True)
    place, inside = torch.arange(len(pixel)) - torch.searchsorted(pixel, pixel), pixel > 0
    table = torch.full((int((place * inside).max()) + 1, math.prod(size)), len(pixel), dtype=torch.int32)
    table[place[inside], pixel[inside] - 1] = position[inside].int()
    return table


@rule(
    aten.im2col,
    when=lambda op: not _is_tiling(op),
    needs=[static_shapes],
    otherwise=as_usual(hidden_from=[stock.DecomposeColIm]),
    on=Trait.QNN,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (F.unfold(x, 2, stride=2), F.unfold(x[0], (2, 3), 2, 1, (1, 2))), (1, 2, 5, 7)),
        sample(lambda x: (F.unfold(x, 6), F.unfold(x, (5, 7), padding=1, stride=2)), (1, 2, 7, 8)),
        sample(lambda x: F.unfold(x, 2, stride=(2, 1)), (2, 4, 8, 8), modes="fp16", socs="SM8350"),
    ],
)
@formula
def unfold(x: Tensor, op: Op) -> Tensor:
    """Unless its windows tile the image, it is a slice for each place in a small window, and else a lookup."""
    window, dilation, padding, stride = _window(op)
    if math.prod(window) <= _MOST_SLICES:
        x = F.pad(x, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else x
        rows, columns = (
            [slice(place * apart, size - (count - 1 - place) * apart, step) for place in range(count)]
            for size, count, apart, step in zip(x.shape[-2:], window, dilation, stride)
        )
        return torch.stack([x[..., row, column].flatten(-2) for row in rows for column in columns], -2)
    pixels = x.shape[-2] * x.shape[-1]
    labels = torch.arange(1, pixels + 1, dtype=torch.float64).view(1, *x.shape[-2:])  # The padding gets 0.
    sources, planes = aten.im2col(labels, *op.args[1:]).flatten().int(), x.reshape(-1, pixels)
    return F.pad(planes, (1, 0)).index_select(1, sources) if sources.min() == 0 else planes.index_select(1, sources - 1)


@rule(
    aten.full_like,
    needs=[Need("a static shape", lambda op: is_static(op.value))],
    at=Stage.EDGE,
    on=Trait.QNN,
    why=STOCK_BUG.crash,
    samples=[
        sample(
            lambda i, x: (torch.fill(i + 1, 3), x.tanh()),
            integers(4, dtype=torch.int32),
            (4,),
            modes="8a8w",
            whole=False,
        )
    ],
)
def full_like(op: Op, build: Builder) -> Node:
    """A delegate that is passed a tensor only for its shape can fail when it runs. It becomes `full`."""
    return build(aten.full.default, op.shape, op["fill_value"], dtype=op.dtype)


@rule(
    aten.select_copy,
    when=lambda op: op.rank == 0,
    needs=[static_shapes],
    at=Stage.EDGE,
    keeps_encoding=True,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x, y: y * x[-2].tanh(), (4,), (2, 3)),
        sample(lambda i: torch.arange(3) + (i[1] + 2), integers(4), modes="fp16"),
    ],
)
def select_to_rank_0(op: Op, build: Builder) -> Node:
    """HTP cannot slice the last dim away. One element is cut out, and reshaped."""
    start = op["index"] % op.source.shape[0]
    return build(aten.reshape.default, build.cut(op["self"], 0, start, start + 1), [])


@rule(
    aten.copy,
    needs=[static_shapes],
    at=Stage.EDGE,
    keeps_encoding=True,
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda i, j: torch.arange(3) + aten.copy(i[0], j[1]), integers(2), integers(2), modes="fp16"),
        sample(lambda i, x: aten.copy(i, x * 3) + 1, integers(8, dtype=torch.int32), distinct(8), modes="fp16"),
    ],
)
def overwriting_copy(op: Op, build: Builder) -> Node:
    """It is its source, cast and broadcast, so that no delegate is passed a value only to overwrite it."""
    source = build.cast(op["src"], op.dtype)
    if shape_of(source) == op.shape:
        return source
    raised = build.reshape(source, [*[1] * (op.rank - Op(source).rank), *shape_of(source)])
    return build(aten.expand.default, raised, op.shape)


@unfixable(
    aten.index_put,
    otherwise=cpu("an indexed write of rank 5 crashes HTP's compiler", Cause.SHAPE),
    why=QNN_2_51_FAULT.crash,
    samples=[
        sample(
            lambda x, i, v: aten.index_put(x, [None, i, i], v),
            *((2, 3, 3, 2, 4), lambda: torch.tensor([0, 2]), (2, 2, 2, 4)),
            modes="fp16",
            whole=False,
            intermittent=True,
        )
    ],
)
def indexed_write_of_rank_5(op: Op) -> bool:
    """One of rank 5, by several indices, can crash HTP's compiler."""
    return op.rank >= 5


def _source_of_pair(cat: Node) -> Node | None:
    """The tensor of which `cat` joins two slices."""
    parts = Op(cat)["tensors"] if is_op(cat, aten.cat) else []
    if len(parts) != 2 or not all(is_op(part, aten.slice_copy) for part in parts):
        return None
    first, second = (part.args[0] for part in parts)
    return first if first is second and is_static(first.meta["val"]) else None


def _is_roll(cat: Node) -> bool:
    def chosen(part: Op) -> range:
        return range(part.source.shape[part["dim"]])[part["start"] : part["end"] : part["step"]]

    tail, head = map(Op, Op(cat)["tensors"])
    return [*chosen(head), *chosen(tail)] == list(range(tail.source.shape[tail["dim"]]))


def _pairs_a_pair(op: Op) -> bool:
    """Any two dims count, since a layout may make them HTP's two."""
    first = _source_of_pair(op.node)
    return bool(first and _source_of_pair(first) and not (_is_roll(first) and _is_roll(op.node)))


def _halo_windows(x: Tensor) -> Tensor:
    rows = torch.cat([x[:, :6], x[:, 4:]], 1)
    return torch.cat([rows[:, :, :6], rows[:, :, 4:]], 2).tanh()


@rule(
    aten.cat,
    when=_pairs_a_pair,
    at=Stage.DELEGATE,
    otherwise=cpu("these two pairs of slices can crash HTP's compiler"),
    why=QNN_2_51_FAULT.crash,
    samples=[sample(_halo_windows, (1, 10, 10, 8))],
)
def paired_slices(op: Op, build: Builder) -> Node:
    """Two slices joined along one dim, then two of those along another, can make HTP's compiler divide by zero.

    A third part is joined, and cut off again.
    """
    parts, dim = op["tensors"], op["dim"] % op.rank
    shortest = min(parts, key=lambda part: part.meta["val"].numel())
    longer = build.as_original(build(aten.cat.default, [*parts, shortest], dim))
    return build.as_original(build(aten.slice.Tensor, longer, dim, 0, op.shape[dim]))


@rule(
    *(aten.split, aten.split_with_sizes, aten.split_with_sizes_copy, aten.chunk, aten.unbind),
    when=lambda op: len(parts := op.node.meta["val"]) == 1 or any(is_static(x) and not x.numel() for x in parts),
    needs=[Need("static shapes", lambda op: all(map(is_static, op.tensors)))],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (x.split(4, 1)[0].tanh(), x[:1].unbind()[0].exp(), *x.split([1, 0, 2])), (3, 4))],
)
def uneven_split(op: Op, build: Builder) -> list[Node]:
    """QNN splits into two parts or more, none of them empty. Any other split becomes slices."""
    parts, dim = op.node.meta["val"], op["dim"] % op.source.rank
    ends = list(itertools.accumulate(1 if op.is_(aten.unbind) else part.shape[dim] for part in parts))
    cuts = (build.cut(op["self"], dim, start, end) for start, end in zip([0, *ends], ends))
    return [build.reshape(cut, part.shape) for cut, part in zip(cuts, parts)]


@unfixable(
    aten.fill.Scalar,
    aten.fill_.Scalar,
    otherwise=as_usual(hidden_from=[stock.DecomposeFill]),
    on=Trait.QNN,
    why=STOCK_BUG.wrong_values,
    samples=[
        sample(
            lambda i, x: (torch.fill(i + 1, 3.5), x.tanh()),
            integers(3, 4, dtype=torch.int32),
            (4,),
            modes="8a8w",
            whole=False,
        )
    ],
)
def fill_that_keeps_more_than_a_shape(op: Op) -> bool:
    """Stock makes a new tensor of the number's type, which loses the tensor's own type and a write in place."""
    return op.is_(aten.fill_) or op.dtype != torch.float32 or not isinstance(op["value"], float)


@rule(
    *(aten.permute_copy, aten.expand_copy, aten.repeat, aten.cat),
    when=lambda op: op.dtype in (torch.uint8, torch.int8) and not op.source.is_weight and not op.is_quantized,
    needs=[static_shapes],
    at=Stage.EDGE,
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (x.permute(0, 3, 1, 2) / 255, torch.cat([x, x], 1) / 2, x.expand(2, 4, 6, 3) / 2),
            integers(1, 4, 6, 3, low=0, high=256, dtype=torch.uint8),
            modes="fp16",
        )
    ],
)
def movement_of_bytes(op: Op, build: Builder) -> Node:
    """HTP transposes, tiles and joins no plain bytes, such as a camera's. They are moved as int32."""
    args = map_arg(op.node.args, lambda each: build.cast(each, torch.int32))
    return build.cast(build(op.aten, *args, **op.node.kwargs), op.dtype)
