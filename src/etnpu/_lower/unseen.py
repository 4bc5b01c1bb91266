"""Prepares for what the samples do not show: state after thousands of calls, masks in outputs, and padding."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._inputs import Sample, flat_inputs
from etnpu._lower.job import Job, Programs
from etnpu._lower.shared_state import state_of
from etnpu._runner import FromState, Inputs, is_real
from etnpu._state import cloned
from etnpu.backends.transforms.precision.formats import FLOAT, Format, set_format
from etnpu.backends.transforms.precision.masks import HUGE
from etnpu.backends.transforms.ranges.angles import find_angles
from etnpu.backends.transforms.ranges.growth import growing, sums
from etnpu.backends.transforms.ranges.masks import Role, mask_inputs, returned_masks
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import is_float_tensor
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu
from etnpu.exir.graph.stored import user_inputs
from etnpu.exir.state.buffers import identity_of

_STALLS_IN_FP16 = 0.95  # A running mean that keeps more than this adds steps that fp16 rounds away.
_SETTLED = 0.05  # The share of its first value that state may have left when calibration ends.
_ADDS_UP = Reason(
    Cause.RANGE, "it works on state that adds up from call to call, which soon outgrows the NPU's numbers"
)
_PADDED_SAMPLES = 2
_SHARES_KEPT = 1 / 2, 1 / 8
_ADDED_MASK = -1e4


def with_room_for_the_unseen(job: Job, programs: Programs) -> Programs:
    """Copies with notes on the ops that must keep floats, or run on the CPU, if there are any."""
    quantizes = job.settings.quantizes
    calls = min(len(method.calibration) for method in job.methods.values()) or 1
    least_gain = min(_SETTLED ** (1 / calls), _STALLS_IN_FP16) if quantizes else _STALLS_IN_FP16
    stored = {name: stored_values(program.graph_module, program) for name, program in programs.items()}
    found = {name: sums(program.graph_module, stored[name], max(least_gain, 0.5)) for name, program in programs.items()}
    adding_up = {identity_of(stored[name].tensor(state)) for name in programs for state in found[name]}
    noted = {}
    for name, program in programs.items():
        module, own = program.graph_module, stored[name]
        state = [
            node for node in module.graph.nodes if own.is_state(node) and identity_of(own.tensor(node)) in adding_up
        ]
        on_cpu, in_float = set[Node](), set[Node]()
        if state:
            on_cpu, in_float = growing(module, state, {op for each in find_angles(module, own) for op in each.ops})
            on_cpu.update(filter(is_float_tensor, itertools.chain(*found[name].values())))
        if quantizes:
            in_float |= on_cpu | returned_masks(module, own, _masked_inputs(program, job.methods[name].calibration))
        noted[name] = _noted(program, on_cpu, in_float if quantizes else set())
    return noted


def _masked_inputs(program: ExportedProgram, samples: Sequence[Sample]) -> set[Node]:
    pairs = (pair for sample in samples[:8] for pair in zip(user_inputs(program), flat_inputs(program, *sample)))
    return {slot for slot, x in pairs if is_real(x) and x.min() <= -HUGE and bool(((x == 0) | (x == x.min())).all())}


def _noted(program: ExportedProgram, on_cpu: set[Node], in_float: set[Node]) -> ExportedProgram:
    if not (on_cpu or in_float):
        return program
    copy = copy_without_weights(program)
    for original, node in zip(program.graph.nodes, copy.graph.nodes, strict=True):
        if original in on_cpu:
            pin_to_cpu(node, _ADDS_UP)
        if original in in_float:
            set_format(node, Format(FLOAT))
    return copy


def padded_copies(program: ExportedProgram, samples: Sequence[Inputs]) -> list[Inputs]:
    """Of a few samples, with more of their tokens masked than any sample has. The graph shows which inputs do that."""
    stored = stored_values(program.graph_module, program)
    roles = list(map(mask_inputs(program.graph_module, stored).get, user_inputs(program)))
    if all(role is None for role in roles):
        return []
    fills = {
        at: fill
        for at, role in enumerate(roles)
        if (fill := _padding(role, [each[at] for each in samples])) is not None
    }
    hidden = ((each[at] == fill) | (each[at] <= -HUGE) for each in samples for at, fill in fills.items())
    shares = (
        each[..., -1, :] if each.dim() > 2 else each for each in hidden
    )  # The last row of a causal mask hides none.
    least = 1 - max((float(each.double().mean(-1).max()) for each in shares), default=1)
    copies: list[Inputs] = []
    for sample, share in itertools.product(samples[:_PADDED_SAMPLES], (each for each in _SHARES_KEPT if each < least)):
        copies.append(FromState(cloned(list(sample)), state_of(program)))  # From the start, since a cache may be full.
        for at, fill in fills.items():
            copies[-1][at][..., max(round(sample[at].shape[-1] * share), 1) :] = fill
    return copies


def _padding(role: Role | float | None, values: Sequence[Any]) -> float | None:
    """The value that marks a token as padding. The first token is taken to be none."""
    if role is None or not all(isinstance(x, torch.Tensor) and x.dim() and x.shape[-1] > 1 for x in values):
        return None
    if role is Role.ADDED:
        is_mask = all(((x == 0) | (x <= -HUGE)).all() for x in values)
        return min(_ADDED_MASK, *(float(x.min()) for x in values)) if is_mask else None
    if not all(((x == 0) | (x == 1)).all() for x in values):
        return None if isinstance(role, Role) else role
    return 1 - round(statistics.mean(float(x[..., 0].double().mean()) for x in values))
