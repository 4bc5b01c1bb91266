"""Keeps the state of several methods one and the same, through steps that take each method by itself."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._inputs import Resumed, Sample
from etnpu._lower.job import Job, Method, Programs
from etnpu._state import cloned
from etnpu.backends.transforms.precision.retype import finite_peak
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.stored import Stored
from etnpu.exir.state.buffers import identity_of

_MOST_STATES, _MOST_STATE_BYTES = 64, 2**29


def state_of(program: ExportedProgram) -> dict[str, Tensor]:
    """The tensors that a program with in-place ops writes to, by name."""
    stored, aliases = Stored.of(program), Aliases(program.graph)
    return {str(stored.name(node)): value for node, value in _tensors(program).items() if aliases.writes(node)}


def with_state_written_by_all(programs: Programs) -> Programs:
    """A method that only reads what another writes now writes it back, so that no step takes it for a weight."""
    states = {method: set(map(identity_of, state_of(program).values())) for method, program in programs.items()}
    return {method: _writing(programs[method], set().union(*states.values()) - own) for method, own in states.items()}


def in_turn(job: Job, programs: Programs) -> Iterator[tuple[str, ExportedProgram, list[dict[str, Tensor]]]]:
    """Each program, starting from the state that the calibration samples of the methods before it leave.

    With it come the other states that those pass through, as many as fit in memory, the most extreme first.
    """
    if any(isinstance(each, Resumed) for method in job.methods.values() for each in method.calibration[:1]):
        yield from ((method, program, []) for method, program in programs.items())
        return
    state: dict[Hashable, Tensor] = {}
    passed: list[dict[Hashable, Tensor]] = []
    *_, last = programs
    for method, program in programs.items():
        first = state_of(program)
        latest = {name: state.setdefault(identity_of(value), value) for name, value in first.items()}
        others = [{name: each.get(identity_of(first[name]), latest[name]) for name in first} for each in passed]
        yield method, _starting_from(program, latest), others if first else []
        if latest and method != last:
            latest = cloned(latest)
            module = _starting_from(program, latest).module(check_guards=False)
            most = max(_MOST_STATE_BYTES // sum(each.nbytes for each in latest.values()), 2)
            for args, kwargs in map(cloned, job.methods[method].calibration):
                module(*args, **kwargs)
                state.update({identity_of(first[name]): value.clone() for name, value in latest.items()})
                passed = sorted([*passed, dict(state)], key=_peak, reverse=True)[: min(most, _MOST_STATES)]


def resumed_in_order(methods: Mapping[str, Method], order: Sequence[str]) -> dict[str, Method]:
    """Where calibration is calls of these methods in this order, each starts from what the calls before it leave."""
    firsts = {name: state_of(method.program) for name, method in methods.items()}
    if len(set(order)) < 2 or not any(firsts.values()):
        return dict(methods)
    live = {identity_of(value): value.clone() for first in firsts.values() for value in first.values()}
    states = {name: {key: live[identity_of(value)] for key, value in first.items()} for name, first in firsts.items()}
    modules = {name: _starting_from(methods[name].program, states[name]).module(check_guards=False) for name in methods}
    samples: dict[str, list[Sample]] = {name: [] for name in methods}
    for before, name in itertools.pairwise(["", *order]):
        sample = methods[name].calibration[len(samples[name])]
        samples[name].append(sample if name == before else Resumed.of(sample, cloned(states[name])))
        args, kwargs = cloned(sample)
        modules[name](*args, **kwargs)
    return {name: dataclasses.replace(method, calibration=samples[name]) for name, method in methods.items()}


def _peak(state: Mapping[Hashable, Tensor]) -> float:
    return sum(finite_peak(each) for each in state.values() if each.is_floating_point())


def share_state(modules: Mapping[str, GraphModule], programs: Programs) -> None:
    """Gives each module that was made from a method's program that program's own state, at its first value."""
    retyped: dict[Hashable, Tensor] = {}
    for method, module in modules.items():
        present = {node.target for node in module.graph.find_nodes(op="get_attr")}
        for name, first in state_of(programs[method]).items():
            if name in present:
                dtype, (owner, _, attribute) = operator.attrgetter(name)(module).dtype, name.rpartition(".")
                value = retyped.setdefault((identity_of(first), dtype), first.to(dtype))
                setattr(module.get_submodule(owner), attribute, value)


def _tensors(program: ExportedProgram) -> dict[Node, Tensor]:
    stored = Stored.of(program)
    values = {node: stored.tensor(node) for node in program.graph.find_nodes(op="placeholder") if stored.name(node)}
    return {node: value for node, value in values.items() if value is not None and value.numel()}


def _writing(program: ExportedProgram, tensors: Collection[Hashable]) -> ExportedProgram:
    def readers(each: ExportedProgram) -> list[Node]:
        return [node for node, value in _tensors(each).items() if node.users and identity_of(value) in tensors]

    if not readers(program):
        return program
    program = copy_without_weights(program)
    for node in readers(program):
        Builder(node, before=program.graph.output_node()).known(
            node.meta["val"], torch.ops.aten.copy_.default, node, node
        )
    program.graph_module.recompile()
    return program


def _starting_from(program: ExportedProgram, state: Mapping[str, Tensor]) -> ExportedProgram:
    program = copy_without_weights(program) if state else program
    for name, value in state.items():
        (program.state_dict if name in program.state_dict else program.constants)[name] = value
    return program
