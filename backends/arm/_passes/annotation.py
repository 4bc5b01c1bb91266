"""What etnpu does around the passes that Arm's quantizer runs before it annotates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.arm import _passes as stock
from torch.fx import GraphModule, Node

from etnpu.backends.arm._passes.ops import rules_for
from etnpu.backends.transforms.rewrite.builder import Builder
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.op import dtype_of, is_tensor
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.utils import reserve_node_names

aten = torch.ops.aten

# Stock narrows every int64 input, and widens again the arguments that it knows must be int64. These must be too.
_WIDE_ARGUMENTS = {
    **dict.fromkeys([aten.take.default, aten.take_along_dim.default, aten.put.default], (1,)),
    **dict.fromkeys([aten.max_unpool2d.default, aten.max_unpool3d.default], (1,)),
    **dict.fromkeys([aten.index_fill.int_Scalar, aten.index_fill.int_Tensor], (2,)),
}


def before_annotation(pipeline: Callable[[Any, GraphModule], GraphModule]) -> Callable[..., GraphModule]:
    """Extends `ArmPassManager.transform_for_annotation_pipeline`."""

    @functools.wraps(pipeline)
    def transform(manager: Any, graph_module: GraphModule) -> GraphModule:
        reserve_node_names(graph_module)
        dtypes = [dtype_of(node) if is_tensor(node) else None for node in _outputs(graph_module)]
        if apply_rules(graph_module, rules_for(manager.tosa_spec, Stage.ANNOTATION)):
            graph_module.recompile()
        add = manager.add_pass
        manager.add_pass = lambda step: add(_knowing_wide_arguments(step))
        try:
            graph_module = pipeline(manager, graph_module)
        finally:
            del manager.add_pass
        _restore_output_types(graph_module, dtypes)
        return graph_module

    return transform


def _knowing_wide_arguments(step: Any) -> Any:
    if isinstance(step, stock.InsertInt32CastsAfterInt64PlaceholdersPass):
        step.I64_INPUT_ARG_POSITIONS = {**step.I64_INPUT_ARG_POSITIONS, **_WIDE_ARGUMENTS}
    return step


def _outputs(module: GraphModule) -> list[Any]:
    return torch.utils._pytree.tree_leaves(module.graph.output_node().args)


def _restore_output_types(module: GraphModule, dtypes: list[torch.dtype | None]) -> None:
    """Stock computes integers in int32, and would return them so."""
    output, wanted = module.graph.output_node(), iter(dtypes)

    def restored(value: Any) -> Any:
        dtype = next(wanted)
        if dtype is None or not is_tensor(value) or dtype_of(value) == dtype:
            return value
        cast: Node = Builder(value)(aten._to_copy.default, value, dtype=dtype)
        output.prepend(cast)
        return cast

    output.args = torch.utils._pytree.tree_map(restored, output.args)
    module.recompile()
