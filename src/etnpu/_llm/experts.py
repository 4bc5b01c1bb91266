"""Runs a mixture of experts with static shapes: every expert takes every token, and the router's weights pick."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from etnpu._compat.private.transformers import gate_of


def run_every_expert(model: nn.Module) -> None:
    """Edits the modules that follow transformers' interface for experts."""
    for module in list(model.modules()):
        if all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj")):
            up = "gate_up_proj" if module.has_gate else "up_proj"
            module.ups, module.downs = _layers(module, up), _layers(module, "down_proj")
            module.forward = functools.partial(_mixture, module)
            delattr(module, up)
            del module.down_proj


def _layers(module: Any, name: str) -> nn.ModuleList:
    """A linear layer of its own lets each expert have the formats that any other layer can."""
    layers = nn.ModuleList()
    for index, weight in enumerate(getattr(module, name).detach()):
        layers.append(layer := nn.Linear(1, 1, bias=module.has_bias, device="meta"))
        layer.weight = nn.Parameter((weight.T if module.is_transposed else weight).contiguous(), requires_grad=False)
        if module.has_bias:
            layer.bias = nn.Parameter(getattr(module, f"{name}_bias").detach()[index], requires_grad=False)
    return layers


def _mixture(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    is_chosen = top_k_index[..., None] == torch.arange(len(module.ups))
    shares = torch.where(is_chosen, top_k_weights[..., None], 0.0).sum(1)
    activation = gate_of(module) if module.has_gate else module.act_fn
    results = (down(activation(up(hidden_states))) for up, down in zip(module.ups, module.downs))
    return functools.reduce(torch.add, (each * shares[:, at : at + 1] for at, each in enumerate(results)))
