"""Widens what calibration sees to what the graph proves, for the tensors that are made from angles."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver, MinMaxObserver, ObserverBase

from etnpu.backends.transforms.precision.annotations import observer_class, observer_options, set_spec, specs_of
from etnpu.backends.transforms.ranges.angles import is_angle_lookup
from etnpu.backends.transforms.ranges.bounds import Bounds, Range
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import is_float_tensor


class ProvenObserver(MinMaxObserver):
    def __init__(self, *args: Any, proven: Range, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self(torch.tensor(proven))


def _cover_all(module: GraphModule) -> None:
    proven = set(filter(is_angle_lookup, module.graph.nodes))
    bounds = Bounds(module, stored_values(module)) if proven else None
    for node in module.graph.nodes:
        if (
            bounds is None
            or not is_float_tensor(node)
            or not (node in proven or proven.intersection(node.all_input_nodes))
        ):
            continue
        if math.isfinite(bounds[node].peak) and not is_op(node, Kind.MATMUL):
            proven.add(node)
            for owner, spec in specs_of(node):
                _cover(node, owner, spec, bounds[node])


def _cover(node: Node, owner: Node, spec: Any, proven: Range) -> None:
    kind = observer_class(spec)
    if (
        isinstance(kind, type)
        and issubclass(kind, ObserverBase)
        and kind is not FixedQParamsObserver
        and not spec.is_dynamic
    ):
        options = {name: value for name, value in observer_options(spec).items() if name == "eps"}
        observer = ProvenObserver.with_args(proven=proven, **options)
        set_spec(node, owner, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer))


def with_proven_ranges(prepare: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends torchao's `prepare`, which makes the observers."""

    @functools.wraps(prepare)
    def covering(model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        _cover_all(model)
        return prepare(model, *args, **kwargs)

    return covering
