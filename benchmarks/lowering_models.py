"""The models whose lowering is timed. All have random weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Block(nn.Module):
    """A tiny transformer block of 40 nodes."""

    def __init__(self, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.activation = activation
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.project, self.expand, self.contract = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        query, key, value = (linear(normed).view(1, 8, 4, 8).transpose(1, 2) for linear in self.qkv)
        weights = (query @ key.transpose(-1, -2) * 0.35).softmax(-1)
        x = x + self.project((weights @ value).transpose(1, 2).reshape(1, 8, 32))
        return x + self.contract(self.activation(self.expand(self.norms[1](x))))


def stack(blocks: int, erf_every: int = 4) -> Example:
    activations = (nn.functional.gelu if (i + 1) % erf_every else torch.erf for i in range(blocks))
    return nn.Sequential(*map(Block, activations)).eval(), (torch.randn(1, 8, 32),)


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens)[0]


def _resnet50() -> Example:
    import torchvision

    return torchvision.models.resnet50().eval(), (torch.randn(1, 3, 224, 224),)


def _mobilenet_v2() -> Example:
    import torchvision

    return torchvision.models.mobilenet_v2().eval(), (torch.randn(1, 3, 224, 224),)


def _distilbert() -> Example:
    import transformers

    model = transformers.DistilBertModel(transformers.DistilBertConfig())
    return _FirstOutput(model).eval(), (torch.randint(1000, (1, 32)),)


ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "distilbert": _distilbert,
}
