"""The one wrapper of each of exir's entry points that take partitioners. It calls on the backends that those belong to.

A method with no partitioner of such a backend is lowered as it is without etnpu, only faster.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from etnpu.exir.backend.backend import Backend, BackendOf
from etnpu.exir.backend.lowering import Lower, Lowering
from etnpu.exir.passes.repair import repair
from etnpu.exir.speed.scope import sped_up
from etnpu.exir.speed.speedups import SPEEDUPS
from etnpu.exir.state.placement import keeping_state

_methods_to_repair: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("methods", default=frozenset())


def lowering(backend_of: BackendOf, stock: Lower) -> Lower:
    """Extends `to_edge_transform_and_lower`."""

    @functools.wraps(stock)
    def lower(*args: Any, **kwargs: Any) -> EdgeProgramManager:
        call = Lowering.of(*args, **kwargs)
        shares = _shares(backend_of, {method: call.partitioner.get(method, ()) for method in call.programs})
        if not shares:
            return sped_up(SPEEDUPS)(stock)(*args, **kwargs)
        return sped_up([name for backend in shares for name in backend.speedups])(_lower)(stock, call, shares)

    return lower


def partitioning(backend_of: BackendOf, stock: Lower) -> Lower:
    """Extends `EdgeProgramManager.to_backend`."""

    @functools.wraps(stock)
    def to_backend(self: EdgeProgramManager, partitioner: Partitioner | dict[str, Partitioner]) -> EdgeProgramManager:
        chosen = partitioner if isinstance(partitioner, dict) else dict.fromkeys(self.methods, partitioner)
        proceed, speedups = stock, list(SPEEDUPS)
        shares = _shares(backend_of, {m: [chosen[m]] for m in chosen if m in self.methods})
        for backend, methods in shares.items():
            proceed = backend.partitioning(proceed, methods)
            speedups += backend.speedups
        return sped_up(speedups)(keeping_state(proceed, frozenset().union(*shares.values())))(self, partitioner)

    return to_backend


def unless_repaired(stock_check: Callable[..., None]) -> Callable[..., None]:
    """exir aborts on a kept-whole op that no delegate took. With repair to follow, that is no error."""

    def check(method: str, *args: Any, **kwargs: Any) -> None:
        if method not in _methods_to_repair.get():
            stock_check(method, *args, **kwargs)

    return check


def _shares(
    backend_of: BackendOf, partitioners: Mapping[str, Sequence[Partitioner]]
) -> dict[Backend, dict[str, Partitioner]]:
    """For each backend, its methods, each with the first of its partitioners there."""
    shares: dict[Backend, dict[str, Partitioner]] = {}
    for method, listed in partitioners.items():
        for partitioner in listed:
            if backend := backend_of(partitioner):
                shares.setdefault(backend, {}).setdefault(method, partitioner)
    return shares


def _lower(stock: Lower, call: Lowering, shares: Mapping[Backend, Mapping[str, Partitioner]]) -> EdgeProgramManager:
    methods = frozenset().union(*shares.values())
    with contextlib.ExitStack() as stack:
        for backend, share in shares.items():
            call = stack.enter_context(backend.lowering(call, share))
        stack.callback(_methods_to_repair.reset, _methods_to_repair.set(methods))
        edge = stock(**vars(call))
    for method in sorted(methods):
        backends = [backend for backend, share in shares.items() if method in share]
        _finish(edge.exported_program(method), call.partitioner[method], backends, call.compile_config)
    return edge


def _finish(
    program: ExportedProgram,
    partitioners: Sequence[Partitioner],
    backends: Sequence[Backend],
    config: EdgeCompileConfig | None,
) -> None:
    kept_whole = {op for partitioner in partitioners for op in partitioner.ops_to_not_decompose(program)[0]}
    kept_whole.update(op for backend in backends for op in backend.own_ops())
    strict = not all(backend.builds_own_runtime for backend in backends)
    repair(program, kept_whole, config or EdgeCompileConfig(), strict=strict)
    for backend in backends:
        backend.finish(program)
