"""Keeps each bias within 32 bits, by coarser steps for the few channels where it would not be.

A bias is stored in units of the input's step times the weights'. A channel whose weights are nearly zero, or an input
that is, makes that unit so small that the bias saturates, and the layer is then wrong for every input. A coarser scale
for the bias alone does not help, since an NPU converts it back.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver, PerChannelMinMaxObserver

from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored

_LARGEST_CODE = 2**28  # The sum needs room too.
_LARGEST_GROUPED_CODE = 2**25  # HTP's 16-bit depthwise convolution was seen to fail from 2**27 on.
# Steps that suit a call on next to nothing would ruin a weight for its other calls, so that input's steps widen first.
_MOST_INPUT_RATIO = 16
_MIN_MAX = PerChannelMinMaxObserver | MinMaxObserver


def with_room_for_biases(convert: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends the step of `convert_pt2e` that turns observers into Q and DQ nodes."""

    @functools.wraps(convert)
    def room_first(model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        make_room_for_biases(model)
        return convert(model, *args, **kwargs)

    return room_first


def make_room_for_biases(module: GraphModule) -> None:
    """`module` has calibrated observers."""
    stored = Stored(module)
    calls: dict[Any, list[Op]] = collections.defaultdict(list)
    for node in module.graph.nodes:
        layer = Op(node, stored)
        if layer.aten is not None and all(isinstance(layer.get(name), Node) for name in ("input", "weight")):
            of_weight = _observer(layer["weight"])
            if _observer(layer["input"]) is not None and isinstance(of_weight, _MIN_MAX):
                calls[of_weight].append(layer)
    for of_weight, layers in calls.items():
        coarsest = max(_step(_observer(layer["input"])) for layer in layers)
        for layer in layers:
            _make_room(layer, of_weight, coarsest / _MOST_INPUT_RATIO)


def _make_room(layer: Op, of_weight: Any, coarsest_input_step: float) -> None:
    if not isinstance(layer.get("bias"), Node) or not isinstance(
        _observer(layer["bias"]), DerivedObserverOrFakeQuantize
    ):
        return
    if (bias := layer.stored.tensor(layer["bias"].args[0])) is None:
        return
    # The groups of a transposed convolution share their scales.
    sizes = bias.detach().abs().reshape(-1, of_weight.max_val.numel()).amax(0).view_as(of_weight.max_val)
    units = sizes / (_LARGEST_CODE if layer.get("groups", 1) == 1 else _LARGEST_GROUPED_CODE)
    of_input = _observer(layer["input"])
    step = min(float((units / of_weight.calculate_qparams()[0]).max()), coarsest_input_step)
    if step > _step(of_input) and isinstance(of_input, MinMaxObserver):
        of_input.max_val = torch.full_like(of_input.max_val, step * (of_input.quant_max - of_input.quant_min))
    of_weight.max_val = torch.maximum(of_weight.max_val, units / _step(of_input) * (of_weight.quant_max + 0.5))


def _step(observer: Any) -> float:
    return float(observer.calculate_qparams()[0].max())


def _observer(node: Node) -> Any:
    module: Any = node.graph.owning_module
    return module.get_submodule(node.target) if node.op == "call_module" else None
