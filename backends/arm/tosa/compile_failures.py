"""Says which partitions Arm's passes fail on, so that the op at fault can be left on the CPU.

An error of Vela or of the model converter is as often one of setup, and is raised. So Vela runs in a trial only
after it has crashed, or has said that it lacks an op.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfCompileSpec
from executorch.exir import EdgeProgramManager
from executorch.exir.backend import backend_api
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.arm import preprocess_to_tosa, spec_from_list
from etnpu.backends.arm.tosa.partitioner import TAG, is_inseparable
from etnpu.exir.backend.estimate import OverBudget
from etnpu.exir.backend.lowering import Lower
from etnpu.exir.backend.output import captured
from etnpu.exir.backend.refusals import CompileError, Compiler, Refusal, failure_of
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.reasons import Cause, Reason
from etnpu.exir.graph.stored import Stored
from etnpu.exir.graph.subprogram import extract

_VELA_LACKS_AN_OP = "could not run on NPU"
_SPECS: dict[str, Any] = {
    "TOSABackend": TosaCompileSpec,
    "EthosUBackend": EthosUCompileSpec,
    "VgfBackend": VgfCompileSpec,
}


def to_tosa(program: ExportedProgram, backend_id: str, compile_specs: list[Any]) -> bytes:
    """The TOSA that a backend would make of `program`, which stays as it is."""
    spec = TOSABackend.filter_tosa_compile_specs(spec_from_list(_SPECS[backend_id], compile_specs))
    spec.dump_intermediate_artifacts_to(None)  # The user's dumps are of the real lowering.
    return preprocess_to_tosa(TOSABackend, copy.deepcopy(program), spec).processed_bytes


def naming_refusals(to_backend: Lower, methods: Mapping[str, TOSAPartitioner]) -> Lower:
    """Extends one call of `to_backend`, whose own errors do not say what was being compiled."""

    def lower(edge: EdgeProgramManager, partitioner: Any) -> EdgeProgramManager:
        try:
            return to_backend(edge, partitioner)
        except OverBudget:
            raise
        except Exception as error:
            is_velas = failure_of(error).cause == Cause.CRASH or _VELA_LACKS_AN_OP in str(error)
            if not (found := [r for m in methods for r in _refusals(edge, m, methods[m], is_velas)]):
                raise
            raise CompileError(
                f"Arm's backend failed on '{found[0].method}': {found[0].reason.detail}", found
            ) from error

    return lower


def _refusals(
    edge: EdgeProgramManager, method: str, partitioner: TOSAPartitioner, with_vela: bool
) -> Iterator[Refusal]:
    program, (backend_id, specs) = edge.exported_program(method), partitioner.delegation_spec
    if backend_id not in _SPECS:
        return
    failure = functools.partial(_failure, backend_id, with_vela)
    compiler = Compiler("Arm's backend", failure, functools.partial(is_inseparable, partitioner))
    for nodes in _partitions(program, partitioner):
        if not any(node.op == "get_attr" for node in nodes):  # Control flow cannot be compiled apart from its program.
            members = set(nodes)
            outputs = [node for node in nodes if not members.issuperset(node.users)]
            if reason := failure(extract(program, nodes, outputs, Stored.of(program).is_weight), specs):
                yield Refusal(method, [node.name for node in nodes], specs, reason, compiler)


def _partitions(program: ExportedProgram, partitioner: TOSAPartitioner) -> list[list[Node]]:
    tagged = partitioner(backend_api.get_fake_program(copy_without_weights(program))).tagged_exported_program
    partitions = collections.defaultdict(list)
    for node, twin in zip(program.graph.nodes, tagged.graph.nodes, strict=True):
        if node.op != "placeholder" and TAG in twin.meta:
            partitions[twin.meta[TAG]].append(node)
    return list(partitions.values())


def _failure(backend_id: str, with_vela: bool, program: ExportedProgram, compile_specs: list[Any]) -> Reason | None:
    try:
        with captured():
            if with_vela:
                EthosUBackend.preprocess(copy.deepcopy(program), compile_specs)
            else:
                to_tosa(program, backend_id, compile_specs)
    except Exception as error:
        return failure_of(error)
    return None
