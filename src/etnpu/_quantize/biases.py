"""Keeps each bias within 32 bits, by coarser steps for the few channels where it would not be.

A bias is stored in units of the input's step times the weights'. With 16-bit inputs, a channel whose weights are
nearly zero makes that unit so small that the bias saturates, and the layer is then wrong for every input.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e import PerChannelMinMaxObserver

from etnpu.backends.transforms.rewrite.op import Op, is_tensor
from etnpu.exir.program.weights import Stored

_LARGEST_CODE = 2**30  # The accumulator needs the other half.


def make_room_for_biases(module: GraphModule, observers: Mapping[tuple[str, str | None], Any]) -> None:
    """`observers` are calibrated, and go by the names in `module`."""
    stored = Stored(module)
    for op in (Op(node, stored) for node in module.graph.nodes):
        if op.aten is None or not all(is_tensor(op.get(name)) for name in ("input", "weight", "bias")):
            continue
        of_input, of_weight = (observers.get((op[name].name, op.node.name)) for name in ("input", "weight"))
        bias = op.operand("bias").constant
        if of_input is not None and bias is not None and isinstance(of_weight, PerChannelMinMaxObserver):
            # The groups of a transposed convolution share their scales.
            sizes = bias.detach().abs().reshape(-1, len(of_weight.max_val)).amax(0)
            least = sizes / (float(of_input.calculate_qparams()[0]) * _LARGEST_CODE) * (of_weight.quant_max + 0.5)
            of_weight.max_val = torch.maximum(of_weight.max_val, least)
