"""Keeps each bias within 32 bits, by coarser steps for the few channels where it would not be.

A bias is stored in units of the input's step times the weights'. A channel whose weights are nearly zero, or an input
that is, makes that unit so small that the bias saturates, and the layer is then wrong for every input. A coarser scale
for the bias alone does not help, since an NPU converts it back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver, PerChannelMinMaxObserver

from etnpu.backends.transforms.rewrite.op import Op
from etnpu.exir.program.weights import Stored

_LARGEST_CODE = 2**28  # The sum needs room too.
_LARGEST_GROUPED_CODE = 2**25  # HTP's 16-bit depthwise convolution was seen to fail from 2**27 on.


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
    for node in module.graph.nodes:
        layer = Op(node, stored)
        if layer.aten is None or not all(isinstance(layer.get(name), Node) for name in ("input", "weight", "bias")):
            continue
        of_input, of_weight, of_bias = (_observer(layer[name]) for name in ("input", "weight", "bias"))
        if of_input is None or not isinstance(of_bias, DerivedObserverOrFakeQuantize):
            continue
        bias = stored.tensor(layer["bias"].args[0])
        if bias is not None and isinstance(of_weight, PerChannelMinMaxObserver | MinMaxObserver):
            # The groups of a transposed convolution share their scales.
            sizes = bias.detach().abs().reshape(-1, of_weight.max_val.numel()).amax(0).view_as(of_weight.max_val)
            largest = _LARGEST_CODE if layer.get("groups", 1) == 1 else _LARGEST_GROUPED_CODE
            least = sizes / (float(of_input.calculate_qparams()[0]) * largest) * (of_weight.quant_max + 0.5)
            of_weight.max_val = torch.maximum(of_weight.max_val, least)


def _observer(node: Node) -> Any:
    module: Any = node.graph.owning_module
    return module.get_submodule(node.target) if node.op == "call_module" else None
