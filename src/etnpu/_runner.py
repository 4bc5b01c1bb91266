"""Runs a graph op by op, for code that watches or changes the values in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from etnpu._compat.private.torch import tree_leaves
from etnpu._draws import same_draws
from etnpu._inputs import Resumed, Sample, flat_inputs
from etnpu._state import cloned
from etnpu.exir.graph.aliases import Aliases

Inputs = Sequence[Any]  # One value for each placeholder.
Watch = Callable[[Node, Tensor], object]


class FromState(list):
    """The inputs of a call that starts from `state`, by name, and not from what the calls before it have left."""

    def __init__(self, inputs: Inputs, state: Mapping[str, Tensor]) -> None:
        super().__init__(inputs)
        self.state = state


class Picked(Sequence[Inputs]):
    """Some of `samples`, each read and passed through `change` only when it is asked for."""

    def __init__(self, samples: Sequence[Any], places: Sequence[int], change: Callable[[Any], Inputs]) -> None:
        self._samples, self._places, self._change = samples, places, change

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Picked(self._samples, self._places[index], self._change)
        return self._change(self._samples[self._places[index]])


def as_inputs(program: ExportedProgram, samples: Sequence[Sample]) -> Sequence[Inputs]:
    return Picked(samples, range(len(samples)), functools.partial(inputs_of, program))


def inputs_of(program: ExportedProgram, sample: Sample) -> Inputs:
    values = flat_inputs(program, *sample)
    return FromState(values, sample.state) if isinstance(sample, Resumed) else values


class Runner(Interpreter):
    """Samples are successive calls, from the module's first state. Neither they nor the module change."""

    def __init__(self, module: GraphModule, watch: Watch | None = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._watch = watch
        self._state: dict[Any, Tensor] = {}

    def outputs(self, samples: Iterable[Inputs]) -> Iterator[list[Any]]:
        self._state = cloned(self.state)
        draws = same_draws(self.graph)
        for sample in samples:
            self._state = {name: tensor.detach() for name, tensor in self._state.items()}
            self._state |= {name: x.clone() for name, x in state_for(sample, self._state).items()}
            with draws:
                results = tree_leaves(self.run(*cloned(list(sample)), enable_io_processing=False))
            yield cloned(results) if self._state else results

    def run_all(self, samples: Iterable[Inputs]) -> None:
        for _ in self.outputs(samples):
            pass

    def compute(self, node: Node, operands: dict[Node, Any]) -> Any:
        """The value of an op or of the output node. A subclass changes what goes in or comes out."""
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        return args[0] if node.op == "output" else node.target(*args, **kwargs)  # type: ignore[operator]

    def run_node(self, n: Node) -> Any:
        if n.op in ("call_function", "output"):
            value = self.compute(n, {operand: self.env[operand] for operand in n.all_input_nodes})
        elif n.op == "get_attr" and n.target in self._state:
            value = self._state[n.target]
        else:
            value = super().run_node(n)
        if self._watch and is_real(value):
            self._watch(n, value)
        return value

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.graph)

    @property
    def state(self) -> dict[Any, Tensor]:
        """The module's own tensors that the graph writes to."""
        written = (node for node in self.graph.find_nodes(op="get_attr") if self.aliases.writes(node))
        return {node.target: self.fetch_attr(str(node.target)) for node in written}

    def may_copy(self, operand: Node, reader: Node) -> bool:
        """Whether `reader` may get a copy of `operand`: no write to it would then be lost."""
        return self.aliases.bases.get(reader) is not operand or not self.aliases.is_written_from(operand, reader)


def is_real(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def state_for(sample: Inputs, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The values that parts of `state` take before this call."""
    given = sample.state if isinstance(sample, FromState) else {}
    return {name: given[name].to(tensor.dtype) for name, tensor in state.items() if name in given}
