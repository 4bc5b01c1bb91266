"""Evens out the channels that layers read, and moves the difference into their weights, as SmoothQuant does.

Between two layers, through a ReLU, this is also cross-layer equalization, with activations' sizes in place of weights'.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from etnpu._quantize.graph import rename
from etnpu._quantize.side_branch import SIDE
from etnpu._quantize.statistics import Channels, by_input_channel, layers
from etnpu.backends.transforms.precision.scale_rules import along, channel_dim
from etnpu.backends.transforms.precision.scaling import Scaler, Scaling
from etnpu.exir.graph.op import Op

SUFFIX = "_smoothing"
_STRENGTHS = (0.5, 0.75, 1.0)
_SMALLEST = 2.0**-8  # of the largest channel. One that is quiet in the samples may not always be.


@dataclasses.dataclass
class Smoothing:
    """The layers that read one tensor. A plan knows them by the first."""

    readers: list[Op]
    channels: Channels

    @property
    def name(self) -> str:
        return min((reader.node.name for reader in self.readers), key=lambda name: name.endswith(SIDE))

    def best(self) -> tuple[float, float]:
        """The strength with the least 8-bit noise in the layers' results, and the factor by which the noise falls."""
        plain = self._noise(torch.ones_like(self.channels.peaks))
        noise, strength = min((self._noise(self._divisors(strength)), strength) for strength in _STRENGTHS)
        return strength, plain / noise if noise > 0 else 1

    def is_free(self, scaler: Scaler, strength: float) -> bool:
        return self._folded(scaler, strength) is not None

    def apply(self, scaler: Scaler, strength: float) -> None:
        scaling = self._folded(scaler, strength)
        if scaling is None:
            rename(scaler.insert_factor([reader.node for reader in self.readers]), self.name + SUFFIX)
            scaling = self._folded(scaler, strength)
        if scaling is not None:  # Channels that are even already give none.
            scaler.apply(scaling)

    def _folded(self, scaler: Scaler, strength: float) -> Scaling | None:
        scale = along(-self._divisors(strength).double().log2(), channel_dim(self.readers[0]))
        return scaler.plan(self.readers[0].node.all_input_nodes[0], scale, only_free=True)

    def _divisors(self, strength: float) -> Tensor:
        columns = torch.stack([_of_rows_at_one(reader).amax((1, 3)).flatten() for reader in self.readers]).amax(0)
        divisors = _floored(self.channels.likely_peaks) ** strength / _floored(columns) ** (1 - strength)
        return divisors / divisors.log().mean().exp()

    def _noise(self, divisors: Tensor) -> float:
        """Up to a constant factor, with one scale for the input and one for each row of the weights."""
        step, total = (self.channels.likely_peaks / divisors).max(), 0.0
        for reader in self.readers:
            sizes = by_input_channel(reader)
            groups, _, _, window = sizes.shape
            sizes = sizes * divisors.reshape(groups, 1, -1, 1)
            powers = (self.channels.powers / divisors.square()).reshape(groups, -1).sum(1) * window
            of_weights = (sizes.amax((2, 3)).square().sum(1) * powers).sum()
            total += float(step.square() * sizes.square().sum() + of_weights)
        return total


def smoothing_sites(scaler: Scaler, channels: Mapping[str, Channels]) -> Iterator[Smoothing]:
    readers: dict[tuple[Node, int], list[Op]] = {}
    for layer in layers(scaler.module, scaler.stored):
        if layer.node.name in channels and not scaler.stored.is_weight(layer["input"]):
            key = layer["input"] if not scaler.is_overwritten(layer["input"]) else layer.node
            readers.setdefault((key, channel_dim(layer)), []).append(layer)
    for group in readers.values():
        yield Smoothing(group, channels[group[0].node.name])


def _of_rows_at_one(layer: Op) -> Tensor:
    """Each row has a scale of its own, so only the sizes within a row count."""
    sizes = by_input_channel(layer)
    return sizes / sizes.amax((2, 3), keepdim=True).clamp(min=1e-30)


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=max(float(sizes.max()) * _SMALLEST, 1e-30))
