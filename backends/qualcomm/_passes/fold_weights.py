"""Folds weights at the two places that know enough: the quantizer, and the entry point that sees every method."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.transforms import utils as transform_utils
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.qualcomm._passes.ungroup_transposed_convs import ungroup_transposed_convs
from etnpu.backends.transforms.folding.fold_constants import attributes, fold_constants
from etnpu.backends.transforms.folding.fold_methods import fold_methods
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


def before_lowering(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `to_edge_transform_and_lower`."""

    @functools.wraps(stock)
    def lower(programs: Any, transform_passes: Any = None, partitioner: Any = None, *args: Any, **kwargs: Any) -> Any:
        methods = programs if isinstance(programs, dict) else {"forward": programs}
        passes = {name: _of_method(transform_passes, name) for name in methods}
        # A pass manager hides its passes, which may hold the program and look weights up in it.
        chosen = [
            name
            for name in methods
            if isinstance(methods[name], ExportedProgram)
            and any(map(_is_htp, _of_method(partitioner, name)))
            and isinstance(passes[name], Sequence)
        ]
        if options.current().fold_constants and chosen and (folded := fold_methods(methods, chosen)):
            for name, program in folded.items():
                passes[name] = [_rebound(each, methods[name], program) for each in passes[name]]
            programs = {**methods, **folded}
            transform_passes = passes if transform_passes else transform_passes
        return stock(programs, transform_passes, partitioner, *args, **kwargs)

    return lower


def _trains(quantizer: Any) -> bool:
    configs = [quantizer.default_quant_config, *(config for _, config in quantizer.submodule_qconfig_list)]
    recipe = quantizer._recipe
    if recipe is not None and (recipe._default_is_qat or any(s.is_qat for s in recipe._strategies)):
        return True
    return any(config.is_qat for config in configs)


def _of_method(option: Any, name: str) -> Any:
    return (option.get(name) if isinstance(option, dict) else option) or []


def _is_htp(partitioner: Any) -> bool:
    return isinstance(partitioner, QnnPartitioner) and partitioner.backend == _HTP


def _rebound(edge_pass: Any, old: ExportedProgram, new: ExportedProgram) -> Any:
    """`edge_pass`, or if it holds the program `old`, a copy that holds `new`."""
    names = [name for name, value in getattr(edge_pass, "__dict__", {}).items() if value is old]
    if not names:
        return edge_pass
    twin = copy.copy(edge_pass)
    vars(twin).update(dict.fromkeys(names, new))
    return twin
