"""The table that says how a permute or a view crosses each op. A new op is a new row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from etnpu._compat.private.exir import EdgeOpOverload
from etnpu.backends.transforms.layout.dim_maps import Shape
from etnpu.backends.transforms.layout.op_frame import Frame, Kind
from etnpu.exir.graph import kinds
from etnpu.exir.graph.arguments import arguments, with_arguments
from etnpu.exir.graph.kinds import aten_op, is_op
from etnpu.exir.graph.op import set_value
from etnpu.exir.speed.fake_values import new_empty

Arguments = dict[str, Any]
aten = torch.ops.aten


@dataclass(frozen=True)
class Crossing:
    """`read` fills in a frame from the op's arguments, or declines.

    `write` gets the same arguments with the old and the new frame, and returns those that change.
    """

    read: Callable[[Arguments, Frame], Frame | None] = lambda args, frame: frame
    write: Callable[[Arguments, Frame, Frame], Arguments] = lambda args, old, new: {}
    only_first: bool = False  # Its other tensors are lookup tables or the like, and stay as they are.


def _acting_on(frame: Frame, dims: int | Sequence[int] | None, kind: Kind = Kind.EXACT) -> Frame:
    listed = [dims] if isinstance(dims, int) else dims or range(frame.rank)
    return frame._replace(kind=kind, dims=tuple(dim % frame.rank for dim in listed))


def _write_dim(args: Arguments, old: Frame, new: Frame) -> Arguments:
    return {"dim": new.dims[0] if isinstance(args["dim"], int) else sorted(new.dims)}


def _dropping(frame: Frame, keepdim: bool) -> Frame:
    result = tuple(1 if dim in frame.dims else size for dim, size in enumerate(frame.shapes[0]))
    return frame._replace(shapes=(frame.shapes[0], *[result] * (len(frame.shapes) - 1)), keepdim=keepdim)


def _reduction(kind: Kind) -> Crossing:
    return Crossing(lambda args, frame: _dropping(_acting_on(frame, args["dim"], kind), args["keepdim"]), _write_dim)


def _read_slice(args: Arguments, frame: Frame) -> Frame:
    frame = _acting_on(frame, args["dim"], Kind.CUT if args["step"] == 1 else Kind.EXACT)
    return frame._replace(start=slice(args["start"], None).indices(frame.shapes[0][frame.dims[0]])[0])


def _write_slice(args: Arguments, old: Frame, new: Frame) -> Arguments:
    end = new.start + (new.shapes[1][new.dims[0]] - 1) * args["step"] + 1
    return {"dim": new.dims[0], "start": new.start, "end": end}


def _write_split(args: Arguments, old: Frame, new: Frame) -> Arguments:
    return {"dim": new.dims[0], "split_sizes": [shape[new.dims[0]] for shape in new.shapes[1:]]}


def _pads(args: Arguments, rank: int) -> dict[int, Sequence[int]]:
    pairs = {rank - 1 - i // 2: args["pad"][i : i + 2] for i in range(0, len(args["pad"]), 2)}
    return {dim: pair for dim, pair in pairs.items() if any(pair)}


def _write_pad(args: Arguments, old: Frame, new: Frame) -> Arguments:
    pairs = dict(zip(new.dims, _pads(args, old.rank).values()))
    inward = range(new.rank - 1, min(pairs, default=new.rank - 1) - 1, -1)
    return {"pad": [amount for dim in inward for amount in pairs.get(dim, (0, 0))]}


def _read_repeat(args: Arguments, frame: Frame) -> Frame:
    return frame._replace(dims=tuple(dim for dim, times in enumerate(args["repeats"]) if times != 1))


def _read_copy(args: Arguments, frame: Frame) -> Frame | None:
    is_plain = args.get("memory_format") in (None, torch.contiguous_format, torch.preserve_format)
    order = list(args.get("dim_order") or ())
    return frame if is_plain and order == sorted(order) else None


POINTWISE = Crossing()
POINTWISE_IN_FIRST = Crossing(only_first=True)
MATRICES = Crossing(lambda args, frame: frame._replace(dims=(frame.rank - 2, frame.rank - 1)))
_COPY = Crossing(_read_copy, lambda args, old, new: {"dim_order": [*range(new.rank)]} if args.get("dim_order") else {})
_ALONG = Crossing(lambda args, frame: _acting_on(frame, args["dim"]), _write_dim)
_CAT = Crossing(lambda args, frame: _acting_on(frame, args["dim"], Kind.CUT), _write_dim)
_SELECT = Crossing(lambda args, frame: _dropping(_acting_on(frame, args["dim"]), keepdim=False), _write_dim)
_FLIP = Crossing(
    lambda args, frame: _acting_on(frame, args["dims"]) if args["dims"] else None,
    lambda args, old, new: {"dims": list(new.dims)},
)
_PAD = Crossing(lambda args, frame: frame._replace(dims=tuple(_pads(args, frame.rank))), _write_pad)
_REPEAT = Crossing(_read_repeat, lambda args, old, new: {"repeats": [b // a for a, b in zip(*new.shapes)]})
_EXPAND = Crossing(write=lambda args, old, new: {"size": list(new.shapes[1])})
_REDUCTION = _reduction(Kind.REDUCE)
_POSITION = _reduction(Kind.EXACT)  # The result counts along the dim, so the dim cannot change.
_ARG = Crossing(lambda args, frame: None if args["dim"] is None else _POSITION.read(args, frame), _write_dim)

# Pointwise ops need no row.
CROSSINGS: dict[Any, Crossing] = {
    aten.alias_copy.default: POINTWISE,
    aten._to_copy.default: _COPY,
    aten.clone.default: _COPY,
    aten.full_like.default: _COPY,
    torch.ops.dim_order_ops._clone_dim_order.default: _COPY,
    torch.ops.dim_order_ops._to_dim_order_copy.default: _COPY,
    aten.expand_copy.default: _EXPAND,
    aten.repeat.default: _REPEAT,
    aten.slice_copy.Tensor: Crossing(_read_slice, _write_slice),
    aten.select_copy.int: _SELECT,
    aten.cat.default: _CAT,
    aten.split_with_sizes.default: Crossing(_CAT.read, _write_split),
    aten.split_with_sizes_copy.default: Crossing(_CAT.read, _write_split),
    aten.constant_pad_nd.default: _PAD,
    aten.pad.default: Crossing(
        lambda args, frame: _PAD.read(args, frame) if args["mode"] == "constant" else None, _write_pad
    ),
    aten.flip.default: _FLIP,
    aten.amax.default: _REDUCTION,
    aten.amin.default: _REDUCTION,
    aten.any.dim: _REDUCTION,
    aten.any.dims: _REDUCTION,
    aten.mean.dim: _REDUCTION,
    aten.prod.dim_int: _REDUCTION,
    aten.sum.dim_IntList: _REDUCTION,
    aten.argmax.default: _ARG,
    aten.argmin.default: _ARG,
    aten.max.dim: _POSITION,
    aten.min.dim: _POSITION,
    aten._log_softmax.default: _ALONG,
    aten._safe_softmax.default: _ALONG,
    aten._softmax.default: _ALONG,
    aten.cumsum.default: _ALONG,
    aten.scatter.src: _ALONG,
    aten.scatter.value: _ALONG,
    aten.scatter_add.default: _ALONG,
    aten.scatter_reduce.two: _ALONG,
}


def crossing_of(node: Node) -> Crossing | None:
    pointwise = POINTWISE if is_op(node, kinds.Kind.POINTWISE) else None
    return CROSSINGS.get(aten_op(node), pointwise) if isinstance(node.target, EdgeOpOverload) else None


def static_shape(value: Any) -> Shape | None:
    """None unless `value` is a tensor with elements and a fixed shape."""
    if isinstance(value, torch.Tensor) and all(type(size) is int and size > 0 for size in value.shape):
        return tuple(value.shape)
    return None


def operands_of(node: Node, crossing: Crossing) -> list[Node]:
    """The inputs that move with the op. A 0-dim tensor stays one, since type promotion depends on that."""
    inputs = node.all_input_nodes[:1] if crossing.only_first else node.all_input_nodes
    return [operand for operand in inputs if static_shape(operand.meta.get("val")) != ()]


def results_of(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def read_frame(node: Node, crossing: Crossing) -> Frame | None:
    operands = [operand.meta.get("val") for operand in operands_of(node, crossing)]
    values = [*operands, *results_of(node)]
    shapes = [shape for value in values if (shape := static_shape(value)) is not None]
    if not operands or len(shapes) < len(values):
        return None
    rank = max(map(len, shapes))
    padded = tuple((1,) * (rank - len(shape)) + shape for shape in shapes)
    return crossing.read(arguments(node), Frame(Kind.EXACT, padded, operands=len(operands)))


def write_frame(node: Node, crossing: Crossing, old: Frame, new: Frame) -> None:
    """Gives the node the arguments and the fake value of the new frame."""
    if changes := crossing.write(arguments(node), old, new):
        node.args, node.kwargs = with_arguments(node, changes)
    values = [new_empty(value, new.port_shape(new.operands + i)) for i, value in enumerate(results_of(node))]
    whole = node.meta["val"]
    set_value(node, type(whole)(values) if isinstance(whole, tuple | list) else values[0])
