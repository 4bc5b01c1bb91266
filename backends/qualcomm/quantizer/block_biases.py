"""Takes the bias out of a linear layer whose weight is quantized in blocks.

With the bias inside, HTP's compiler gives a wrong FullyConnected in some compiles of one and the same graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from torch.fx import GraphModule

from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments

aten = torch.ops.aten


def add_biases_afterwards(module: GraphModule, names: Collection[str]) -> bool:
    """The layers keep their nodes, since the quantizer knows them by name."""
    layers = module.graph.find_nodes(op="call_function", target=aten.linear.default)
    biased = [layer for layer in layers if layer.name in names and arguments(layer)["bias"] is not None]
    for layer in biased:
        named, users = arguments(layer), list(layer.users)
        total = Emitter(layer)(aten.add.Tensor, layer, named["bias"])
        layer.append(total)
        layer.args, layer.kwargs = (named["input"], named["weight"]), {}
        for user in users:
            user.replace_input_with(layer, total)
    return bool(biased)


def before_annotation(stock: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends `QnnQuantizer.transform_for_annotation`."""

    @functools.wraps(stock)
    def transform_for_annotation(quantizer: Any, model: GraphModule) -> GraphModule:
        is_htp = quantizer.backend == QnnExecuTorchBackendType.kHtpBackend
        if is_htp and add_biases_afterwards(model, quantizer.block_size_map):
            model.recompile()
        return stock(quantizer, model)

    return transform_for_annotation
