"""The small programs with which a rule shows its form."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    modes: tuple[str, ...]
    layer: Callable[[], torch.nn.Module] | None
    whole: bool
    options: Mapping[str, Any]

    def example(self) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
        """Drawn from torch's global generator. Floats are exact in fp16, so that no rounding crosses a step."""
        inputs = (each() if callable(each) else torch.randn(each).half().float() for each in self.inputs)
        return _Program(self.function, self.layer and self.layer()).eval(), tuple(inputs)


def sample(
    function: Callable[..., Any],
    *inputs: tuple[int, ...] | Callable[[], torch.Tensor],
    modes: str = "fp16 16a8w",
    layer: Callable[[], torch.nn.Module] | None = None,
    whole: bool = True,
    **options: Any,
) -> Sample:
    """A shape stands for a random float input, and a function makes any other.

    With `layer`, the function gets that module before its inputs. `whole` promises one delegate and no CPU op.
    `options` go to the backend's tests, such as `soc` and `tolerance`.
    """
    return Sample(function, inputs, tuple(modes.split()), layer, whole, options)


def integers(*shape: int, low: int = -9, high: int = 10, dtype: torch.dtype = torch.int64) -> Callable[[], Any]:
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def positions(*shape: int, below: int) -> Callable[[], Any]:
    return integers(*shape, low=0, high=below)


def masks(*shape: int) -> Callable[[], Any]:
    return lambda: torch.rand(shape) > 0.5


def between(low: float, high: float, *shape: int) -> Callable[[], Any]:
    return lambda: torch.empty(shape).uniform_(low, high).half().float()


def distinct(*shape: int) -> Callable[[], Any]:
    """Floats with no ties, and each well clear of a whole number."""
    count = torch.Size(shape).numel()
    return lambda: (torch.randperm(count).view(shape) - count // 2) / 4 + 0.125


class _Program(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], layer: torch.nn.Module | None) -> None:
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs) if self.layer is None else self.function(self.layer, *inputs)
