"""Lists torch's composite ops once, where each decomposition table lists them again for every op namespace."""

from __future__ import annotations

from typing import Any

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
