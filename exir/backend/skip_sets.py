"""A user's `skip_node_id_set` and `skip_node_op_set`: what they match, and a warning where that is nothing."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Node

from etnpu._compat.private.exir import EdgeOpOverloadPacket
from etnpu._compat.private.torch import OpOverloadPacket
from etnpu.exir.graph.provenance import op_name, origins
from etnpu.exir.graph.reasons import Cause, Reason
from etnpu.exir.partition import USERS_CUT

_SUGGESTIONS = 3


class SkipSets:
    def __init__(self, node_ids: Iterable[Any] | None, ops: Iterable[Any] | None) -> None:
        self._node_ids = {str(entry) for entry in _entries(node_ids)}
        self._spellings = {str(op if isinstance(op, str) else _label(op)): _names(op) for op in _entries(ops)}
        self._op_names = {name for names in self._spellings.values() for name in names}

    def reason(self, node: Node) -> Reason | None:
        if node.name in self._node_ids:
            return Reason(Cause.SKIPPED, f"skip_node_id_set has '{node.name}'")
        named = next((name for name in _op_names(node) if name in self._op_names), None)
        return Reason(Cause.SKIPPED, f"skip_node_op_set has '{named}'") if named else None

    def unmatched(self, nodes: Collection[Node]) -> set[tuple[str, str]]:
        """The entries that match none of the nodes, each with the name of its set."""
        if not self._node_ids and not self._op_names:
            return set()
        ids, ops = _real_names(nodes)
        ops.add(USERS_CUT)  # ExecuTorch's Llama export skips it whether it shards the model or not.
        return {("skip_node_id_set", entry) for entry in self._node_ids - ids} | {
            ("skip_node_op_set", entry) for entry, names in self._spellings.items() if not names & ops
        }


def warn_about_unmatched(unmatched: Collection[tuple[str, str]], nodes: Collection[Node]) -> None:
    if not unmatched:
        return
    ids, ops = _real_names(nodes)
    for argument, entry in sorted(unmatched):
        nearest = _nearest(entry, ids if argument == "skip_node_id_set" else ops)
        warnings.warn(
            f"{argument} has '{entry}', which matches nothing in the edge graph, so it skips nothing. "
            f"The nearest names are: {', '.join(nearest) or 'none'}.",
            stacklevel=2,
        )


def _nearest(entry: str, names: Collection[str]) -> list[str]:
    containing = sorted((name for name in names if entry.lower() in name), key=lambda name: (len(name), name))
    similar = difflib.get_close_matches(entry, sorted(names), _SUGGESTIONS, cutoff=0.3)
    return list(dict.fromkeys([*containing, *similar]))[:_SUGGESTIONS]


def _entries(collection: Any) -> list[Any]:
    return [collection] if isinstance(collection, str) else list(collection or ())


def _real_names(nodes: Collection[Node]) -> tuple[set[str], set[str]]:
    ops = [node for node in nodes if node.op == "call_function"]
    return {node.name for node in ops}, {name for node in ops for name in _op_names(node)}


def _op_names(node: Node) -> list[str]:
    return [op_name(node.target), *origins(node)]


def _label(op: Any) -> str:
    return str(op) if isinstance(op, OpOverloadPacket) else op_name(op)


def _names(op: Any) -> set[str]:
    """An op object also stands for its overloads, and for the copy that the edge dialect makes of a view."""
    if isinstance(op, str):
        return {op}
    if isinstance(op, EdgeOpOverloadPacket):
        op = op.op
    overloads = [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    names = {op_name(overload) for overload in overloads}
    return names | {"_copy.".join(name.rsplit(".", 1)) for name in names}
