"""Qualcomm's estimate of a model's cycles, with or without etnpu."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool

import torch
from sides import on_side

from etnpu.backends.qualcomm.cost.profile import listening
from etnpu.backends.qualcomm.tests import harness
from etnpu.exir.tests.toy import cpu_ops, delegates

SOC = "SA8255"
Example = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def cycles(example: Example, mode: str) -> int | str:
    """The estimate leaves CPU ops out, so with any of those it is a lower bound, and comes as text."""
    with listening() as profiles:
        edge = harness.lower(*example, mode, socs=SOC)
    if not delegates(edge):
        return "CPU"
    own = profiles[-len(delegates(edge)) :]
    if not own or None in own:
        return "none"
    total = sum(profile.cycles for profile in own if profile)
    return f"{thousands(total)} + CPU" if cpu_ops(edge) else total


def cell(side: str, measure: Callable[..., int | str], *args: object) -> int | str:
    try:
        return on_side(side, measure, *args)
    except BrokenProcessPool:
        return "crashes"
    except Exception:
        return "raises"


def thousands(result: int | str) -> str:
    return result if isinstance(result, str) else f"{round(result / 1000):,}"
