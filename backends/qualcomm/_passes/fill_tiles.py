"""Reshapes the ops that would miss HTP's tiles: those of rank 5, and large ones whose last dim is 1."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from etnpu.backends.qualcomm.cost.model import tiled_elements
from etnpu.backends.transforms.layout import crossings
from etnpu.backends.transforms.layout.dim_maps import PermuteMap
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.propagate_view_copy_permute_pass import PropagateViewCopyPermutePass
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import shape_of

_LEAST_ELEMENTS = 8192


def fill_tiles(module: GraphModule, rules: PropagateViewCopyPermutePass, volumes: Collection[Node]) -> bool:
    """Puts views around each such op, for propagation to merge. Pointwise ops on `volumes` stay as they are."""
    changed = False
    for node in list(module.graph.nodes):
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, torch.Tensor):
            continue
        is_high = any(getattr(each.meta.get("val"), "ndim", 0) == 5 for each in (node, *node.all_input_nodes))
        is_thin = value.shape[-1:] == (1,) and value.numel() >= _LEAST_ELEMENTS
        crossing = rules.batching(node) if is_high or is_thin else None
        frame = crossings.read_frame(node, crossing) if crossing else None
        if crossing is None or frame is None or (is_high and _is_fast_in_five(node, frame, node in volumes)):
            continue
        choices = _in_four_dims(frame) if is_high else _with_units_first(frame)
        if merged := min(choices, key=lambda each: sum(map(tiled_elements, each.shapes)), default=None):
            _reframe(node, crossing, frame, merged, rules)
            changed = True
    return changed


def _is_fast_in_five(node: Node, frame: Frame, is_volume: bool) -> bool:
    """The compiler merges the dims of a pointwise op that broadcasts nothing, and a reshape of an input is slow."""
    is_even = len({shape for shape in frame.shapes if math.prod(shape) > 1}) == 1
    reshaped = (each for each in node.all_input_nodes if is_op(each, Kind.RESHAPE) and each.meta["val"].numel() > 1)
    return not frame.dims and ((is_volume and frame.shapes[-1][0] == 1) or (is_even and not any(reshaped)))


def _in_four_dims(frame: Frame) -> Iterator[Frame]:
    """Each way to merge two neighbouring dims that the op does not tell apart."""
    for dim in range(frame.rank - 1):
        pairs = {shape[dim : dim + 2] for shape in frame.shapes}
        acted_on = [at for at in (0, 1) if dim + at in frame.dims]
        has_unit = any(at not in acted_on and all(pair[at] == 1 for pair in pairs) for at in (0, 1))
        if has_unit or (not acted_on and len(pairs - {(1, 1)}) == 1):
            shapes = tuple((*shape[:dim], math.prod(shape[dim : dim + 2]), *shape[dim + 2 :]) for shape in frame.shapes)
            yield frame._replace(shapes=shapes, dims=tuple(each - (each > dim) for each in frame.dims))


def _with_units_first(frame: Frame) -> Iterator[Frame]:
    """Each way to move last dims that are 1 everywhere to the front."""
    for _ in range(frame.rank - 1):
        if frame.rank - 1 in frame.dims or any(shape[-1] > 1 for shape in frame.shapes):
            return
        frame = frame.permuted(PermuteMap((frame.rank - 1, *range(frame.rank - 1))))
        yield frame


def _reframe(
    node: Node, crossing: crossings.Crossing, old: Frame, new: Frame, rules: PropagateViewCopyPermutePass
) -> None:
    build = Builder(node)

    def viewed(source: Node, shape: Sequence[int]) -> Node:
        view = build.reshape(source, shape)
        rules.annotate(view, source)
        return view

    operands = {each: viewed(each, shape) for each, shape in zip(crossings.operands_of(node, crossing), new.shapes)}
    copy = build.copy(node, operands)
    crossings.write_frame(copy, crossing, old, new)
    build.replace_with(viewed(copy, shape_of(node)))
