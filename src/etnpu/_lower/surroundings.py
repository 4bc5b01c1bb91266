"""Keeps a lowering from leaving traces in the caller's process, and its libraries' chatter off the screen."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch

from etnpu._compat.seam import Seam, applied
from etnpu.exir.backend import output

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep
_SDK_ROOT = "QNN_SDK_ROOT"


@contextlib.contextmanager
def left_as_it_was() -> Iterator[None]:
    """Importing ExecuTorch sets up the root logger, and its QNN backend turns oneDNN off on AMD's processors."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    sdk_root, uses_onednn = os.environ.get(_SDK_ROOT), torch.backends.mkldnn.enabled
    try:
        yield
    finally:
        root.setLevel(level)
        if not handlers:  # `logging.basicConfig` adds one only then.
            root.handlers[:] = [each for each in root.handlers if type(each) is not logging.StreamHandler]
        if sdk_root is None:
            os.environ.pop(_SDK_ROOT, None)
        if torch.backends.mkldnn.enabled != uses_onednn:
            torch.backends.mkldnn.enabled = uses_onednn


class _InThisThread:
    """Stands in a filter of warnings for the pattern of their texts."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _text: str = "") -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def our_warnings(verbose: bool) -> Iterator[list[Warning]]:
    """Collects etnpu's own warnings, each once. Those of other libraries are shown only with `verbose`."""
    ours: list[Warning] = []
    here, show_as_usual = _InThisThread(), warnings.showwarning

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if not here.match():
            show_as_usual(message, category, filename, lineno, *rest)
        elif category is UserWarning and filename.startswith(_OUR_FOLDER):
            if str(message) not in map(str, ours):
                ours.append(message)
        elif verbose:
            output.show(warnings.formatwarning(message, category, filename, lineno))

    with warnings.catch_warnings():
        cast(list, warnings.filters).insert(0, ("default", here, Warning, None, 0))
        # One name of the caller's stands for several entries there, and `Skips` warns in the caller's own terms.
        warnings.filterwarnings("ignore", r"skip_node_(id|op)_set has")
        warnings.showwarning = show  # type: ignore[assignment]
        yield ours


@contextlib.contextmanager
def our_warnings_only(verbose: bool) -> Iterator[None]:
    """Issues them when the block ends, at the line that called `etnpu.lower`."""
    ours: list[Warning] = []
    try:
        with our_warnings(verbose) as ours:
            yield
    finally:
        for warning in ours:
            warnings.warn(warning, stacklevel=4)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what this thread prints and logs."""
    here = _InThisThread()

    def elsewhere(is_enabled: Callable[..., bool]) -> Callable[..., bool]:
        return lambda logger, level: not here.match() and is_enabled(logger, level)

    with output.captured(), applied([Seam("logging:Logger.isEnabledFor", elsewhere)]):
        yield
