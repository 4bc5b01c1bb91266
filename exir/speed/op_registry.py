"""Spares work on torch's hundreds of composite ops, which each decomposition lists and then overrides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from etnpu._compat.private.torch import AUTOGRAD_KEYS, BACKEND_KEYS, autograd_not_implemented, composite_kernel_of
from etnpu.exir.speed.gate import Function, Gate


def listing_once(gate: Gate[list[Any]], stock: Function) -> Function:
    """Each call still sees the registry as it is then, so ops registered during a lowering are found."""

    def collect() -> Any:
        with gate.holding([]):
            return stock()

    return collect


def materialize_once(results: list[Any], stock: Function) -> Any:
    if not results:
        results.append(stock())
    return results[0]


def overriding_in_bulk(stock: Function) -> Function:
    """torch registers some twenty kernels for each op, one by one, and passes over those that it finds in place."""
    autograd_keys, backend_keys = dict.fromkeys(AUTOGRAD_KEYS), dict.fromkeys(BACKEND_KEYS)  # A key is slow to hash.

    @contextlib.contextmanager
    def override(rules: Mapping[Any, Function]) -> Iterator[None]:
        before = {op: op.py_kernels.copy() for op in rules}
        try:
            for op, own in before.items():
                op.py_kernels |= dict.fromkeys(autograd_keys, autograd_not_implemented(op, deferred_error=True))
                op.py_kernels |= dict.fromkeys(backend_keys, composite_kernel_of(op)) | own
            with stock(rules):
                yield
        finally:
            for op, own in before.items():
                op.py_kernels.clear()
                op.py_kernels |= own

    return override
