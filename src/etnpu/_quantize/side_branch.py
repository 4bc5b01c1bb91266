"""Moves the loudest hidden channels between two layers into a small branch of their own, which can have 16 bits.

    second(f(first(x)))  ->  second_rest(f(first_rest(x))) + second_side(f(first_side(x)))

`f` is any graph of pointwise ops, and may read several layers, as a gated block does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu._errors import InputError
from etnpu._quantize.graph import rename
from etnpu._quantize.statistics import Channels, by_input_channel, layers
from etnpu.backends.transforms.precision.scale_rules import channel_dim, is_layer
from etnpu.backends.transforms.precision.scaling import Scaler, drop_if_unused
from etnpu.exir.graph.aliases import recompute
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op, is_tensor

SUFFIXES = SIDE, SUM = "_side", "_sum"
_WIDTHS = (32, 64)  # NPUs compute 32 channels at a time.
_LARGEST_SHARE = 0.25


@dataclasses.dataclass
class SideBranch:
    second: Op
    hidden: list[Node]  # The first layers and the ops after them, in graph order.
    channels: Channels

    @property
    def name(self) -> str:
        return self.second.node.name

    def best(self) -> tuple[int, float]:
        """A width, and the factor by which the noise of the channels that stay falls."""
        widths = [width for width in _WIDTHS if width <= len(self.channels.peaks) * _LARGEST_SHARE]
        loudness = self._loudness().sort(descending=True).values
        gains = {width: float(loudness[width].clamp(min=1e-3)) ** -2 for width in widths}
        return max(gains.items(), key=lambda item: item[1] / item[0] ** 0.5, default=(0, 1))

    def apply(self, scaler: Scaler, width: int) -> None:
        if width >= len(self.channels.peaks):
            raise InputError(f"{self.name} reads {len(self.channels.peaks)} channels, too few for a branch of {width}.")
        order = self._loudness().argsort(descending=True, stable=True)
        side, rest = order[:width].sort().values, order[width:].sort().values
        second, users = self.second.node, list(self.second.node.users)
        twins: dict[Node, Node] = {}
        for node in (*self.hidden, second):
            twins[node] = rename(Builder(node).copy(node, twins), node.name + SIDE)
            if node is second:
                twins[node].args = (*twins[node].args[:2], None, *twins[node].args[3:])[: len(node.args)]
            for each, kept in ((twins[node], side), (node, rest)):
                self._keep_channels(scaler.op(each), kept, is_second=node is second)
        total = Builder(second)(torch.ops.aten.add.Tensor, second, twins[second])
        second.append(rename(total, self.name + SUM))
        for user in users:
            user.replace_input_with(second, total)

    def _loudness(self) -> Tensor:
        """From 0 to 1: a channel's peak, or its largest part in a result, whichever stands out more."""
        peaks = self.channels.peaks
        parts = peaks * by_input_channel(self.second).amax((0, 1, 3))
        return torch.stack([each / each.max().clamp(min=1e-30) for each in (peaks, parts)]).amax(0)

    def _keep_channels(self, op: Op, kept: Tensor, *, is_second: bool) -> None:
        node, build, dim = op.node, Builder(op.node), channel_dim(self.second)
        if is_layer(op):
            dims = {op["weight"]: 1} if is_second else {each: 0 for each in (op["weight"], op["bias"]) if each}
        else:
            dims = {each: dim for each in node.all_input_nodes if _varies(Op(each, op.stored), dim)}
        whole: dict[Node, Any] = {each: op.stored.tensor(each) for each in dims}
        cut = {each: build.constant(whole[each].detach().index_select(at, kept)) for each, at in dims.items()}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda each: cut.get(each, each))
        if op.name == "linear" and node.args[-1] is None:
            node.args = node.args[:-1]  # Qualcomm's builder takes any third argument for a bias.
        node.meta["val"] = recompute(node)
        for each in cut:
            drop_if_unused(each)


def side_branch_sites(scaler: Scaler, channels: Mapping[str, Channels]) -> Iterator[SideBranch]:
    for layer in layers(scaler.module, scaler.stored):
        if layer.node.name in channels and layer.get("groups", 1) == 1 and (hidden := _hidden_ops(scaler, layer)):
            yield SideBranch(layer, hidden, channels[layer.node.name])


def _hidden_ops(scaler: Scaler, second: Op) -> list[Node] | None:
    """The ops that make the input of `second`, if they keep channels apart and nothing else reads them."""
    dim, found, waiting = channel_dim(second), set(), [second["input"]]
    width = second.operand("weight").shape[1]
    while waiting:
        op = scaler.op(waiting.pop())
        if op.node in found or (op.is_weight and op.node is not second["input"]):
            continue
        if not (is_tensor(op.node) and scaler.can_scale(op.node) and op.rank >= -dim and op.shape[dim] == width):
            return None
        found.add(op.node)
        if is_layer(op):
            if channel_dim(op) != dim or op.get("groups", 1) != 1:
                return None
        elif op.is_(Kind.POINTWISE):
            waiting += op.node.all_input_nodes
        else:
            return None
    firsts = [node for node in found if is_layer(scaler.op(node))]
    is_closed = all(user in found or user is second.node for node in found for user in node.users)
    return sorted(found) if firsts and is_closed and not any(node.args[0] in found for node in firsts) else None


def _varies(op: Op, dim: int) -> bool:
    return op.is_weight and op.rank >= -dim and op.shape[dim] > 1
