"""Reductions that QNN has no builder for, or only with their dims spelled out."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, Rule, base_name, dtype_of, on_floats

aten = torch.ops.aten

_WITH_DIMS = {"max": aten.amax.default, "min": aten.amin.default, "sum": aten.sum.dim_IntList, "mean": aten.mean.dim}


def _dims(node: Node) -> list[int]:
    """The dims that `node` reduces. Empty if its operand is a scalar."""
    named = arguments(node)
    dims = named.get("dim")
    return [dims] if isinstance(dims, int) else list(dims or range(named["self"].meta["val"].dim()))


def _any_or_all(node: Node, emit: DialectEmitter) -> Node | None:
    """Stock's own rule exports a program for each node, and gives a scalar result one dim."""
    named = arguments(node)
    value = named["self"].meta["val"]
    if dtype_of(node) != torch.bool or named.get("dim") in ([], ()):
        return None
    if not is_static(value) or not value.dim() or not value.numel():
        return None
    is_any, source = base_name(node) == "any", emit.cast(named["self"], torch.bool)
    counted = emit.cast(source if is_any else emit(aten.logical_not.default, source), torch.int32)
    count = emit(aten.sum.dim_IntList, counted, _dims(node), named.get("keepdim", False))
    return emit(aten.ne.Tensor if is_any else aten.eq.Tensor, count, 0)


def _over_everything(node: Node, emit: DialectEmitter) -> Node | None:
    named = arguments(node)
    if "other" in named or named.get("dim") not in (None, [], ()) or not _dims(node):
        return None
    op = _WITH_DIMS[base_name(node)]
    return emit(op, named["self"], _dims(node), named.get("keepdim", False), **_dtype_option(named))


def _norm_of_everything(node: Node, emit: DialectEmitter) -> Node | None:
    """Stock flattens the operand, and so loses the dims that `keepdim` keeps."""
    named = arguments(node)
    if named["dim"] or not named["keepdim"] or not _dims(node):
        return None
    return emit(node.target, named["self"], named["ord"], _dims(node), True, **_dtype_option(named))


def _dtype_option(named: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": named["dtype"]} if named.get("dtype") else {}


def _of_scalar(node: Node, emit: DialectEmitter) -> Node | None:
    """PyTorch lets a 0-dim tensor be reduced along dim 0. ExecuTorch's runtime aborts on it."""
    named = arguments(node)
    if named["self"].meta["val"].dim() or named.get("dim") in (None, [], ()):
        return None
    return emit(node.target, emit.reshape(named["self"], [1]), named["dim"], **_dtype_option(named))


def _spread(node: Node, emit: DialectEmitter) -> Node | None:
    """Leaves a variance, which stock decomposes."""
    named, name, dims = arguments(node), base_name(node), _dims(node)
    if not dims or node.target in (aten.var.dim, aten.var.correction):
        return None
    source, keepdim = named["self"], named.get("keepdim", False)
    correction = int(named["unbiased"]) if "unbiased" in named else named["correction"]
    spread = emit(aten.var.correction, source, dims, correction=correction, keepdim=keepdim)
    spread = emit(aten.sqrt.default, spread) if name.startswith("std") else spread
    if not name.endswith("_mean"):
        return spread
    results = spread, emit(aten.mean.dim, source, dims, keepdim)
    for item in list(node.users):
        DialectEmitter(item).replace_with(results[item.args[1]])  # type: ignore[index]
    return spread


def _logsumexp(node: Node, emit: DialectEmitter) -> Node | None:
    named, dims, limits = arguments(node), _dims(node), torch.finfo(dtype_of(node))
    value = named["self"].meta["val"]
    if not is_static(value) or not value.dim() or not value.numel():
        return None
    top = emit(aten.clamp.default, emit(aten.amax.default, named["self"], dims, True), limits.min, limits.max)
    total = emit(aten.sum.dim_IntList, emit(aten.exp.default, emit(aten.sub.Tensor, named["self"], top)), dims, True)
    return emit.reshape(emit(aten.add.Tensor, emit(aten.log.default, total), top), list(node.meta["val"].shape))


OF_SCALARS: dict[str, Rule] = dict.fromkeys(("sum", "mean", "prod", "amax", "amin", "any", "all"), _of_scalar)
RULES: dict[str, Rule] = {
    "linalg_vector_norm": _norm_of_everything,
    **dict.fromkeys(("any", "all"), _any_or_all),
    **dict.fromkeys(_WITH_DIMS, _over_everything),
    **on_floats({**dict.fromkeys(("std", "var", "std_mean", "var_mean"), _spread), "logsumexp": _logsumexp}),
}
