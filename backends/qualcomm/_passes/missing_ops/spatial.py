"""Resizing, pooling, padding and folding, in the forms where HTP's own ops differ from PyTorch's or are missing.

Which elements an op reads, and with what weights, is found by running PyTorch's op on positions. So its rounding
rules are not repeated here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu.backends.qualcomm._passes.missing_ops.average_pools import average_pool, per_dim
from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, Rule, base_name, on_floats

aten = torch.ops.aten

LONGEST_RESAMPLED = 2048  # The length up to which a dim is resized by a matrix product.


def _shapes(node: Node) -> tuple[torch.Size, torch.Size]:
    return node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape


def _along(node: Node, dim: int, rank: int) -> Callable[[Tensor], Tensor]:
    """What `node` does to `dim`, one of its last `rank`, as a function of rows."""
    named, at = arguments(node), dim + rank
    only = lambda value: [value if i == at else type(value)(1) for i in range(rank)]  # noqa: E731
    options = {name: value for name, value in named.items() if not isinstance(value, Node)}
    if options.get("scale_factors"):
        options["scale_factors"] = only(named["scale_factors"][at])
    else:
        options["output_size"] = only(_shapes(node)[1][dim])
    return lambda rows: node.target(rows.view(len(rows), 1, *only(-1)), **options).flatten(1)  # type: ignore[operator]


def _nearest(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP samples at pixel centres and PyTorch at their corners. They agree when the scale is whole."""
    (before, after), rank = _shapes(node), len(_shapes(node)[0]) - 2
    if node.target._overloadname != "vec":  # type: ignore[union-attr]
        return None
    picks = {dim: _along(node, dim, rank)(torch.arange(before[dim]).float()[None])[0].int() for dim in range(-rank, 0)}
    is_whole = all(
        after[dim] % before[dim] == 0
        and torch.equal(pick, torch.arange(after[dim]).int() // (after[dim] // before[dim]))
        for dim, pick in picks.items()
    )
    if is_whole and base_name(node) == "upsample_nearest2d":
        return None
    result = node.args[0]
    for dim, pick in picks.items():
        result = emit(aten.index_select.default, result, len(before) + dim, emit.constant(pick))
    return result  # type: ignore[return-value]


def _resample(node: Node, emit: DialectEmitter, rank: int) -> Node | None:
    """Any resizing that is linear and treats each of the last one or two dims alone is a matrix product for each."""
    before, after = _shapes(node)
    if max(*before[-rank:], *after[-rank:]) > LONGEST_RESAMPLED:
        return None

    def matrix(dim: int) -> Tensor:
        weights = _along(node, dim, rank)(torch.eye(before[dim])).to(node.meta["val"].dtype)
        return weights.view(*[1] * (len(before) - 2), *weights.shape)

    result = emit(aten.matmul.default, node.args[0], emit.constant(matrix(-1)))
    return result if rank == 1 else emit(aten.matmul.default, emit.constant(matrix(-2).mT.contiguous()), result)


def _interpolate(node: Node, emit: DialectEmitter) -> Node | None:
    """HTP derives the scale from the two sizes, where PyTorch uses the factor that it was given."""
    named, (before, after) = arguments(node), _shapes(node)
    if node.target._overloadname != "vec":  # type: ignore[union-attr]
        return None
    factors = () if named["align_corners"] else named["scale_factors"] or ()
    is_same_scale = all(math.isclose(old * factor, new) for old, new, factor in zip(before[2:], after[2:], factors))
    has_builder = base_name(node) in ("upsample_bilinear2d", "upsample_bicubic2d")
    return None if has_builder and is_same_scale else _resample(node, emit, len(before) - 2)


def _adaptive_average(node: Node, emit: DialectEmitter) -> Node | None:
    (before, after), rank = _shapes(node), 1 if base_name(node).endswith("1d") else 2
    return _resample(node, emit, rank) if any(old % new for old, new in zip(before[-rank:], after[-rank:])) else None


def _max_pool1d(node: Node, emit: DialectEmitter) -> Node:
    named = arguments(node)
    options = {**named, "stride": named["stride"] or named["kernel_size"]}
    units = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    sizes = [[unit, *per_dim(options[name], 1)] for name, unit in units.items()]
    before, after = _shapes(node)
    image = emit.reshape(named["self"], [math.prod(before[:-2]), before[-2], 1, before[-1]])
    return emit.reshape(emit(aten.max_pool2d.default, image, *sizes, named["ceil_mode"]), list(after))


def _cut(emit: DialectEmitter, node: Node, dim: int, start: int, end: int) -> Node:
    return node if end - start == node.meta["val"].shape[dim] else emit(aten.slice.Tensor, node, dim, start, end)


def _pad(node: Node, emit: DialectEmitter) -> Node | None:
    named, (before, _) = arguments(node), _shapes(node)
    result, amounts, mode = named["self"], named["pad"], named.get("mode", "constant")
    sides = list(zip(reversed(range(len(before))), amounts[::2], amounts[1::2]))
    if mode == "constant" and min(amounts, default=0) < 0:
        for dim, low, high in sides:
            result = _cut(emit, result, dim, max(-low, 0), before[dim] + min(high, 0))
        if max(amounts) <= 0:
            return emit(aten.clone.default, result)
        return emit(aten.pad.default, result, [max(n, 0) for n in amounts], "constant", named["value"])
    if mode != "circular" or min(amounts) < 0 or not any(amounts):
        return None
    for dim, low, high in sides:
        spans = [(before[dim] - low, before[dim]), (0, before[dim]), (0, high)]
        parts = [_cut(emit, result, dim, start, end) for start, end in spans if end > start]
        result = emit(aten.cat.default, parts, dim) if len(parts) > 1 else result
    return result


def _repeat_interleave(node: Node, emit: DialectEmitter) -> Node | None:
    named, (before, after) = arguments(node), _shapes(node)
    if not isinstance(named.get("repeats"), int) or named["repeats"] == 1 or not before:
        return None
    rows = math.prod(before if named["dim"] is None else before[: named["dim"] % len(before) + 1])
    spread = emit(
        aten.expand.default, emit.reshape(named["self"], [rows, 1, before.numel() // rows]), [-1, named["repeats"], -1]
    )
    return emit(aten.reshape.default, emit(aten.clone.default, spread), list(after))


def _fold(node: Node, emit: DialectEmitter) -> Node | None:
    """Each pixel gathers the values that fall on it, padded with zeros to one count, and adds them up."""
    named, (before, after) = arguments(node), _shapes(node)
    window = [named[name] for name in ("kernel_size", "dilation", "padding", "stride")]
    (height, width), dilation, padding, stride = window
    is_tiling = {*stride, height} == {width} and {*dilation} == {1} and {*padding} == {0}
    if is_tiling and len(after) == 4 and not any(size % width for size in after[2:]):
        return None  # Stock makes this a pixel shuffle.
    sources, planes = _sources_of_pixels(after[-2:], window), after[:-2].numel()
    padded = emit(aten.pad.default, emit.reshape(named["self"], [planes, before.numel() // planes]), [0, 1])
    gathered = emit(aten.index_select.default, padded, 1, emit.constant(sources.flatten()))
    return emit.reshape(emit(aten.sum.dim_IntList, emit.reshape(gathered, [planes, *sources.shape]), [1]), list(after))


def _sources_of_pixels(size: torch.Size, window: list[Any]) -> Tensor:
    """A table of (most overlaps, pixels), of positions in one plane's columns. Their length stands for none."""
    labels = torch.arange(1, size.numel() + 1, dtype=torch.float64).view(1, 1, *size)  # The padding gets 0.
    pixel, position = F.unfold(labels, *window).flatten().long().sort(stable=True)
    place, inside = torch.arange(len(pixel)) - torch.searchsorted(pixel, pixel), pixel > 0
    table = torch.full((int((place * inside).max()) + 1, size.numel()), len(pixel), dtype=torch.int32)
    table[place[inside], pixel[inside] - 1] = position[inside].int()
    return table


def _on_static_shapes(rule: Rule) -> Rule:
    def guarded(node: Node, emit: DialectEmitter) -> Node | None:
        values = [n.meta["val"] for n in (node, *node.all_input_nodes)]
        return rule(node, emit) if all(is_static(value) and value.numel() for value in values) else None

    return guarded


_RULES: dict[str, Rule] = {
    **{f"{name}{rank}d": _nearest for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"), _interpolate),
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), _interpolate),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d"), _adaptive_average),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d", "avg_pool3d"), average_pool),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    "max_pool1d": _max_pool1d,
    "repeat_interleave": _repeat_interleave,
    "col2im": _fold,
}
RULES = on_floats({name: _on_static_shapes(rule) for name, rule in _RULES.items()})
