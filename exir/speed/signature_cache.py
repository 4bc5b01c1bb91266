"""Keeps the tables of a graph signature, which torch rebuilds from every input spec on each lookup.

A table is reused while the list holds the same specs and no spec has been assigned to. Comparing the list is
a pointer comparison a spec, some thousand times cheaper than rebuilding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_MOST_LISTS = 16


class Tables:
    def __init__(self) -> None:
        self._by_list: dict[int, tuple[list[Any], list[Any], dict[str, Any]]] = {}  # List, copy, tables.

    def cached(self, field: str, table: str) -> Callable[[property], property]:
        def extend(stock: property) -> property:
            def lookup(signature: Any) -> Any:
                tables = self._of(getattr(signature, field))
                if table not in tables:
                    tables[table] = stock.__get__(signature)
                return tables[table]

            return property(lookup)

        return extend

    def _of(self, specs: list[Any]) -> dict[str, Any]:
        entry = self._by_list.get(id(specs))
        if entry is None or entry[1] != specs:
            if len(self._by_list) >= _MOST_LISTS:
                self._by_list.clear()
            entry = self._by_list[id(specs)] = (specs, list(specs), {})
        return entry[2]

    def watched(self, stock: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
        def assign(spec: Any, name: str, value: Any) -> None:
            if name in vars(spec):  # Otherwise the spec is still being constructed.
                self._by_list.clear()
            stock(spec, name, value)

        return assign
