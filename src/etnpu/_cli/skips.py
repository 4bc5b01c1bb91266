"""Turns the names given to --skip-op and --skip-node into skip sets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from etnpu._cli.errors import CommandError, suggestion
from etnpu._report.result import Report
from etnpu.exir.program.provenance import op_name


@dataclass(frozen=True)
class Skips:
    node_ids: set[str]
    overloads: dict[str, set[str]]  # for each name as the user gave it

    @classmethod
    def parse(cls, nodes: Sequence[str], ops: Sequence[str]) -> Skips:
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
            f"--skip-node {name} left nothing on the CPU.{suggestion(name, {op.node_id for op in delegated} - {name})}"
            for name in sorted(self.node_ids - ids)
        ]
        return warnings + [
            f"--skip-op {name} left nothing on the CPU. --report lists the ops by their names after lowering."
            for name, overloads in self.overloads.items()
            if not overloads & ops
        ]


def _names(arguments: Iterable[str]) -> list[str]:
    return [name for argument in arguments for name in argument.replace(",", " ").split()]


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
            if isinstance(packet, torch._ops.OpOverloadPacket)
            for op in packet.op_overloads()
            if overload in ("", op._overloadname.lower())
        }
        if found:
            return found
    known = [each.replace("::", ".") for each in torch._C._dispatch_get_all_op_names()]
    hint = suggestion(name if name.startswith("aten.") else f"aten.{name}", known)
    raise CommandError(f"--skip-op: there is no op '{given}'.{hint}")
