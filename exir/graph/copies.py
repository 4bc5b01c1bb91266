"""Copies a program for passes that edit it in place, since exir's callers keep their programs."""

from __future__ import annotations

import builtins
import copy

from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from etnpu._compat.private.exir import programs_of, set_programs
from etnpu._compat.private.torch import (
    names_in_use,
    set_call_graph,
    set_constants,
    set_graph_module,
    set_signature,
    set_state_dict,
)


def copy_without_weights(program: ExportedProgram) -> ExportedProgram:
    """A program with its own graphs, signature and weight tables, but the same tensors, delegates and node names."""
    module = program.graph_module
    delegates = [each for each in module.modules() if isinstance(each, LoweredBackendModule)]
    shared = {id(each): each for each in (*module.parameters(), *module.buffers(), *delegates)}
    duplicate = copy.copy(program)
    set_graph_module(duplicate, copy.deepcopy(module, shared))
    set_signature(duplicate, copy.deepcopy(program.graph_signature))
    set_state_dict(duplicate, dict(program.state_dict))
    set_constants(duplicate, dict(program.constants))
    # The signature goes by names, and copying a graph renames a node that shadows a builtin, such as `input`.
    for ours, theirs in zip(duplicate.graph.nodes, program.graph.nodes):
        ours.name = theirs.name
        names_in_use(duplicate.graph).add(theirs.name)
    duplicate.graph_module.recompile()
    return duplicate


def rename_shadowing_arguments(program: ExportedProgram) -> None:
    """For the next trace. torch loses a write to an input that is named as a builtin, as that of `nn.Sequential` is."""
    set_call_graph(program, copy.deepcopy(program.module_call_graph))
    for call in (entry.signature for entry in program.module_call_graph[:1]):
        if call and call.forward_arg_names:
            positional = call.in_spec.child(0).num_children
            for at, name in enumerate(call.forward_arg_names[:positional]):
                call.forward_arg_names[at] = f"{name}_1" if hasattr(builtins, name) else name


def copy_of_edge(edge: EdgeProgramManager) -> EdgeProgramManager:
    """For `to_executorch`, which edits the programs that it serializes."""
    duplicate = copy.copy(edge)
    set_programs(duplicate, {method: copy_without_weights(each) for method, each in programs_of(edge).items()})
    return duplicate
