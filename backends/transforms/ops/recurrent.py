"""Recurrent layers and their cells, unrolled into linear layers and elementwise ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.rewrite.rule import Need, floats, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

State = list[Tensor]  # The hidden values, and for an LSTM the cell's too.
Step = Callable[[Tensor, Tensor, State], State]  # From the projected input, the projected state, and the state.


def _gru(given: Tensor, carried: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    gates = (given[:, : 2 * size] + carried[:, : 2 * size]).sigmoid()
    new = (given[:, 2 * size :] + gates[:, :size] * carried[:, 2 * size :]).tanh()
    return [new + gates[:, size:] * (state[0] - new)]


def _lstm(given: Tensor, carried: Tensor, state: State) -> State:
    size, total = state[1].shape[-1], given + carried
    admit, keep, new, show = (total[:, start : start + size] for start in range(0, 4 * size, size))
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


_STEPS: dict[str, Step] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_tanh": lambda given, carried, _: [(given + carried).tanh()],
    "rnn_relu": lambda given, carried, _: [(given + carried).relu()],
}


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


@rule(
    *(aten.gru_cell, aten.lstm_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell),
    needs=[floats, static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(operator.call, (2, 6), (2, 8), layer=lambda: nn.GRUCell(6, 8), modes="fp16 8a8w"),
        sample(
            lambda cell, x, *state: cell(x, state),
            (2, 6),
            (2, 8),
            (2, 8),
            layer=lambda: nn.LSTMCell(6, 8),
            modes="8a8w",
        ),
        sample(operator.call, (2, 6), layer=lambda: nn.RNNCell(6, 8, False, "relu"), modes="8a8w"),
    ],
)
@formula
def recurrent_cell(
    x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, op: Op
) -> Tensor | State:
    """Two linear layers, and the gates."""
    step, state = _STEPS[op.name.removesuffix("_cell")], _as_state(hx)
    state = step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _run(step: Step, x: Tensor, state: State, weights: list[Any], times: range) -> tuple[Tensor, State]:
    """One direction of one layer. `x` and the result have a row for each time and batch element, in that order."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    given, batch, outputs = F.linear(x, w_ih, b_ih), len(state[0]), {}
    for time in times:
        state = step(given[time * batch : (time + 1) * batch], F.linear(state[0], w_hh, b_hh), state)
        outputs[time] = state[0] = F.linear(state[0], *projection) if projection else state[0]
    return _joined([outputs[time] for time in sorted(outputs)], 0), state


@rule(
    *(aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input),
    needs=[floats, static_shapes, Need("no dropout", lambda op: not (op["train"] and op["dropout"]))],
    why=MISSING_FORM.refusal,
    samples=[
        sample(operator.call, (2, 3, 6), layer=lambda: nn.GRU(6, 8, batch_first=True), modes="fp16 8a8w"),
        sample(
            lambda lstm, x, *state: lstm(x, state),
            *((2, 2, 6), (4, 2, 4), (4, 2, 8)),
            layer=lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4),
            modes="16a8w",
            tolerance=0.02,
        ),
        sample(operator.call, (3, 6), layer=lambda: nn.RNN(6, 8, bias=False), modes="8a8w"),
    ],
)
@formula
def recurrent_layers(
    x: Tensor,
    hx: Any,
    params: list[Any],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    op: Op,
) -> list[Tensor]:
    """One linear layer over all of the inputs, and then a cell for each step, so the graph grows with the length."""
    x = x.transpose(0, 1) if batch_first else x
    (steps, batch, _), starts = x.shape, _as_state(hx)
    ends: list[State] = []
    directions = [range(steps), range(steps)[::-1]][: 1 + bidirectional]
    count, x = len(params) // (num_layers * len(directions)), x.reshape(steps * batch, -1)
    for _ in range(num_layers):
        outputs = []
        for times in directions:
            index = len(ends)
            weights = params[index * count : (index + 1) * count]
            weights = weights if has_biases else [*weights[:2], None, None, *weights[2:]]
            output, state = _run(_STEPS[op.name], x, [start[index] for start in starts], weights, times)
            outputs.append(output)
            ends.append(state)
        x = _joined(outputs, 1)
    x = x.reshape(steps, batch, -1)
    return [x.transpose(0, 1) if batch_first else x, *(_joined(parts, 0) for parts in zip(*ends))]
