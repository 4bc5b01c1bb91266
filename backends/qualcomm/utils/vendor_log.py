"""Reads what Qualcomm's libraries print, which is the only place where they say why they refuse something."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

_STREAMS = (1, 2)
_PREFIX = re.compile(r"^(\[\w+\] \[Qnn ExecuTorch\]:|QnnDsp <\w>|<\w>|\S+\.\w+:\d+::?ERROR:|\s)+")
_NO_CAUSE = re.compile("unexpected GraphHtpSettings|validateOpConfig failed")  # The first comes with every compile.
_LINES_QUOTED = 2
_LIBC = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")


@dataclass
class VendorLog:
    text: str = ""

    def first_errors(self) -> str:
        """The first errors are the cause. The rest report that each caller failed in turn."""
        lines = (line for line in self.text.splitlines() if "ERROR" in line and not _NO_CAUSE.search(line))
        errors = (_PREFIX.sub("", line).strip() for line in lines)
        return "; ".join(list(dict.fromkeys(filter(None, errors)))[:_LINES_QUOTED])


@contextlib.contextmanager
def capture() -> Iterator[VendorLog]:
    """Diverts the process's standard output and error for the block."""
    log = VendorLog()
    with tempfile.TemporaryFile() as file:
        _flush()
        saved = {stream: os.dup(stream) for stream in _STREAMS}
        try:
            for stream in _STREAMS:
                os.dup2(file.fileno(), stream)
            yield log
        finally:
            _flush()
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            file.seek(0)
            log.text = file.read().decode(errors="replace")


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
    _LIBC.fflush(None)
