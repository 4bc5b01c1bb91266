"""Learns the scale of each output from a float graph and the values that it takes.

An output is followed back through the ops that join, move, mask or weigh values, and each tensor where that ends
gives its own size to its part. Such a tensor is cut further only where some of its channels are far quieter.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from etnpu._compat.private.torch import tree_leaves
from etnpu._judge.scale import Scale, Scales
from etnpu._runner import is_real
from etnpu.backends.transforms.precision.mask_observer import GAP
from etnpu.backends.transforms.precision.masks import HUGE
from etnpu.backends.transforms.precision.retype import SENTINEL
from etnpu.exir.graph.aliases import Aliases, stored_values
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, has_dynamic_size, is_float_tensor, shape_of
from etnpu.exir.graph.stored import Stored
from etnpu.exir.partition import constant_only_nodes

_QUIETER = 10.0  # The factor from which channels are a part of their own,
_FEWEST_CHANNELS = 1 / 16  # and the share of them that it takes. Fewer count as dead.
_FEWEST_VALUES = 8  # The peak of fewer may be small by chance.
_MOST_STEPS = 12  # back from an output
_MOVES = Kind.MOVE | Kind.JOIN
# A channel that these cut off is still computed at the size of their operand.
_RECTIFIERS = {
    "relu",
    "relu6",
    "hardtanh",
    "clamp",
    "clamp_min",
    "leaky_relu",
    "gelu",
    "silu",
    "hardswish",
    "mish",
    "elu",
}
_SQUASHERS = {"sigmoid", "hardsigmoid", "softmax", "_softmax", "log_softmax", "_log_softmax", "exp", "softplus"}
_SUMS, _CHOICES = {"add", "sub", "rsub"}, {"where", "masked_fill"}
_ZERO = torch.zeros((), dtype=torch.float64)
_KEEPS_SIZE = {"dropout", "neg", "abs"}


class _Seen:
    """The extremes of one tensor, masks apart: of all of it, and of each channel along its second and last dims."""

    def __init__(self) -> None:
        self.peak, self.count, self.has_masks, self.rank = 0.0, 0, False, 0
        self.is_two_valued = True  # 0 and one negative number, as an additive mask of any size is.
        self._ends: dict[int, Tensor | None] = {}

    def add(self, value: Tensor) -> None:
        data = value.detach().float()
        low, high = map(float, data.aminmax())
        self.is_two_valued &= high <= 0 and bool(((data == 0) | (data == low)).all())
        if not (low > -HUGE and high < SENTINEL):
            data = self._without_masks(data)
            low, high = map(float, data.aminmax())
        self.peak, self.count, self.rank = max(self.peak, -low, high), self.count + data.numel(), data.dim()
        for dim in {1, data.dim() - 1} if data.dim() > 1 else range(data.dim()):
            rows = data.movedim(dim, 0).reshape(data.shape[dim], -1)
            ends = torch.stack([-rows.amin(1), rows.amax(1)])
            before = self._ends.get(dim, ends)
            self._ends[dim] = ends.maximum(before) if before is not None and before.shape == ends.shape else None

    def _without_masks(self, data: Tensor) -> Tensor:
        """Masks stand apart from the data, and vary no more than it does."""
        data = data.where(data.abs() < SENTINEL, 0)
        huge, rest = data[data <= -HUGE], data.where(data > -HUGE, 0)
        size = float(rest.abs().max())
        if not (huge.numel() and 0 < GAP * size <= -huge.max()):
            return data
        if huge.max() - huge.min() > GAP * size and -huge.max() < FP16_MAX * size:
            return data
        self.has_masks = True
        return rest

    def sizes(self, *, by_channel: bool) -> Tensor:
        sizes = torch.tensor(self.peak, dtype=torch.float64)
        for dim, ends in self._ends.items() if by_channel and self.count >= 2 * _FEWEST_VALUES else ():
            if ends is not None:
                sizes = sizes.minimum(_grouped(self._levels(ends)).view(-1, *[1] * (self.rank - dim - 1)))
        return sizes * max(_FEWEST_VALUES / max(self.count, 1), 1)

    def _levels(self, ends: Tensor) -> Tensor:
        """A channel that varies as much as the loudest is near zero only by chance, unless most channels are."""
        peaks, spreads = ends.abs().amax(0).double(), ends.sum(0)
        usual = -(-peaks[peaks > 0]).median() if peaks.any() else peaks.max()
        is_spread_known = self.count >= _FEWEST_VALUES * len(peaks) and spreads.max() > 0
        by_spread = peaks.max() * spreads / spreads.max() if is_spread_known else peaks.max()
        return peaks.maximum(usual.minimum(by_spread)).where(peaks > 0, 0)


def unmasked_peak(value: Tensor) -> float:
    seen = _Seen()
    seen.add(value)
    return seen.peak


def _grouped(levels: Tensor) -> Tensor:
    """Each level rounded up to the largest of its group. A dead one gets the largest of all."""
    groups, live = torch.full_like(levels, top := float(levels.max())), levels > 0
    while (quiet := live & (levels <= top / _QUIETER)).sum() >= max(_FEWEST_CHANNELS * int(live.sum()), 1):
        groups[quiet] = top = float(levels[quiet].max())
    return groups


class Survey:
    """Show `watch` the values of the graph, and `add` the user outputs of each call. It works without a graph too."""

    def __init__(self, outputs: Sequence[Any] = (), stored: Stored | None = None) -> None:
        self._outputs, self._stored = outputs, stored
        self._results: dict[int, _Seen] = collections.defaultdict(_Seen)
        self._sources: dict[Node, list[Node]] = {}
        self._seen: dict[Node, _Seen] = {}
        self._constants: dict[Node, Any] = {}
        for node in filter(is_float_tensor, outputs):
            self._follow(node, _MOST_STEPS)

    @classmethod
    def of(cls, module: GraphModule) -> Survey:
        return cls(tree_leaves(module.graph.output_node().args), stored_values(module))

    def watch(self, node: Node, value: Any) -> Any:
        if node in self._seen and is_real(value):
            self._seen[node].add(value)
            if node in self._constant_nodes:
                self._constants[node] = value.detach()
        return value

    def add(self, outputs: Sequence[Any]) -> Sequence[Any]:
        for index, value in enumerate(outputs):
            seen = self._results[index]
            if isinstance(value, Tensor) and is_real(
                real := torch.view_as_real(value.resolve_conj()).abs().amax(-1) if value.is_complex() else value
            ):
                seen.add(real)
        return outputs

    def scales(self, chosen: Collection[int] | None = None) -> Scales:
        return [self._scale(at) if chosen is None or at in chosen else None for at in range(len(self._results))]

    def _scale(self, index: int) -> Scale:
        result, node = self._results[index], self._outputs[index] if self._outputs else None
        if node in self._seen and self._seen[node].count and not self._aliases.is_written_from(node, node.next):
            scale = self._scale_of(node, {})
        else:
            scale = Scale(result.sizes(by_channel=True), _ZERO, result.has_masks)
        top = min(float(scale.sizes.max()), result.peak) or result.peak
        return dataclasses.replace(scale, sizes=scale.sizes.clamp(max=top).where(scale.sizes > 0, top))

    @functools.cached_property
    def _graph(self) -> torch.fx.Graph:
        return next(filter(is_float_tensor, self._outputs)).graph

    @functools.cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self._graph)

    @functools.cached_property
    def _constant_nodes(self) -> Collection[Node]:
        is_weight = self._stored.is_weight if self._stored else lambda _: False
        return {*constant_only_nodes(self._graph.nodes, is_weight), *filter(is_weight, self._graph.nodes)}

    def _follow(self, node: Node, steps: int) -> None:
        if node not in self._seen:
            self._seen[node] = _Seen()
            self._sources[node] = self._sources_of(Op(node)) if steps and node not in self._constant_nodes else []
            for source in self._sources[node]:
                self._follow(source, steps - 1)

    def _sources_of(self, op: Op) -> list[Node]:
        """The float operands from whose scales the op's follows. None at all if it has a scale of its own."""
        floats, name = list(filter(is_float_tensor, op.node.all_input_nodes)), op.base_name
        if not op.aten or has_dynamic_size(op.node):
            return []
        if any(self._aliases.is_written_from(each, each.next) for each in floats) and name not in _RECTIFIERS:
            return []
        are_all_floats = floats == op.node.all_input_nodes
        if name in ("mul", "div"):
            varies = [isinstance(each, Node) and each not in self._constant_nodes for each in op.args[:2]]
            is_weighed = varies == [True, False] or (name == "mul" and varies == [False, True])
            return floats if is_weighed and are_all_floats and not op.get("rounding_mode") else []
        if name in _CHOICES or (are_all_floats and (op.is_(Kind.JOIN) or (name in _SUMS and op["alpha"] == 1))):
            return floats
        is_passed_on = name in _RECTIFIERS | _KEEPS_SIZE or op.is_(Kind.MOVE | Kind.COPY | Kind.CAST)
        return floats if is_passed_on and are_all_floats and floats == [op.args[0]] else []

    def _scale_of(self, node: Node, known: dict[Node, Scale]) -> Scale:
        if node not in known:
            seen, sources = self._seen[node], self._sources[node]
            if sources and all(self._seen[each].count for each in sources):
                scale = self._derived(Op(node), {each: self._scale_of(each, known) for each in sources})
            else:
                scale = Scale(self._own_sizes(node), _ZERO + (Op(node).base_name == "sigmoid"))
            sizes = scale.sizes.minimum(seen.sizes(by_channel=False)) if seen.peak else scale.sizes
            known[node] = Scale(sizes, scale.spans, scale.has_masks or seen.has_masks)
        return known[node]

    def _derived(self, op: Op, sources: dict[Node, Scale]) -> Scale:
        data = {each: scale for each, scale in sources.items() if not self._is_mask(each, op)} or sources
        has_masks = len(data) < len(sources) or op.base_name in _CHOICES or any(s.has_masks for s in data.values())

        def combined(values: dict[Node, Tensor]) -> Tensor:
            if op.is_(_MOVES):
                full = {each: value.expand(shape_of(each)).contiguous() for each, value in values.items()}
                return op.aten(*map_arg(op.node.args, full.__getitem__), **op.node.kwargs)
            if op.base_name in ("mul", "div"):
                (varying,) = (each for each in values if each not in self._constant_nodes)
                other = op.args[1 if varying is op.args[0] else 0]
                factors = torch.as_tensor(self._constants.get(other, other)).double().abs()
                return values[varying] * _grouped(
                    (factors if op.base_name == "mul" else 1 / factors).nan_to_num(0, 0, 0)
                )
            return functools.reduce(torch.maximum, values.values())

        sizes = combined({each: scale.sizes for each, scale in data.items()})
        if op.base_name in _SUMS and isinstance(op["other"], int | float):
            sizes = sizes.clamp(min=abs(op["other"]))
        return Scale(sizes, combined({each: scale.spans for each, scale in data.items()}), has_masks)

    def _is_mask(self, operand: Node, reader: Op) -> bool:
        if reader.base_name in _CHOICES:
            return operand in self._constant_nodes
        return reader.base_name == "add" and self._seen[operand].is_two_valued and operand.meta["val"].numel() > 1

    def _own_sizes(self, node: Node) -> Tensor:
        if node in self._constants and not has_dynamic_size(node):
            sizes = self._constants[node].double().abs().nan_to_num(0, 0, 0)
            return _grouped(sizes := sizes.where(sizes <= self._seen[node].peak, 0)).where(sizes > 0, 0)
        return self._seen[node].sizes(by_channel=not _is_cut_off(Op(node)))


def _is_cut_off(op: Op) -> bool:
    """Whether a small channel is one that an activation has pressed towards zero, perhaps before a pooling."""
    while (
        op.is_(Kind.MOVE | Kind.COPY | Kind.CAST | Kind.REDUCE)
        or "pool" in op.name
        or op.base_name in ("dropout", "getitem")
    ):
        op = op.source
    return op.base_name in _RECTIFIERS | _SQUASHERS
