"""Mends what stock's annotators, a recipe's or a user's leave behind, whichever op it is on."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, MinMaxObserver, MovingAverageMinMaxObserver, ObserverBase
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec, QuantizationSpec, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu.backends.qualcomm._passes.ops.conv import LAYERS
from etnpu.backends.transforms.precision.annotations import observer_class, observer_options, set_spec, specs_of
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

# Q clamps in float32, where int32's own limit rounds up to 2**31 and then wraps to the negative end.
LARGEST_CODE = 2**31 - 2**12


def audit_annotations(module: GraphModule, *, is_v68: bool = False) -> None:
    annotated = [node for node in module.graph.nodes if Q_ANNOTATION_KEY in node.meta]
    stored, covered = Stored(module), set[Node]()
    for node in annotated:
        annotation = node.meta[Q_ANNOTATION_KEY]
        operands = (annotation.input_qspec_map or {}).items()
        annotation.input_qspec_map = {x: _mended(spec) for x, spec in operands if _may_have_encoding(x)}
        if not _may_have_encoding(node):
            annotation.output_qspec = None
    for node in module.graph.find_nodes(op="placeholder"):
        _keep_zero_tests_in_float(node, stored)
    for node in annotated:
        if node.target is operator.getitem or is_op(node, Kind.LOOKUP | Kind.SLICE, aten.topk):
            _cover_source(node, covered)
        elif is_op(node, *LAYERS):
            _floor_channel_scales(node, stored)
        elif is_v68 and is_op(node, aten.layer_norm):
            _narrow_weight(node)


def _may_have_encoding(node: Any) -> bool:
    """Integers and masks have no encoding. A node without a value is given the benefit of the doubt."""
    value = Op(node).value if isinstance(node, Node) and "val" in node.meta else None
    return not isinstance(value, torch.Tensor) or value.is_floating_point()


def _mended(spec: Any) -> Any:
    """Stock's weights for training in 16a4w give a channel axis to an observer of one scale, which has none."""
    is_per_tensor = isinstance(spec, QuantizationSpec) and spec.qscheme == torch.per_tensor_symmetric
    if is_per_tensor and spec.ch_axis is not None and issubclass(observer_class(spec), FakeQuantizeBase):
        options = {name: value for name, value in observer_options(spec).items() if name != "ch_axis"}
        spec = dataclasses.replace(
            spec, ch_axis=None, observer_or_fake_quant_ctr=observer_class(spec).with_args(**options)
        )
    return _within_int32(spec)


def _within_int32(spec: Any) -> Any:
    if not isinstance(spec, QuantizationSpec | DerivedQuantizationSpec) or spec.dtype != torch.int32:
        return spec
    if spec.quant_max is not None and spec.quant_max <= LARGEST_CODE:
        return spec
    return dataclasses.replace(spec, quant_min=-LARGEST_CODE, quant_max=LARGEST_CODE)


def _keep_zero_tests_in_float(source: Node, stored: Stored) -> None:
    """An input that is only read as a mask gains nothing by quantizing, which would make its small values zero."""
    tests = [Op(user, stored) for user in source.users if user.op == "call_function"]
    if all(test.is_(aten.eq, aten.ne) and test.number("other") == 0 for test in tests):
        for test in tests:
            test.node.meta.pop(Q_ANNOTATION_KEY, None)


def _floor_channel_scales(layer: Node, stored: Stored) -> None:
    """In 8 bits, HTP garbles a channel whose weights are next to nothing. Its result would hide finer steps anyway."""
    annotation, weight = layer.meta[Q_ANNOTATION_KEY], Op(layer)["weight"]
    spec, result, values = annotation.input_qspec_map.get(weight), annotation.output_qspec, stored.tensor(weight)
    if not isinstance(spec, QuantizationSpec) or not isinstance(result, QuantizationSpec) or values is None:
        return
    if (
        result.dtype.itemsize == 1
        and spec.qscheme == torch.per_channel_symmetric
        and issubclass(observer_class(spec), ObserverBase)
    ):
        floor = max(
            float(spec.observer_or_fake_quant_ctr().eps),
            float(values.detach().abs().max()) / (spec.quant_max or 127) / 256,
        )
        floored = observer_class(spec).with_args(**{**observer_options(spec), "eps": floor})
        set_spec(weight, layer, dataclasses.replace(spec, observer_or_fake_quant_ctr=floored))


def _narrow_weight(norm: Node) -> None:
    """Stock gives a 16-bit layer norm a 16-bit weight, which V68 refuses."""
    weight = Op(norm)["weight"]
    spec = norm.meta[Q_ANNOTATION_KEY].input_qspec_map.get(weight)
    if isinstance(spec, QuantizationSpec) and spec.dtype.itemsize > 1:
        narrow = {"dtype": torch.uint8, "quant_min": 0, "quant_max": 255, "qscheme": torch.per_tensor_affine}
        set_spec(weight, norm, dataclasses.replace(spec, **narrow))


def _cover_source(part: Node, covered: set[Node]) -> None:
    """A moving average that also sees parts of a tensor shrinks toward their ranges, and then clips the whole."""
    while isinstance(shared := getattr(part.meta.get(Q_ANNOTATION_KEY), "output_qspec", None), SharedQuantizationSpec):
        part = shared.edge_or_node[0] if isinstance(shared.edge_or_node, tuple) else shared.edge_or_node
        if part in covered:
            return
        covered.add(part)
        for owner, spec in specs_of(part):
            if observer_class(spec) is MovingAverageMinMaxObserver and not spec.is_dynamic:
                observer = MinMaxObserver.with_args(eps=float(spec.observer_or_fake_quant_ctr().eps))
                set_spec(part, owner, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer))
