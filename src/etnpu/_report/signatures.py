"""What an app must know of a lowered program: each method's inputs and outputs, and what to link."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import torch
import yaml
from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from etnpu._outputs import output_names
from etnpu._report.records import CallersState, Linked, MethodSignature, Value
from etnpu.exir.graph.stored import user_inputs

CALLERS_STATE = "etnpu_callers_state"  # in the notes of a method's module


def signature_of(method: str, program: ExportedProgram) -> MethodSignature:
    slots: tuple[CallersState, ...] = program.graph_module.meta.get(CALLERS_STATE, ())
    kept = {each.input: each.name for each in slots}
    new = {each.positions: f"{slot.name}.positions" for slot in reversed(slots) for each in slot.updates}
    new |= {each.values: f"{slot.name}.new" for slot in slots for each in slot.updates}
    inputs = [_value(kept.get(at, slot.name), slot) for at, slot in enumerate(user_inputs(program))]
    specs = [spec for spec in program.graph_signature.output_specs if spec.kind != OutputKind.BUFFER_MUTATION]
    values: Any = program.graph.output_node().args[0]  # Serializing may have dropped the buffers' new values.
    returned = zip(specs, values[len(values) - len(specs) :])
    own = iter(output_names(program, len(program.graph_signature.user_outputs) - len(new.keys() - {None})))
    outputs = [
        _value(str(spec.target) if spec.kind == OutputKind.USER_INPUT_MUTATION else new.get(at) or next(own), value)
        for at, (spec, value) in enumerate(returned)
    ]
    return MethodSignature(method, tuple(inputs), tuple(outputs), slots)


def linked_by(serialized: ExecutorchProgramManager) -> Linked:
    """Only serializing settles the kernels. The runtime itself has those that compute sizes."""
    plans = serialized.executorch_program.execution_plan
    names = {f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators}
    kernels = sorted(name for name in names if not name.startswith(_BUILT_IN))
    beyond = tuple(name for name in kernels if name not in _portable_kernels())
    return Linked(tuple(sorted({each.id for plan in plans for each in plan.delegates})), tuple(kernels), beyond)


_BUILT_IN = "executorch_prim::", "aten::sym_size", "aten::sym_numel", "aten::_local_scalar_dense"


@functools.cache
def _portable_kernels() -> frozenset[str]:
    table = yaml.safe_load((resources.files("executorch") / "kernels/portable/functions.yaml").read_text())
    names = (entry.get("op") or entry["func"].partition("(")[0] for entry in table)
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


def _value(name: str, node: Any) -> Value:
    value = node.meta.get("val") if isinstance(node, Node) else node
    if not isinstance(value, torch.Tensor):
        return Value(name, type(value).__name__.removeprefix("Sym").lower(), None)
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return Value(name, str(value.dtype).removeprefix("torch."), shape)
