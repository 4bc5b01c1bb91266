"""Evaluates each distinct op call on fake tensors once.

A pure op's output layout depends only on its arguments' layouts, and a model repeats its layers. torch has a cache
for this too, but a hit there takes several times as long, and it leaves out the ops that are slowest to evaluate.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from etnpu._compat.private.torch import FakeTensor, FakeTensorMode, OpOverload, schema_of, storage_id, tree_leaves
from etnpu.exir.speed.fake_values import Layout, NotStatic, call_key

# Fake kernels elsewhere may read more than their arguments. Arm's read the TOSA specification in force.
_NAMESPACES = ("aten", "dim_order_ops", "quantized_decomposed")
_DEPENDS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

Result = Layout | tuple[Layout, ...] | list[Layout]


@functools.cache
def is_pure(op: Any) -> bool:
    """Whether the op writes to nothing, and gives new tensors or views whose layouts follow from its arguments'."""
    if not isinstance(op, OpOverload) or op.namespace not in _NAMESPACES or _DEPENDS_ON_DATA.intersection(op.tags):
        return False
    return op.is_view or not any(value.alias_info for value in (*schema_of(op).arguments, *schema_of(op).returns))


def torch_settings() -> Hashable:
    return torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")


def described(result: Any, inputs: Any, base: FakeTensor | None = None) -> Result | None:
    """None unless tensors of these layouts, new ones or else views of `base`, are as good as `result`."""
    is_sequence = type(result) in (tuple, list)
    outputs = list(result) if is_sequence else [result]
    try:
        layouts = [Layout.of(output) for output in outputs]
    except NotStatic:
        return None
    given = {_storage(value) for value in tree_leaves(inputs) if isinstance(value, FakeTensor)}
    for output in outputs:
        is_in_place = _storage(output) not in given if base is None else _storage(output) == _storage(base)
        if output.constant is not None or output is base or not is_in_place:
            return None
    return type(result)(layouts) if is_sequence else layouts[0]


def made(result: Result, mode: FakeTensorMode, base: FakeTensor | None = None) -> Any:
    if isinstance(result, Layout):
        return result.make(mode, base)
    container: Any = type(result)
    return container(item.make(mode, base) for item in result)


def _storage(tensor: FakeTensor) -> int:
    return storage_id(tensor.untyped_storage())


def remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `FakeTensorMode.dispatch`."""
    known: dict[Hashable, tuple[Result | None, Result | None]] = {}  # as new tensors, and as views

    def dispatch(mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = args and type(args[0]) is FakeTensor and args[0].fake_mode is mode and args[0].real_tensor is None
        try:
            key = (call_key(op, args, kwargs or {}), torch_settings()) if is_plain and is_pure(op) else None
        except NotStatic:
            key = None
        if key is None:
            return stock(mode, op, types, args, kwargs)
        new, views = known.get(key, (None, None))
        if layouts := new or views:
            return made(layouts, mode, args[0] if views else None)
        result = stock(mode, op, types, args, kwargs)
        if key not in known:
            known[key] = described(result, (args, kwargs)), described(result, args, base=args[0])
        return result

    return dispatch
