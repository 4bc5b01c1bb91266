"""Annotates ops that copy or accumulate raw codes: the scatter family, `index_put`, joins, slices and a constant pad.

Their operands and result need one encoding that covers them all. An operand that anything else reads keeps
its own, and reaches the op through a `clone`, which lowers to a conversion:

    x -> Q/DQ (x's own) -> other consumers
                        -> clone -> Q/DQ (shared) -> scatter -> Q/DQ (shared)

Sums and products share 16 bits even in an 8-bit model, since small terms would round to nothing.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.rules import annotate_in_out_obs_sharing_op, annotate_single_in_share_out
from executorch.backends.qualcomm.utils.constants import DEFAULT_EPS_16BIT
from torch.fx import Node
from torchao.quantization.pt2e import FakeQuantize, FakeQuantizeBase, MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu._compat.private.qualcomm import is_annotatable_float, is_annotated
from etnpu.backends.qualcomm.builders.scatter_form import CANONICAL, Scatter
from etnpu.backends.qualcomm.quantizer.covering_observer import CoveringObserver
from etnpu.backends.qualcomm.quantizer.running_extremes import running_extremes
from etnpu.backends.transforms.rewrite.driver import fired_rules
from etnpu.exir.graph.aliases import is_written_back
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import inherit

aten = torch.ops.aten

_MASK_VALUE = -1e4  # Models write this, -1e9 or finfo.min for -inf.
_MASK_REACH = 4  # ops between a mask and its softmax
_FILL_VALUES = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def annotate_scatter(node: Node, config: Any) -> None:
    scatter = Scatter.of(Op(node))
    if not scatter.has_tensor_source() and _is_mask(scatter.source, node):
        node.update_arg(3, -math.inf)
    is_wide = scatter.reduce in ("sum", "prod")
    _share_encoding(node, config, [0, 3] if scatter.has_tensor_source() else [0], scatter.reduce if is_wide else None)
    if is_wide and not all(map(_divides_for_mean, node.users)):
        _observe_running_extremes(_narrow_after(node, config), before=node)


def annotate_index_put(node: Node, config: Any) -> None:
    accumulates = bool(arguments(node).get("accumulate"))
    values = 3 if is_op(node, aten.index_copy) else 2
    _share_encoding(node, config, [0, values], "sum" if accumulates else None)
    if accumulates:
        _narrow_after(node, config)


def annotate_pad(node: Node, config: Any) -> None:
    _share_encoding(node, config, [0], None)


def annotate_slice_scatter(node: Node, config: Any) -> None:
    _share_encoding(node, config, [0, 1], None)


def annotate_join(node: Node, config: Any) -> None:
    """HTP converts the parts of a `cat` itself, so one that anything else reads keeps its encoding."""
    spec = _covering_spec(config.output_activation, None, MinMaxObserver)
    inputs: dict[Node, Any] = dict.fromkeys(node.all_input_nodes, config.input_activation)
    private = [part for part in inputs if _takes_encoding(part, config, spec)]
    shared = SharedQuantizationSpec((private[0], node)) if private else spec
    inputs |= {part: shared if at else spec for at, part in enumerate(private)}
    _annotate(node, inputs, shared)


def annotate_part(node: Node, config: Any) -> None:
    """A range of its own would cost a conversion and a second rounding, and bring back no precision."""
    annotate_in_out_obs_sharing_op(node, config)
    annotate_single_in_share_out(node, config)


def annotate_mean_division(node: Node, config: Any) -> None:
    """Divides in the 16 bits of the sum and the count."""
    _observe_running_extremes(node.all_input_nodes[0], before=node)
    inputs = {operand: SharedQuantizationSpec(operand) for operand in node.all_input_nodes}
    _annotate(node, inputs, _covering_spec(config.output_activation, "mean"))
    _narrow_after(node, config)


def _pads_with_a_value(node: Node) -> bool:
    given = arguments(node)
    return given.get("mode", "constant") == "constant" and bool(given["value"])


def _divides_for_mean(node: Node) -> bool:
    return (
        node.target is aten.div.Tensor
        and "scatter_mean" in fired_rules(node)
        and all(operand.target is aten.scatter_add.default for operand in node.all_input_nodes)
    )


def _rule(annotate: Callable[[Node, Any], None], applies: Callable[[Node], bool] = bool) -> Callable[[Any], Any]:
    """Extends an entry of the quantizer's table, which keeps the nodes that are not ours to annotate."""

    def extend(stock: Any) -> Any:
        def annotate_fn(node: Node, config: Any) -> None:
            is_static = isinstance(config.input_activation, QuantizationSpec) and not config.input_activation.is_dynamic
            if is_static and is_annotatable_float(node) and not is_annotated([node]) and applies(node):
                annotate(node, config)
            else:
                stock.annotate_fn(node, config)

        return dataclasses.replace(stock, annotate_fn=annotate_fn)

    return extend


RULES: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys(CANONICAL, _rule(annotate_scatter)),
    **dict.fromkeys(
        (aten.index_put.default, aten.index_copy.default),
        _rule(annotate_index_put),
    ),
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.narrow.default, aten.flip.default), _rule(annotate_part)),
    aten.slice_scatter.default: _rule(annotate_slice_scatter),
    **dict.fromkeys((aten.cat.default, aten.concat.default), _rule(annotate_join)),
    aten.pad.default: _rule(annotate_pad, _pads_with_a_value),
    aten.div.Tensor: _rule(
        annotate_mean_division, lambda n: _divides_for_mean(n) and all(is_annotated([a]) for a in n.all_input_nodes)
    ),
}


def _share_encoding(node: Node, config: Any, positions: list[int], reduce: str | None) -> None:
    spec = _covering_spec(config.input_activation, reduce)
    inputs: dict[Node, Any] = {}
    for position in positions:
        operand = _private_operand(node, position, config, spec)
        node.update_arg(position, operand)
        inputs.setdefault(operand, SharedQuantizationSpec((next(iter(inputs)), node)) if inputs else spec)
    _annotate(node, inputs, SharedQuantizationSpec((next(iter(inputs)), node)))


def _private_operand(node: Node, position: int, config: Any, spec: QuantizationSpec) -> Node:
    """The operand, as a tensor that only `node` reads and that is produced in the shared encoding."""
    operand: Any = node.args[position]
    build, value = Builder(node), _uniform_value(operand)
    if value is not None:
        value = -math.inf if _is_mask(value, node) else value
        filled = build(aten.full.default, list(operand.meta["val"].shape), value, dtype=operand.meta["val"].dtype)
        _annotate(filled, {}, spec)
        node.update_arg(position, filled)
        if not operand.users:
            node.graph.erase_node(operand)
        return filled

    if operand.op != "call_function" and is_written_back(operand):
        return operand  # It will hold earlier results, which an observer of its own may never see.
    if _takes_encoding(operand, config, spec):
        return operand
    converted, annotation = build(aten.clone.default, operand), operand.meta.get(Q_ANNOTATION_KEY)
    own = SharedQuantizationSpec(operand) if annotation and annotation.output_qspec else config.input_activation
    _annotate(converted, {operand: own}, spec)
    return converted


def _takes_encoding(operand: Node, config: Any, spec: QuantizationSpec) -> bool:
    """Has the operand produced in `spec`, if it has one reader and nothing else depends on its encoding."""
    annotation = operand.meta.get(Q_ANNOTATION_KEY)
    if len(operand.users) != 1 or annotation is None:
        return len(operand.users) == 1 and operand.op != "call_function"
    if annotation.output_qspec != config.output_activation or annotation.output_qspec.dtype != spec.dtype:
        return False
    annotation.output_qspec = spec
    return True


def _uniform_value(node: Node) -> float | None:
    """The one value of a tensor of static shape that is filled with it, and never written."""
    if is_written_back(node) or not all(isinstance(n, int) for n in node.meta["val"].shape):
        return None
    if node.op == "get_attr":
        # The quantizer would replace an infinity in an attribute with 255 or 65535.
        tensor = operator.attrgetter(str(node.target))(node.graph.owning_module).detach()
        is_huge = tensor.numel() and tensor.min() == tensor.max() and tensor.min().abs() >= -_MASK_VALUE
        return float(tensor.min()) if is_huge else None
    if is_op(node, aten.full, aten.full_like, aten.new_full):
        value = arguments(node)["fill_value"]
        return None if isinstance(value, Node) else value
    return _FILL_VALUES.get(Op(node).name)


def _is_mask(value: Any, node: Node) -> bool:
    """Whether a finite value is only there to be ignored by a softmax."""
    return isinstance(value, int | float) and value <= _MASK_VALUE and _ends_in_softmax(node, _MASK_REACH)


def _ends_in_softmax(node: Node, reach: int) -> bool:
    if is_op(node, aten.softmax, aten._softmax, aten._safe_softmax):
        return True
    users = [user for user in node.users if not is_op(user, aten._assert_tensor_metadata)]
    return reach > 0 and bool(users) and all(_ends_in_softmax(user, reach - 1) for user in users)


def _covering_spec(activation: QuantizationSpec, reduce: str | None, kind: Any = CoveringObserver) -> QuantizationSpec:
    usual = activation.observer_or_fake_quant_ctr()
    is_qat = isinstance(usual, FakeQuantizeBase)
    eps = float((usual.activation_post_process if is_qat else usual).eps)
    if reduce and activation.dtype.itemsize == 1:
        activation = dataclasses.replace(activation, dtype=torch.int32, quant_min=0, quant_max=2**16 - 1, ch_axis=None)
        eps = DEFAULT_EPS_16BIT
    observer = kind.with_args(eps=eps, **({"exact_integers": True} if reduce == "sum" else {}))
    make = FakeQuantize.with_args(observer=observer) if is_qat else observer
    return dataclasses.replace(activation, observer_or_fake_quant_ctr=make)


def _observe_running_extremes(node: Node, before: Node) -> None:
    """Shows the observer the partial results. Nothing uses the new node, so `convert_pt2e` removes it."""
    scatter = Scatter.of(Op(node))
    operands = scatter.data, scatter.dim, scatter.index, scatter.source, scatter.reduce
    probe = Builder(node, before=before).known(scatter.data.meta["val"].new_empty(2), running_extremes, *operands)
    _annotate(probe, {}, SharedQuantizationSpec(node))


def _narrow_after(node: Node, config: Any) -> Node:
    """Converts back to the model's usual encoding, and returns the op.

    The op moves to a new node and `node` becomes the conversion, so that the quantizer meets no new node.
    """
    wide = Builder(node).copy(node)
    old = node.meta[Q_ANNOTATION_KEY]

    def moved(spec: Any) -> Any:
        edge = getattr(spec, "edge_or_node", None)
        return SharedQuantizationSpec((edge[0], wide)) if isinstance(edge, tuple) else spec

    _annotate(wide, {operand: moved(spec) for operand, spec in old.input_qspec_map.items()}, moved(old.output_qspec))
    node.target, node.args, node.kwargs = aten.clone.default, (wide,), {}
    inherit(node, wide)
    _annotate(node, {wide: SharedQuantizationSpec(wide)}, config.output_activation)
    return wide


def _annotate(node: Node, inputs: dict[Node, Any], output: Any) -> None:
    node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(inputs, output, _annotated=True)
