"""Runs one measurement with or without etnpu, in a process of its own: a crash of the compiler is a result too."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

import etnpu
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk

SIDES = ("stock", "etnpu")
_Result = TypeVar("_Result")


def start() -> None:
    """Loads, once, what every child needs."""
    torch.set_num_threads(1)
    ensure_sdk()
    etnpu.install()
    harness.lower(torch.nn.Linear(2, 2), (torch.ones(1, 2),))  # Much is imported only on first use.


def on_side(side: str, measure: Callable[..., _Result], *args: Any) -> _Result:
    """Raises what `measure` does, or `BrokenProcessPool` after a crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_child, side, measure, *args).result()


def _child(side: str, measure: Callable[..., _Result], *args: Any) -> _Result:
    silence = os.open(os.devnull, os.O_WRONLY)  # The vendor's libraries write to both.
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    if side == "stock":
        etnpu.uninstall()
    torch.manual_seed(0)
    with torch.no_grad():
        return measure(*args)
