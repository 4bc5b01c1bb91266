"""What etnpu does around the passes that Arm's quantizer runs before it annotates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.cortex_m.quantizer.pattern_matcher import PatternMatcher
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu._compat.private.arm import mark_node_as_quantized, stock
from etnpu._compat.private.torch import tree_leaves, tree_map
from etnpu._compat.seam import Seam, applied, becomes
from etnpu.backends.arm._passes.aten_pipeline import rewrite_aten
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.folding.fold_constants import FoldConstants
from etnpu.backends.transforms.ranges.wide_integers import needs_int64, restore_int64
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import aten_op
from etnpu.exir.graph.op import Op, dtype_of, is_tensor, shape_of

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
        dtypes = [dtype_of(node) if is_tensor(node) else None for node in _outputs(graph_module)]
        is_trained = _is_trained(graph_module)
        rewrite_aten(graph_module, Target(manager.tosa_spec))
        add = manager.add_pass
        manager.add_pass = lambda step: add(_mended(step, is_trained))
        try:
            graph_module = pipeline(manager, graph_module)
        finally:
            del manager.add_pass
        if is_trained:
            _read_weights_first(graph_module)
        restore_int64(graph_module)
        _restore_output_types(graph_module, dtypes)
        return graph_module

    return transform


def leaving_doubles(stock_annotate: Callable[[Any, GraphModule], GraphModule]) -> Callable[..., GraphModule]:
    """Extends `TOSAQuantizer.annotate`, since Q nodes take no float64. It passes over what is marked as done."""

    @functools.wraps(stock_annotate)
    def annotate(quantizer: Any, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if node.op != "output" and any(tensor.dtype == torch.float64 for tensor in Op(node).tensors):
                mark_node_as_quantized(node, {}, None, False)
                node.meta[PatternMatcher.Q_PATTERN_MATCHED_KEY] = True
        model = stock_annotate(quantizer, model)
        if outputs := model.graph.output_node().meta.get(Q_ANNOTATION_KEY):
            specs = outputs.input_qspec_map.items()
            outputs.input_qspec_map = {node: spec for node, spec in specs if dtype_of(node) != torch.float64}
        return model

    return annotate


class ScalarsToAttributePass(stock.ScalarsToAttributePass):
    def _convert_scalar_args(self, graph_module: GraphModule, n: Node) -> bool:
        """Stock makes a number a vector even beside a tensor of rank 0, and so the result too."""
        if needs_int64(n):
            return False
        is_rank_0, before = is_tensor(n) and not shape_of(n), n.prev
        modified = super()._convert_scalar_args(graph_module, n)
        number = before.next
        while modified and is_rank_0 and number.op == "get_attr":
            setattr(graph_module, str(number.target), getattr(graph_module, str(number.target)).reshape(()))
            number.meta["val"], number = number.meta["val"].reshape(()), number.next
        return modified


class ReplaceScalarWithTensorByProfilePass(stock.ReplaceScalarWithTensorByProfilePass):
    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        """As above."""
        result, before = super().call_operator(op, args, kwargs, meta), meta.data.get("val")
        if isinstance(before, torch.Tensor) and result.data.dim() > before.dim() == 0:
            return super().call_operator(aten.reshape.default, (result, []), {}, meta)
        return result


class DeduplicateGetAttrPass(stock.DeduplicateGetAttrPass):
    def _copy_attr(self, graph_module: GraphModule, node: Node) -> str:
        """Stock gives each reader a name of its own. State under two names is two tensors in a `.pte`."""
        return str(node.target) if node.target in self._state else super()._copy_attr(graph_module, node)

    def call(self, graph_module: GraphModule) -> Any:
        stored = stored_values(graph_module)
        self._state = {node.target for node in graph_module.graph.find_nodes(op="get_attr") if stored.is_state(node)}
        return super().call(graph_module)


def _has_an_order(node: Node) -> bool:
    return aten_op(node) is not None and not arguments(node).keys().isdisjoint(("ord", "p"))


class ReplaceInfAndLimitValuesPass(stock.ReplaceInfAndLimitValuesPass):
    def call(self, graph_module: GraphModule) -> Any:
        """Stock takes the infinite order of a norm for a mask's value too."""
        norms = {node: node.args for node in graph_module.graph.nodes if _has_an_order(node)}
        result = super().call(graph_module)
        for node, args in norms.items():
            node.args = args
        return result


class FoldingBesideParameters(stock.ConstantFoldingPass):
    def call(self, graph_module: GraphModule) -> Any:
        """Stock folds a parameter that passes through a view, which is then never trained. Ours leaves it."""
        fold = Seam(f"{stock.ConstantFoldingPass.__module__}:constant_fold", becomes(FoldConstants().call))
        with applied([fold]):
            return super().call(graph_module)


_REPLACED = {
    stock.ScalarsToAttributePass: ScalarsToAttributePass,
    stock.ReplaceScalarWithTensorByProfilePass: ReplaceScalarWithTensorByProfilePass,
    stock.DeduplicateGetAttrPass: DeduplicateGetAttrPass,
}


def _mended(step: Any, is_trained: bool) -> Any:
    if is_trained and type(step) is stock.ConstantFoldingPass:
        return FoldingBesideParameters()
    if type(step) is stock.ReplaceInfAndLimitValuesPass:
        return ReplaceInfAndLimitValuesPass(step.neg_inf, step.pos_inf, tfa_pass=True)
    if type(step) in _REPLACED:
        return _REPLACED[type(step)](tfa_pass=True)
    if isinstance(step, stock.InsertInt32CastsAfterInt64PlaceholdersPass):
        step.I64_INPUT_ARG_POSITIONS = {**step.I64_INPUT_ARG_POSITIONS, **_WIDE_ARGUMENTS}
    return step


def _outputs(module: GraphModule) -> list[Any]:
    return tree_leaves(module.graph.output_node().args)


def _restore_output_types(module: GraphModule, dtypes: list[torch.dtype | None]) -> None:
    """Stock computes integers in int32, and would return them so."""
    output, wanted = module.graph.output_node(), iter(dtypes)

    def restored(value: Any) -> Any:
        dtype = next(wanted)
        if dtype is None or not is_tensor(value) or dtype_of(value) == dtype:
            return value
        return Builder(value, before=output)(aten._to_copy.default, value, dtype=dtype)

    output.args = tree_map(restored, output.args)
    module.recompile()


def _is_trained(module: GraphModule) -> bool:
    """The quantizer has annotated the graph once already, to see what it may rewrite."""
    annotations = filter(None, (node.meta.get(Q_ANNOTATION_KEY) for node in module.graph.nodes))
    specs = (spec for each in annotations for spec in each.input_qspec_map.values())
    makers = {getattr(spec, "observer_or_fake_quant_ctr", None) for spec in specs}
    return any(isinstance(make(), FakeQuantizeBase) for make in makers if make)


def _read_weights_first(module: GraphModule) -> None:
    """The quantizer sees a layer and its norm as one only if they are neighbours, and a retrace puts reads between."""
    first = next(node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in module.graph.find_nodes(op="get_attr"):
        first.prepend(node)
