"""How each kind of op is done in fewer dims. An op of no `Kind` is a name in `RULES`.

A rule gets the elements of its inputs in row-major order, in whatever shape they happen to have, and returns
those of its result. It returns None to leave the node as it is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu.backends.transforms.strided.emit_movement import PlanEmitter, source_of
from etnpu.backends.transforms.strided_plan import Limits, plan_write
from etnpu.backends.transforms.strided_plan.movement import (
    MIN_RANK_LIMIT,
    Step,
    broadcast,
    cut,
    join,
    merge_broadcast,
    merge_leading,
    pick,
    reshape,
    transpose,
    with_axis,
)
from etnpu.backends.transforms.strided_plan.strided_view import Shape, View
from etnpu.exir.graph.arguments import arguments, with_arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_dequantize, mutates
from etnpu.exir.graph.op import Op, is_tensor

Result = Step | list[Step] | None


@dataclass
class Site:
    """A node that is being rewritten."""

    node: Node
    elements: Callable[[Node], Step]
    plans: PlanEmitter
    max_rank: int
    orders: dict[Step, tuple[Step, Shape, list[int]]]  # What each permuted value was permuted from, and how.

    def __post_init__(self) -> None:
        self.build = Builder(self.node)
        self.given = arguments(self.node)
        self.first = next(iter(self.given))

    @property
    def x(self) -> Step:
        return self.elements(self.given[self.first])

    @property
    def shape(self) -> Shape:
        return shape_of(self.given[self.first])

    def dim(self, name: str = "dim") -> int:
        return self.given[name] % len(self.shape)

    def around(self, dim: int) -> tuple[int, int]:
        return math.prod(self.shape[:dim]), math.prod(self.shape[dim + 1 :])

    def compact(self, x: Step) -> Step:
        """`x` in the shape that it is computed in, if that is within the limit."""
        x = x.unshaped
        return x if len(x.shape) <= self.max_rank else reshape(x, merge_leading(x.shape, MIN_RANK_LIMIT))

    def again(self, /, **changes: Any) -> Any:
        """The node's own op with some arguments changed."""
        values = {k: self.plans(v, self.build) if isinstance(v, Step) else v for k, v in changes.items()}
        args, kwargs = with_arguments(self.node, values)
        kwargs.pop("dim_order", None)
        result = self.build(self.node.target, *args, **kwargs)
        return source_of(result) if is_tensor(result) else [source_of(each) for each in self.build.results(result)]

    def again_on(self, x: Step, **changes: Any) -> Any:
        return self.again(**{self.first: x}, **changes)


def shape_of(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def rule_for(node: Node) -> Callable[[Site], Result] | None:
    op = Op(node)
    if not op.name or mutates(node):
        return None
    return RULES.get(op.base_name) or next((rule for kinds, rule in _BY_KIND.items() if op.is_(kinds)), None)


def permutation(node: Node) -> list[int]:
    """The order of dims that any permuting op gives, read off a tensor whose sizes are all different."""
    rank = node.meta["val"].dim()
    args, kwargs = map_arg((node.args, node.kwargs), lambda _: torch.empty(tuple(range(2, 2 + rank)), device="meta"))
    return [size - 2 for size in node.target(*args, **kwargs).shape]  # type: ignore[operator]


def _same_elements(site: Site) -> Result:
    same_dtype = site.node.meta["val"].dtype == site.given[site.first].meta["val"].dtype
    return site.x if same_dtype and not site.given.get("train") else None


def _permute(site: Site) -> Result:
    x, shape, order = site.x, site.shape, permutation(site.node)
    earlier = site.orders.get(x.unshaped)
    if earlier and tuple(earlier[1][dim] for dim in earlier[2]) == shape:
        x, shape, order = earlier[0], earlier[1], [earlier[2][dim] for dim in order]
    result = transpose(x, shape, order, site.max_rank)
    if result is not x:
        site.orders[result] = x, shape, order
    return result


def _expand(site: Site) -> Result:
    target = shape_of(site.node)
    return broadcast(site.x, _aligned(site.shape, len(target)), target, site.max_rank)


def _repeat(site: Site) -> Result:
    target = shape_of(site.node)
    sizes = _aligned(site.shape, len(target))
    before = [n for size in sizes for n in (1, size)]
    after = [n for size, whole in zip(sizes, target) for n in (whole // size, size)]
    return broadcast(site.x, before, after, site.max_rank)


def _repeat_interleave(site: Site) -> Result:
    if not isinstance(repeats := site.given.get("repeats"), int):
        return None
    unit = 1 if site.given["dim"] is None else site.around(site.dim())[1]
    rows = site.x.numel // unit
    return broadcast(site.x, (rows, 1, unit), (rows, repeats, unit), site.max_rank)


def _chosen(site: Site) -> range:
    """The indices along its dim that a slice, a select or a narrow takes."""
    given, whole = site.given, range(site.shape[site.dim()])
    if "index" in given:
        return whole[given["index"] :][:1]
    if "length" in given:
        return whole[given["start"] :][: given["length"]]
    return whole[given["start"] : given["end"] : given["step"]]


def _slice(site: Site) -> Result:
    if len(site.node.all_input_nodes) > 1:
        return None
    return pick(site.x, *site.around(site.dim()), _chosen(site), site.max_rank)


def _slice_scatter(site: Site) -> Result:
    src = site.given["src"]
    if src.meta["val"].dtype != site.node.meta["val"].dtype:
        return None
    (rows, unit), chosen = site.around(site.dim()), _chosen(site)
    view = View((rows, len(chosen), unit), (site.x.numel // rows, chosen.step * unit, 1), chosen.start * unit)
    return plan_write(site.compact(site.x), view, site.elements(src), Limits(max_rank=site.max_rank))


def _copy(site: Site) -> Result:
    src, target = site.given["src"], shape_of(site.node)
    if src.meta["val"].dtype != site.node.meta["val"].dtype or len(shape_of(src)) > len(target):
        return None
    return broadcast(site.elements(src), _aligned(shape_of(src), len(target)), target, site.max_rank)


def _split(site: Site) -> Result:
    rows, _ = site.around(site.dim())
    edges = [0, *itertools.accumulate(part.numel() // rows for part in site.node.meta["val"])]
    if edges[-1] * rows != site.x.numel:
        return None
    return [cut(site.x, rows, start, stop, site.max_rank) for start, stop in itertools.pairwise(edges)]


def _cat(site: Site) -> Result:
    shape = shape_of(site.node)
    rows = math.prod(shape[: site.given["dim"] % len(shape)])
    return join([site.elements(x) for x in site.given["tensors"]], rows, site.max_rank)


def _roll(site: Site) -> Result:
    x, shifts, dims = site.x, _listed(site.given["shifts"]), _listed(site.given["dims"])
    for shift, (rows, unit) in zip(shifts, [site.around(dim % len(site.shape)) for dim in dims] or [(1, 1)]):
        length = x.numel // rows
        if edge := -shift * unit % length:
            x = join(
                [cut(x, rows, edge, length, site.max_rank), cut(x, rows, 0, edge, site.max_rank)], rows, site.max_rank
            )
    return x


def _flip(site: Site) -> Result:
    x = site.x
    for dim in site.given["dims"]:
        x, axis = with_axis(x, *site.around(dim % len(site.shape)), site.max_rank)
        x = site.again_on(x, dims=[axis])
    return x


def _pad(site: Site) -> Result:
    if site.given.get("mode", "constant") != "constant":
        return None
    x, shape, amounts = site.x, list(site.shape), site.given["pad"]
    for dim, before, after in zip(reversed(range(len(shape))), amounts[::2], amounts[1::2]):
        if before or after:
            x, axis = with_axis(x, math.prod(shape[:dim]), math.prod(shape[dim + 1 :]), site.max_rank)
            x = site.again_on(x, pad=[0, 0] * (len(x.shape) - 1 - axis) + [before, after])
            shape[dim] += before + after
    return x


def _along_one_dim(site: Site) -> Result:
    x, axis = with_axis(site.x, *site.around(site.dim()), site.max_rank)
    return site.again_on(x, dim=axis)


def _gather(site: Site) -> Result:
    dim, index = site.dim(), site.given["index"]
    x, shape = site.x, list(site.shape)
    for other, size in enumerate(shape_of(index)):
        if other != dim:  # An index that is smaller than its input reads only the start of it.
            x = pick(x, math.prod(shape[:other]), math.prod(shape[other + 1 :]), range(size), site.max_rank)
            shape[other] = size
    rows, unit = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    indices = reshape(site.elements(index), (rows, shape_of(index)[dim], unit))
    return site.again_on(reshape(x, (rows, shape[dim], unit)), dim=1, index=indices)


def _index(site: Site) -> Result:
    (dim, index), *others = ((at, x) for at, x in enumerate(site.given["indices"]) if x is not None)
    if others or index.meta["val"].dtype in (torch.bool, torch.uint8):
        return None
    rows, unit = site.around(dim)
    flat = site.plans(reshape(site.elements(index), [index.meta["val"].numel()]), site.build)
    return site.again_on(reshape(site.x, (rows, site.shape[dim], unit)), indices=[None, flat])


def _index_put(site: Site) -> Result:
    (dim, index), *others = ((at, x) for at, x in enumerate(site.given["indices"]) if x is not None)
    if others or index.meta["val"].dtype in (torch.bool, torch.uint8):
        return None
    (rows, unit), values, count = site.around(dim), site.given["values"], index.meta["val"].numel()
    written = (*site.shape[:dim], *shape_of(index), *site.shape[dim + 1 :])
    if len(shape_of(values)) > len(written):
        return None
    spread = broadcast(site.elements(values), _aligned(shape_of(values), len(written)), written, site.max_rank)
    flat = site.plans(reshape(site.elements(index), [count]), site.build)
    data = reshape(site.x, (rows, site.shape[dim], unit))
    return site.again_on(data, indices=[None, flat], values=reshape(spread, (rows, count, unit)))


def _embedding(site: Site) -> Result:
    indices = site.elements(site.given["indices"])
    return site.again(indices=reshape(indices, [indices.numel]))


def _on_images(site: Site) -> Result:
    return site.again_on(reshape(site.x, (math.prod(site.shape[:-3]), *site.shape[-3:])))


def _reduction(site: Site) -> Result:
    dims, shape = site.given.get("dim"), site.shape
    if isinstance(dims, int):
        return _along_one_dim(site)
    if not dims:
        return site.again_on(site.compact(site.x))
    reduced = {dim % len(shape) for dim in dims}
    x, order = site.x, [dim for dim, size in enumerate(shape) if size > 1 or dim == min(reduced)]
    if len(list(itertools.groupby(order, key=reduced.__contains__))) > MIN_RANK_LIMIT:
        order = sorted(range(len(shape)), key=reduced.__contains__)
        x = transpose(x, shape, order, site.max_rank)
    groups = [
        (flag, math.prod(shape[dim] for dim in run)) for flag, run in itertools.groupby(order, reduced.__contains__)
    ]
    x = reshape(x, (size for _, size in groups))
    return site.again_on(x, dim=[at for at, (flag, _) in enumerate(groups) if flag])


def _on_last_dims(site: Site) -> Result:
    kept = len(site.given.get("normalized_shape", [1]))
    if kept >= site.max_rank or any(len(shape_of(x)) > site.max_rank for x in site.node.all_input_nodes[1:]):
        return None
    x = site.compact(site.x)
    if x.shape[-kept:] != site.shape[-kept:]:
        x = reshape(x, (*merge_leading(site.shape[:-kept], max(1, MIN_RANK_LIMIT - kept)), *site.shape[-kept:]))
    return site.again_on(x)


def _matmul(site: Site) -> Result:
    operands = {name: site.given[name] for name in ("self", "other") if len(shape_of(site.given[name])) > 2}
    return site.again(**_broadcast_together(site, operands, kept=2))


def _pointwise(site: Site) -> Result:
    # A 0-d operand stays 0-d, since its rank decides the result's dtype.
    operands = {name: x for name, x in site.given.items() if is_tensor(x) and shape_of(x)}
    elements = {name: site.elements(x) for name, x in operands.items()}
    whole = math.prod(shape_of(site.node))
    if not operands or any(x.numel not in (1, whole) for x in elements.values()):
        return site.again(**_broadcast_together(site, operands, kept=0))
    full = [x for x in elements.values() if x.numel == whole]
    shape = site.compact(min(full, key=lambda x: len(x.unshaped.shape) > site.max_rank)).shape or (1,)
    return site.again(**{k: reshape(x, shape if x.numel == whole else [1] * len(shape)) for k, x in elements.items()})


def _like_first(site: Site) -> Result:
    """An op whose other tensors give only a dtype or a value."""
    if any(len(shape_of(x)) > site.max_rank for x in site.node.all_input_nodes[1:]):
        return None
    return site.again_on(site.compact(site.x))


def _quantize(site: Site) -> Result:
    x = site.compact(site.x)
    value = site.plans(x, site.build)
    if is_dequantize(value) and value.args[1:] == site.node.args[1:]:
        return source_of(value.all_input_nodes[0])
    return site.again_on(source_of(site.plans(x, site.build, requantize=False)))


def _filled(site: Site) -> Result:
    size = list(merge_leading(shape_of(site.node), MIN_RANK_LIMIT))
    return site.again_on(site.compact(site.x), size=size) if site.first == "self" else site.again(size=size)


def _broadcast_together(site: Site, operands: dict[str, Node], kept: int) -> dict[str, Step]:
    """The operands with all but their last `kept` dims merged.

    Neighbours merge only if the same operands broadcast along both. Where that leaves too many, the first
    dims are expanded until it does not.
    """
    rank = max(len(shape_of(x)) for x in operands.values())
    shapes = [_aligned(shape_of(x), rank) for x in operands.values()]
    heads = [shape[: rank - kept] for shape in shapes]
    target = tuple(map(max, zip(*heads)))
    for count in range(len(target) + 1):
        grown = [head if max(head[:count], default=1) == 1 else (*target[:count], *head[count:]) for head in heads]
        merged = merge_broadcast(grown)
        if len(merged[0]) + kept <= site.max_rank:
            break
    steps = {}
    for (name, x), shape, head, small in zip(operands.items(), shapes, grown, merged):
        tail = shape[rank - kept :]
        steps[name] = reshape(broadcast(site.elements(x), shape, (*head, *tail), site.max_rank), (*small, *tail))
    return steps


def _aligned(shape: Sequence[int], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _listed(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


_BY_KIND = {
    Kind.RESHAPE | Kind.COPY: _same_elements,
    Kind.PERMUTE: _permute,
    Kind.EXPAND: _expand,
    Kind.REPEAT: _repeat,
    Kind.SLICE: _slice,
    Kind.SPLIT: _split,
    Kind.JOIN: _cat,
    Kind.PAD: _pad,
    Kind.SOFTMAX: _along_one_dim,
    Kind.REDUCE: _reduction,
    Kind.CAST: _like_first,
    Kind.POINTWISE: _pointwise,
}
_NAMES: dict[Callable[[Site], Result], str] = {
    _same_elements: "dropout",
    _repeat_interleave: "repeat_interleave",
    _slice_scatter: "slice_scatter select_scatter",
    _copy: "copy",
    _roll: "roll",
    _flip: "flip",
    _along_one_dim: "log_softmax _log_softmax cumsum index_select glu topk sort",
    _gather: "gather",
    _index: "index",
    _index_put: "index_put",
    _embedding: "embedding",
    _on_images: "pixel_shuffle pixel_unshuffle",
    _on_last_dims: "linear layer_norm native_layer_norm rms_norm",
    _matmul: "matmul",
    _like_first: "full_like zeros_like ones_like dequantize_per_tensor",
    _quantize: "quantize_per_tensor",
    _filled: "full zeros ones new_full new_zeros new_ones",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
