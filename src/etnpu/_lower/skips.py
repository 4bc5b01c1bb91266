"""Turns the names in `skip_ops` and `skip_nodes` into skip sets."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from etnpu._compat.private.torch import OpOverloadPacket, dispatch_get_all_op_names, overload_name
from etnpu._errors import InputError, suggestion
from etnpu._report.result import Report
from etnpu.exir.graph.provenance import op_name


@dataclass(frozen=True)
class Skips:
    node_ids: set[str]
    overloads: dict[str, set[str]]  # for each name as the user gave it

    @classmethod
    def parse(cls, nodes: Iterable[str], ops: Iterable[Any]) -> Skips:
        return cls({name.lower() for name in _names(nodes)}, {name: _overloads(name) for name in _names(ops)})

    @property
    def ops(self) -> set[str]:
        return set().union(*self.overloads.values())

    def unmatched(self, report: Report) -> list[str]:
        """A warning for each name that is not on the CPU."""
        ids = {op.node_id for op in report.cpu_ops}
        ops = {name for op in report.cpu_ops for name in (op.op, *op.origins)}
        delegated = [op for delegate in report.delegates for op in delegate.ops]
        warnings = [
            f"`skip_nodes` {name} left nothing on the CPU.{suggestion(name, {op.node_id for op in delegated} - {name})}"
            for name in sorted(self.node_ids - ids)
        ]
        return warnings + [
            f"`skip_ops` {name} left nothing on the CPU. The report lists the ops by their names after lowering."
            for name, overloads in self.overloads.items()
            if not overloads & ops
        ]


def _names(given: Any) -> list[str]:
    """Of one or several strings or op objects."""
    entries = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    texts = (str(each) if isinstance(each, str | OpOverloadPacket) else op_name(each) for each in entries)
    return [name for text in texts for name in text.replace(",", " ").split()]


def _overloads(given: str) -> set[str]:
    """`aten.add.Tensor` is one overload, and `aten.add` or `add` is all of them."""
    name = given.lower().replace("::", ".").removeprefix("torch.ops.").removeprefix("exir_ops.edge.")
    for full in (name, f"aten.{name}"):
        namespace, base, overload = [*full.split(".", 2), "", ""][:3]
        # The edge dialect has `_softmax` for softmax, and `view_copy` for view.
        bases = [base] if overload else [base, f"_{base}", f"{base}_copy"]
        packets = [getattr(getattr(torch.ops, namespace, None), each, None) for each in bases if base]
        found = {
            op_name(op)
            for packet in packets
            if isinstance(packet, OpOverloadPacket)
            for op in packet.op_overloads()
            if overload in ("", overload_name(op).lower())
        }
        if found:
            return found
    known = [each.replace("::", ".") for each in dispatch_get_all_op_names()]
    hint = suggestion(name if name.startswith("aten.") else f"aten.{name}", known)
    raise InputError(f"`skip_ops`: there is no op '{given}'.{hint}")
