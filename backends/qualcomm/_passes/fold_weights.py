"""Folds weights before the quantizer annotates them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.transforms import utils as transform_utils
from torch.fx import GraphModule

from etnpu.backends.qualcomm._passes.ungroup_transposed_convs import ungroup_transposed_convs
from etnpu.backends.transforms.folding.fold_constants import attributes, fold_constants
from etnpu.exir.program import options

_HTP = QnnExecuTorchBackendType.kHtpBackend


def before_annotation(stock: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends `QnnQuantizer.transform_for_annotation`."""

    @functools.wraps(stock)
    def transform_for_annotation(quantizer: Any, model: GraphModule) -> GraphModule:
        if quantizer.backend == _HTP and not _trains(quantizer):
            transform_utils.reserve_node_names(model)
            is_folded = options.current().fold_constants and fold_constants(model, attributes(model))
            if ungroup_transposed_convs(model) or is_folded:
                model.recompile()
        return stock(quantizer, model)

    return transform_for_annotation


def _trains(quantizer: Any) -> bool:
    configs = [quantizer.default_quant_config, *(config for _, config in quantizer.submodule_qconfig_list)]
    recipe = quantizer._recipe
    if recipe is not None and (recipe._default_is_qat or any(s.is_qat for s in recipe._strategies)):
        return True
    return any(config.is_qat for config in configs)
