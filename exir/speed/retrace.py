"""Makes an `ExportPass` evaluate each distinct op call once.

Such a pass rebuilds the whole graph and runs every op on fake tensors, even to change nothing. A pure op's output
layout depends only on its arguments' layouts, and a model repeats its layers, so nearly every result is known
from an earlier node or pass. The pass itself still sees every node, and stale `meta["val"]` is never trusted.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch.fx import Node, Proxy, traceback as fx_traceback
from torch.fx.node import map_aggregate

from etnpu._compat.private.exir import EdgeOpOverload, edge_to_aten
from etnpu._compat.private.torch import COPY_META_FIELDS, FakeTensor, OpOverload, has_symbolic_sizes, target_name
from etnpu.exir.speed.fake_calls import Result, described, is_pure, made, torch_settings
from etnpu.exir.speed.fake_values import NotStatic, call_key

_INHERITED = frozenset([*COPY_META_FIELDS, "stack_trace"])


class Results:
    def __init__(self) -> None:
        self._known: dict[Hashable, Result | None] = {}

    def remembering(self, wrapper: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Extends `_fx`, which evaluates one call and adds its node. `wrapper` is that module's `ProxyValue`."""

        def data(value: Any) -> Any:
            return value.data if isinstance(value, wrapper) else value

        def extend(stock: Callable[..., Any]) -> Callable[..., Any]:
            def fx(export_pass: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: Any) -> Any:
                mode = export_pass.tracer.fake_tensor_mode
                key = result = None
                if kind == "call_function" and mode is not None:
                    inputs = map_aggregate((args, kwargs), data)
                    key = _key(target, *inputs)
                    if (known := self._known.get(key)) is not None:
                        result = made(known, mode)
                    elif target is operator.getitem and _is_static_item(*inputs[0]):
                        result = operator.getitem(*inputs[0])
                if result is not None:
                    node = _add_node(export_pass.tracer, wrapper, target, (args, kwargs), meta.data, result)
                    return wrapper(result, Proxy(node, export_pass.tracer))
                value = stock(export_pass, kind, target, args, kwargs, meta)
                if key is not None and key not in self._known:
                    self._known[key] = described(value.data, inputs)
                return value

            return fx

        return extend


@functools.cache
def _pure_op(target: Any) -> OpOverload | None:
    op = edge_to_aten(target) if isinstance(target, EdgeOpOverload) else target
    return op if is_pure(op) and not op.is_view else None


def _key(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    op = _pure_op(target) if isinstance(target, Hashable) else None
    if target is executorch_call_delegate:  # Its fake kernel runs the delegate's whole graph.
        op, args = args[0].original_module, args[1:]
    try:
        return None if op is None else (call_key(op, args, kwargs), torch_settings())
    except NotStatic:
        return None


def _is_static_item(sequence: Any, index: Any) -> bool:
    item = sequence[index] if isinstance(sequence, tuple | list) and type(index) is int else None
    return type(item) is FakeTensor and not has_symbolic_sizes(item)


def _add_node(tracer: Any, wrapper: type, target: Any, arguments: Any, meta: dict[str, Any], result: Any) -> Node:
    def as_argument(value: Any) -> Any:
        if isinstance(value, wrapper):
            return value.node  # type: ignore[attr-defined]
        return tracer.create_arg(value) if isinstance(value, torch.Tensor | torch.nn.Module) else value

    args, kwargs = map_aggregate(arguments, as_argument)
    node = tracer.graph.create_node("call_function", target, args, kwargs, _name(target))
    replayed = fx_traceback.get_current_meta()
    node.meta.update({key: copy.copy(replayed[key]) for key in (replayed.keys() & _INHERITED) - meta.keys()})
    node.meta.update(meta)
    node.meta["val"] = result
    node.meta["tensor_meta"] = None if isinstance(result, FakeTensor) else type(result)(None for _ in result)
    return node


@functools.cache
def _name(target: Any) -> str:
    named = target.overloadpacket.__name__ if isinstance(target, OpOverload) else target
    return target_name(torch.fx.Graph(), named)
