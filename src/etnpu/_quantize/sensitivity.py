"""How much of the noise in a model's outputs comes from rounding each tensor, at each level.

To first order an error `e` in a tensor adds `|J e|^2` to the noise, where J is the Jacobian of the outputs. One
backward pass from a random direction estimates that for every tensor at once, so the cost is linear in the depth.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu._errors import brief
from etnpu._judge.scores import Weigh
from etnpu._quantize.simulation import Mix, Simulation
from etnpu._runner import Inputs, Runner, is_real

_DIRECTIONS = 2  # for each sample
_HUGE_ERROR = 1e15  # A mask saturates by more than fp32 can square.


@dataclasses.dataclass
class Sensitivity:
    """Noise as a share of the outputs' power, with one entry for each level."""

    of_operands: dict[tuple[Node, Node], list[float]]  # by tensor and reader
    of_weights: dict[Node, list[float]]  # by reader

    def shares(self, mix: Mix) -> tuple[dict[Node, float], dict[Node, float]]:
        """In one mix, the noise of each tensor, and of each op's weights."""
        of_tensors: dict[Node, float] = defaultdict(float)
        for (node, reader), noise in self.of_operands.items():
            of_tensors[node] += noise[min((mix[end] for end in (node, reader) if end in mix), default=-1)]
        return of_tensors, {node: noise[mix.get(node, -1)] for node, noise in self.of_weights.items()}


def measure_sensitivity(
    simulation: Simulation, samples: Iterable[Inputs], weights: Sequence[Weigh | None]
) -> Sensitivity:
    """`weights` are the outputs' `noise_weights`."""
    # After a fork, torch rebuilds its thread pool on first use. Autograd's threads would race to do so, and abort.
    torch.set_num_threads(torch.get_num_threads())
    probe, random, passes = _Probe(simulation), torch.Generator().manual_seed(0), 0
    with torch.enable_grad(), _unless_underivable():
        for outputs in probe.outputs(samples):
            judged = [(y, weigh(y)) for y, weigh in zip(outputs, weights) if weigh and is_real(y) and y.requires_grad]
            for _ in range(_DIRECTIONS if judged else 0):
                signs = [(torch.randint(2, y.shape, generator=random) * 2 - 1) * factors for y, factors in judged]
                torch.autograd.grad([y for y, _ in judged], probe.anchor, signs, retain_graph=True, allow_unused=True)
            passes += _DIRECTIONS
    return Sensitivity(
        *({key: (total / max(passes, 1)).tolist() for key, total in sums.items()} for sums in probe.sums)
    )


@contextlib.contextmanager
def _unless_underivable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # An op without a derivative, or a write over a value that the derivative needs.
        warnings.warn(
            f"The model has no gradient, so its tensors are not ranked by sensitivity, and a search tries only "
            f"one format for all ops: {brief(error)}",
            stacklevel=1,
        )


class _Probe(Runner):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation.module)
        self.aliases, self.simulation = simulation.runner.aliases, simulation
        self.anchor = torch.zeros((), requires_grad=True)  # Added to each tensor, so that all get a gradient.
        zeros = functools.partial(torch.zeros, len(simulation.levels), dtype=torch.float64)
        self.sums: tuple[dict[Any, Tensor], dict[Any, Tensor]] = defaultdict(zeros), defaultdict(zeros)

    def compute(self, node: Node, operands: dict[Node, Any]) -> Any:
        simulation, levels = self.simulation, self.simulation.levels
        weights = [each for each, value in operands.items() if is_real(value) and simulation.stored.is_weight(each)]
        for operand, value in operands.items():
            if operand in weights:
                operands[operand] = value.detach()
            elif is_real(value) and self.may_copy(operand, node) and not levels[0].are_tied(operand, node):
                exact = value.detach()
                errors = [level.of_operand(operand, node, exact) - exact for level in levels]
                operands[operand] = self._watched(value, errors, self.sums[0], (operand, node))
        result = super().compute(node, operands)
        if not weights or not is_real(result) or not all(self.may_copy(each, node) for each in operands):
            return result
        by_weights: dict[tuple[int, ...], Tensor] = {}
        errors = []
        with torch.no_grad():
            for level in range(len(levels)):
                rounded = {each: simulation.weight(each, node, level, operands[each]) for each in weights}
                key = tuple(id(tensor) for tensor in rounded.values() if tensor.numel() == _largest(rounded))
                if key not in by_weights:
                    by_weights[key] = super().compute(node, operands | rounded) - result
                errors.append(by_weights[key])
        return self._watched(result, errors, self.sums[1], node)

    def _watched(self, value: Tensor, errors: list[Tensor], sums: dict[Any, Tensor], key: Any) -> Tensor:
        stacked = torch.stack(errors).reshape(len(errors), -1).nan_to_num_(0).clamp_(-_HUGE_ERROR, _HUGE_ERROR)

        def record(gradient: Tensor | None) -> None:
            if gradient is not None:
                effects = (stacked * gradient.reshape(-1)).nan_to_num_(0, 0, 0)
                # The first term sees errors that add up, and the second has far less variance.
                sums[key] += (effects.sum(1).double().square() + effects.square().sum(1)) / 2

        watched = value + self.anchor
        watched.register_hook(record)
        return watched


def _largest(weights: dict[Node, Tensor]) -> int:
    return max(tensor.numel() for tensor in weights.values())
