"""Computes in PyTorch what a program means, including the insides of its delegates and their quantization."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node, map_arg

from etnpu._backends import backend_running
from etnpu._compat.private.torch import times_written
from etnpu._draws import SameDraws, is_random
from etnpu._graphs import placeholders, stored_value, user_outputs
from etnpu.exir.graph.encoding import Encoding

# Sees each node's value, and returns the value that later nodes are to read.
Watch = Callable[[Node, Any], Any]
Encodings = Callable[..., Encoding | None]
# The buffers that earlier calls wrote to, by their names in the model.
State = dict[str, torch.Tensor]
RunDelegate = Callable[[LoweredBackendModule, Sequence[Any]], Sequence[Any]]


def folded_encodings(delegate: LoweredBackendModule | None) -> Encodings:
    """The quantization that a delegate's backend keeps outside the graph."""
    backend = backend_running(delegate.backend_id) if delegate is not None else None
    return backend.encoding if backend else lambda node, reader=None: None


def simulate(
    program: ExportedProgram,
    inputs: Sequence[Any],
    *,
    inside: LoweredBackendModule | None = None,
    watch: Watch | None = None,
    run_delegate: RunDelegate | None = None,
    state: State | None = None,
    draws: list[float] | None = None,
) -> list[Any]:
    """The user outputs of `program`, which is all or part of the delegate `inside`, if one is given.

    Neither the inputs nor the program's buffers are changed: what it writes to those goes into `state`.
    """
    state = {} if state is None else state
    remaining = iter(inputs)
    arguments, copies = [], {}
    for node, spec in placeholders(program).items():
        value = next(remaining) if spec.kind == InputKind.USER_INPUT else stored_value(program, spec)
        if isinstance(value, torch.Tensor) and spec.kind != InputKind.PARAMETER:
            value = state.get(str(spec.target), value)
            # Passes narrow a constant's type in its placeholder alone.
            value = value.to(getattr(node.meta.get("val"), "dtype", value.dtype), copy=True)
            copies[spec.target] = value, times_written(value)
        arguments.append(value)
    outputs = _Simulator(program.graph_module, inside, watch, run_delegate, state, SameDraws(draws))(*arguments)
    state.update({name: value for name, (value, version) in copies.items() if name and times_written(value) != version})
    if len(outputs) == len(specs := program.graph_signature.output_specs):
        state.update({str(s.target): y for s, y in zip(specs, outputs) if s.kind == OutputKind.BUFFER_MUTATION})
    return user_outputs(program, outputs)


class _Simulator(Interpreter):
    def __init__(
        self,
        module: GraphModule,
        inside: LoweredBackendModule | None,
        watch: Watch | None,
        run_delegate: RunDelegate | None,
        state: State,
        draws: SameDraws,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.inside, self.watch, self.run_delegate, self.state = inside, watch, run_delegate, state
        self.encodings, self.draws = folded_encodings(inside), draws

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        with self.draws if is_random(n) else contextlib.nullcontext():
            value = _rounded(super().run_node(n), self.encodings(n))
        return self.watch(n, value) if self.watch else value

    def map_nodes_to_values(self, args: Any, n: Node) -> Any:
        return map_arg(args, lambda source: _rounded(self.env[source], self.encodings(source, n)))

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, GraphModule):  # A branch or a loop body, which may call delegates too.
            return _Simulator(value, self.inside, self.watch, self.run_delegate, self.state, self.draws)
        return value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not executorch_call_delegate:
            return super().call_function(target, args, kwargs)
        delegate, *inputs = args
        if self.run_delegate:
            return self.run_delegate(delegate, inputs)
        return simulate(delegate.original_module, inputs, inside=delegate, watch=self.watch, state=self.state)


def _rounded(value: Any, encoding: Encoding | None) -> Any:
    return (
        encoding.round(value) if encoding and isinstance(value, torch.Tensor) and value.is_floating_point() else value
    )


def record(program: ExportedProgram, inputs: Sequence[Any], state: State | None = None) -> dict[Node, torch.Tensor]:
    """The tensor that each node computes, down through the delegates."""
    values: dict[Node, torch.Tensor] = {}

    def keep(node: Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # A copy, since later ops may write to it.
            values[node] = value if isinstance(value, torch.nn.Parameter) else value.clone()
        return value

    simulate(program, inputs, watch=keep, state=dict(state or {}))
    return values
