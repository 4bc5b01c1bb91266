"""Keeps a lowering from leaving traces in the caller's process, and its libraries' chatter off the screen."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import torch

import etnpu
from etnpu.backends.qualcomm.utils import sdk, vendor_log

_OUR_FOLDER = os.path.dirname(etnpu.__file__) + os.sep


@contextlib.contextmanager
def left_as_it_was() -> Iterator[None]:
    """Importing ExecuTorch sets up the root logger, and its QNN backend turns oneDNN off on AMD's processors."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    sdk_root, uses_onednn = os.environ.get(sdk.ROOT_VARIABLE), torch.backends.mkldnn.enabled
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
        if sdk_root is None:
            os.environ.pop(sdk.ROOT_VARIABLE, None)
        if torch.backends.mkldnn.enabled != uses_onednn:
            torch.backends.mkldnn.enabled = uses_onednn


@contextlib.contextmanager
def our_warnings(verbose: bool) -> Iterator[list[Warning]]:
    """Collects etnpu's own warnings, each once. Those of other libraries are shown only with `verbose`."""
    ours: list[Warning] = []

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if category is UserWarning and filename.startswith(_OUR_FOLDER):
            if str(message) not in map(str, ours):
                ours.append(message)
        elif verbose:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))

    with warnings.catch_warnings():
        warnings.simplefilter("default")
        # One name of the caller's stands for several entries there, and `Skips` warns in the caller's own terms.
        warnings.filterwarnings("ignore", r"skip_node_(id|op)_set has")
        warnings.showwarning = show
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
def quiet(verbose: bool) -> Iterator[None]:
    """Native code writes to the file descriptors, which in a notebook are not where Python's streams lead."""
    if verbose:
        yield
        return
    out, err, disabled = _Muted(sys.stdout), _Muted(sys.stderr), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with vendor_log.capture(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        out.is_muted = err.is_muted = False
        logging.disable(disabled)


class _Muted:
    """A library that is first imported in the block may keep this stream, so it works again afterwards."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_muted = stream, True

    def write(self, text: str) -> int:
        return len(text) if self.is_muted else self._stream.write(text)

    def flush(self) -> None:
        if not self.is_muted:
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
