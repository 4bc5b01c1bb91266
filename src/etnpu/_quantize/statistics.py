"""The size of each channel of the tensors that layers read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from etnpu._runner import Inputs, Runner
from etnpu.backends.transforms.precision.scale_rules import channel_dim, is_layer
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored


@dataclasses.dataclass
class Channels:
    halves: Tensor  # The peaks in the even samples, and in the odd ones.
    powers: Tensor  # Mean squares.

    @property
    def peaks(self) -> Tensor:
        return self.halves.amax(0)

    @property
    def likely_peaks(self) -> Tensor:
        """Where one channel is loud in half of the samples only, any quiet one may be as loud in the next."""
        is_erratic = self.peaks > 2 * self.halves.amin(0)
        return self.peaks.clamp(min=(self.peaks * is_erratic).max())


def layers(module: GraphModule, stored: Stored) -> list[Op]:
    ops = (Op(node, stored) for node in module.graph.nodes)
    return [op for op in ops if is_layer(op) and op.dtype.is_floating_point]


def by_channel(values: Tensor, dim: int) -> Tensor:
    """One row for each position, and one column for each channel."""
    return values.movedim(dim, -1).reshape(-1, values.shape[dim])


def measure_channels(module: GraphModule, samples: Iterable[Inputs]) -> dict[str, Channels]:
    """Those of each layer's input, by the layer's name."""
    found: dict[Node, Channels] = {}
    dims = {op.node: channel_dim(op) for op in layers(module, Stored(module))}
    count = 0

    def watch(node: Node, value: Tensor) -> None:
        for layer in node.users:
            if layer in dims and layer.args[0] is node:
                rows = by_channel(value, dims[layer]).nan_to_num(0, 0, 0)
                seen = found.setdefault(layer, Channels(torch.zeros(2, rows.shape[1]), torch.zeros(rows.shape[1])))
                seen.halves[count % 2].clamp_(min=rows.abs().amax(0))
                seen.powers += rows.square().mean(0)

    for _ in Runner(module, watch).outputs(samples):
        count += 1
    return {layer.name: Channels(seen.halves, seen.powers / count) for layer, seen in found.items()}


def by_input_channel(layer: Op) -> Tensor:
    """The sizes of a layer's weights, as [groups, results of a group, inputs of a group, window]."""
    weight, groups = weight_of(layer), layer.get("groups", 1)
    return weight.abs().reshape(groups, len(weight) // groups, weight.shape[1], -1)


def weight_of(layer: Op) -> Tensor:
    """The weight as it is now, which a rewrite may have replaced since `layer` was made."""
    weight: Any = Op(layer.node, layer.stored).operand("weight").constant
    return weight.detach()
