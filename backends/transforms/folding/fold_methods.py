"""Folds the weights of a program's methods, which takes a view of all of them.

One method may write a buffer that another only reads. And a weight that two methods share stays one tensor only if
both fold it in the same way, or neither does.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from etnpu._compat.private.torch import set_constants, set_state_dict
from etnpu.backends.transforms.folding.constant_analysis import Constants, find_constants, written_groups
from etnpu.backends.transforms.folding.fold_constants import fold_constants, plain_tensors
from etnpu.backends.transforms.folding.lift_folded_constants import lift_folded_constants
from etnpu.exir.backend.lowering import Lowering
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.stored import Stored
from etnpu.exir.options import Options


def with_folded_weights(call: Lowering, methods: Collection[str], options: Options) -> Lowering:
    """Only here are all methods in view, of which one may write to a buffer that another reads."""
    passes = {method: call.passes_of(method) for method in call.programs}
    # A pass manager hides its passes, which may hold the program and look weights up in it.
    chosen = [m for m in methods if isinstance(passes[m], Sequence)]
    folded = fold_methods(call.programs, chosen) if chosen and options.fold_constants else {}
    if not folded:
        return call
    for method, program in folded.items():
        passes[method] = [_rebound(each, call.programs[method], program) for each in passes[method]]
    return dataclasses.replace(call, programs={**call.programs, **folded}, transform_passes=passes)


def _rebound(edge_pass: Any, old: ExportedProgram, new: ExportedProgram) -> Any:
    """`edge_pass`, or if it holds the program `old`, a copy that holds `new`."""
    names = [name for name, value in getattr(edge_pass, "__dict__", {}).items() if value is old]
    if not names:
        return edge_pass
    twin = copy.copy(edge_pass)
    vars(twin).update(dict.fromkeys(names, new))
    return twin


def fold_methods(programs: Mapping[str, ExportedProgram], chosen: Collection[str]) -> dict[str, ExportedProgram]:
    """Folded copies of the `chosen` methods that have something to fold. `programs` are not changed."""
    states = {name: _State(program) for name, program in programs.items()}
    mutable = {key for state in states.values() for node in state.written() for key in state.identities(node)}

    constants, uses = {}, defaultdict(set)
    for name, state in states.items():
        frozen = {n: t for n, t in state.tensors.items() if mutable.isdisjoint(state.identities(n))}
        constants[name] = find_constants(state.program.graph_module, frozen)
        fingerprints = _fingerprints(state, constants[name]) if name in chosen and len(states) > 1 else {}
        for node in (n for n in frozen if n.users):
            for key in state.identities(node):
                uses[key].add(fingerprints.get(node))

    folded = {}
    for name in (name for name in chosen if constants[name].computed):
        state = states[name]
        program = copy_without_weights(state.program)
        copies = dict(zip(state.program.graph.nodes, program.graph.nodes))
        sources = [n for n in state.tensors if n in constants[name].sources]
        pinned = {copies[n] for n in sources if any(len(uses[key]) > 1 for key in state.identities(n))}
        if fold_constants(program.graph_module, {copies[n]: state.tensors[n] for n in sources}, pinned=pinned):
            lift_folded_constants(program)
            remove_inputs(program, [copies[n] for n in sources if not copies[n].users])
            folded[name] = program
    return folded


class _State:
    """The parameters, buffers and constants of one method."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.stored = Stored.of(program)
        inputs = program.graph.find_nodes(op="placeholder")
        self.tensors = plain_tensors({node: self.stored.tensor(node) for node in inputs if self.stored.name(node)})

    def identities(self, node: Node) -> tuple[Hashable, Hashable]:
        """Methods share a tensor by holding the same memory or, once saved and loaded, the same name."""
        tensor = self.tensors[node]
        return tensor.untyped_storage().data_ptr(), (self.stored.name(node), tensor.shape)

    def written(self) -> list[Node]:
        in_place, _ = written_groups(self.program.graph_module, self.tensors)
        return [node for node in self.tensors if node in in_place or self.stored.is_state(node)]


def _fingerprints(state: _State, constants: Constants) -> dict[Node, int]:
    """For each constant, a hash of all that is computed from it ahead of time, to compare between methods."""
    recipe = {n: hash(state.identities(n)[1]) if n in state.tensors else 0 for n in constants.sources}
    for node in constants.computed:
        operands = map_arg((node.args, node.kwargs), recipe.get)
        recipe[node] = hash((node.target, repr(operands), getattr(node.meta.get("val"), "shape", None)))
    fingerprints: dict[Node, int] = {}
    for node in reversed(recipe):
        readers = frozenset((recipe[user], fingerprints[user]) if user in recipe else None for user in node.users)
        fingerprints[node] = hash(readers)
    return fingerprints


def remove_inputs(program: ExportedProgram, unused: list[Node]) -> None:
    names = {node.name for node in unused}
    signature = program.graph_signature
    signature.input_specs = [spec for spec in signature.input_specs if spec.arg.name not in names]
    remaining = {spec.target for spec in signature.input_specs}
    set_state_dict(program, {name: t for name, t in program.state_dict.items() if name in remaining})
    set_constants(program, {name: t for name, t in program.constants.items() if name in remaining})
    for node in unused:
        program.graph.erase_node(node)
    program.graph_module.recompile()
