"""Reads and changes the specs with which a quantizer has annotated a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch.fx import Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY


def specs_of(node: Node) -> Iterator[tuple[Node, QuantizationSpec]]:
    """Each spec that observes `node`, with the node whose annotation holds it. Shared specs follow these."""
    for owner in (node, *node.users):
        if (annotation := owner.meta.get(Q_ANNOTATION_KEY)) is not None:
            spec = annotation.output_qspec if owner is node else annotation.input_qspec_map.get(node)
            if isinstance(spec, QuantizationSpec):
                yield owner, spec


def set_spec(node: Node, owner: Node, spec: QuantizationSpec) -> None:
    annotation = owner.meta[Q_ANNOTATION_KEY]
    if owner is node:
        annotation.output_qspec = spec
    else:
        annotation.input_qspec_map[node] = spec


def observer_class(spec: QuantizationSpec) -> Any:
    """The class behind any number of `with_args`."""
    constructor = spec.observer_or_fake_quant_ctr
    while hasattr(constructor, "p"):
        constructor = constructor.p.func
    return constructor


def observer_options(spec: QuantizationSpec) -> dict[str, Any]:
    return getattr(spec.observer_or_fake_quant_ctr, "p", functools.partial(int)).keywords
