"""Runs one case, and says what became of it."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from conformance.modes import Mode
from conformance.targets import Call, Outputs, Target, Tosa, fresh
from etnpu._judge.error import relative_error
from etnpu.exir.passes.repair import NoKernelError
from etnpu.exir.tests.toy import cpu_ops, delegates

RIGHT = ("whole", "cpu")  # in one delegate, or with CPU ops
FAULTS = ("refused", "crashed", "timed out", "wrong")
LEFT_OUT = "left out"

_LARGEST = {True: 6e4, False: 2**24}  # for floats, which must fit fp16, and for integers
_SIZE_OF_ZEROS = 0.1  # what the error of an output that is all zeros is a share of
_SMALLEST = 1e-3  # for an output's largest float, below which fp16 loses digits


class LeftOut(Exception):
    """No lowering could be asked to get this case right."""


@dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    calls: Sequence[Call]  # the inputs of successive calls to one loaded method


def in_eager(case: Case) -> Outputs:
    model = copy.deepcopy(case.model)
    return [[y.clone() for y in tree_leaves(model(*fresh(call)))] for call in case.calls]


def worst_error(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """Written buffers come first among a program's outputs, and are not compared."""
    if len(got) < len(wanted):
        return math.inf
    pairs = zip(got[len(got) - len(wanted) :], wanted)
    return max(_error(ours, eager) for ours, eager in pairs)


def _error(ours: torch.Tensor, eager: torch.Tensor) -> float:
    if ours.dtype != eager.dtype:
        return math.inf
    if eager.is_floating_point() and not eager.any():
        ours, eager = ours + _SIZE_OF_ZEROS, eager + _SIZE_OF_ZEROS
    return relative_error(ours, eager)


def fits(x: torch.Tensor) -> bool:
    """Whether fp16 or int32 arithmetic can hold these values."""
    largest = float(x.double().abs().max()) if x.numel() else 0.0
    return largest <= _LARGEST[x.is_floating_point()] and not 0 < largest < _SMALLEST


def is_steady(wanted: Sequence[torch.Tensor], nudged: Sequence[torch.Tensor], mode: Mode) -> bool:
    """Whether the rounding that `mode` must do leaves most of its tolerance to spare. Only eager decides this."""
    return worst_error(nudged, wanted) <= mode.tolerance / 3


def judge(case: Case, target: Target, mode: Mode) -> tuple[str, str]:
    """The outcome and its detail."""
    wanted = in_eager(case)
    try:
        edge = target.lower(copy.deepcopy(case.model), case.calls, mode)
        left, parts = sorted(set(cpu_ops(edge))), len(delegates(edge))
        if isinstance(target, Tosa):  # Its delegates take and return codes.
            left = [op for op in left if not op.startswith("quantized_decomposed.")]
        got = target.run(edge, case.calls)
    except Exception as error:
        traceback.print_exc()
        _check_export(case)
        return "refused" if isinstance(error, NoKernelError) else "crashed", _summary(error)
    error = max(map(worst_error, got, wanted))
    if error > mode.tolerance:
        return (
            "wrong",
            f"error {error:.3g} in {_differing(got, wanted, mode)}, on the CPU: {' '.join(left) or 'nothing'}",
        )
    return "cpu" if left or parts > 1 else "whole", " ".join(left)


def _differing(got: Outputs, wanted: Outputs, mode: Mode) -> str:
    """Names the wrong outputs of the first call that has any, and prints them."""
    call = next(i for i, pair in enumerate(zip(got, wanted)) if worst_error(*pair) > mode.tolerance)
    pairs = enumerate(zip(got[call][-len(wanted[call]) :], wanted[call]))
    wrong = {i: (ours, eager) for i, (ours, eager) in pairs if worst_error([ours], [eager]) > mode.tolerance}
    for ours, eager in wrong.values():
        print("got", ours, "wanted", eager, sep="\n")
    return f"outputs {list(wrong)} of call {call}"


def _check_export(case: Case) -> None:
    """Asked only after a failure, since it costs a good part of a lowering."""
    try:
        torch.export.export(copy.deepcopy(case.model), fresh(case.calls[0])).run_decompositions()
    except Exception as error:
        raise LeftOut(f"torch cannot export it: {_summary(error)}") from error


def _summary(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, NoKernelError):
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
