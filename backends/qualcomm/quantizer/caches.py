"""Gives a cache, its new rows and all views of them the one encoding in which HTP's products read them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.qconfig import get_16a16w_qnn_ptq_config
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, ObserverBase
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu.backends.transforms.attention.caches import CACHE_BITS, Cache, find_caches
from etnpu.backends.transforms.precision.annotations import observer_class, observer_options
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.provenance import get_note

_HEADROOM = 1.25  # Later tokens, and their rotation by later positions, go beyond what samples show.


class RoomyObserver(MinMaxObserver):
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = super().calculate_qparams()
        # At 127, where torchao puts it, a product costs HTP a third more than at 128.
        return scale * _HEADROOM, torch.full_like(zero_point, (self.quant_min + self.quant_max + 1) // 2)


def annotate_caches(module: GraphModule) -> None:
    """Otherwise HTP would convert the whole cache in each call."""
    for cache in find_caches(module):
        if spec := _spec_for(cache):
            _annotate(cache, spec)


def _spec_for(cache: Cache) -> QuantizationSpec | None:
    """The note comes from `etnpu.lower`, which also sees the products in other methods."""
    annotations = [(node.meta.get(Q_ANNOTATION_KEY), node.args[1]) for node in cache.products]
    wanted: list[Any] = [annotation and annotation.input_qspec_map.get(operand) for annotation, operand in annotations]
    if not all(
        isinstance(spec, QuantizationSpec) and issubclass(observer_class(spec), ObserverBase) for spec in wanted
    ):
        return None
    bits = [spec.dtype.itemsize * 8 for spec in wanted] + list(filter(None, [get_note(cache.state, CACHE_BITS)]))
    if not bits or any(spec.is_dynamic for spec in wanted):
        return None
    spec = get_16a16w_qnn_ptq_config().weight
    if min(bits) == 8:
        spec = dataclasses.replace(spec, dtype=torch.uint8, quant_min=0, quant_max=255)
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=RoomyObserver.with_args(**observer_options(spec)))


def _annotate(cache: Cache, spec: QuantizationSpec) -> None:
    conversions: dict[Node, Node] = {}
    for entering, reader in sorted(cache.entries, key=lambda entry: entry[1]):
        if entering not in conversions:
            conversions[entering] = Builder(reader)(torch.ops.aten.clone.default, entering)
        reader.replace_input_with(entering, conversions[entering])
    tensors = {cache.state, *cache.members, *conversions.values()}
    sources, shared = {conversion: rows for rows, conversion in conversions.items()}, None

    def encoding(place: Any) -> Any:
        """torchao wants the first place in the graph to hold the spec."""
        nonlocal shared
        found, shared = shared or spec, shared or SharedQuantizationSpec(place)
        return found

    for node in sorted({*tensors, *cache.products} - {cache.state}):
        if is_op(node, torch.ops.aten.copy_.default):
            node.meta.pop(Q_ANNOTATION_KEY, None)
        elif node in cache.products:
            node.meta[Q_ANNOTATION_KEY].input_qspec_map[node.args[1]] = encoding((node.args[1], node))
        else:
            inputs = {each: encoding((each, node)) for each in node.all_input_nodes if each in tensors}
            if (rows := sources.get(node)) and getattr(rows.meta.get(Q_ANNOTATION_KEY), "output_qspec", None):
                inputs[rows] = SharedQuantizationSpec(rows)
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(inputs, encoding(node), _annotated=True)
