"""Reads what Qualcomm's libraries print, which is the only place where they say why they refuse something."""

from __future__ import annotations

import re

_PREFIX = re.compile(r"^(\[\w+\] \[Qnn ExecuTorch\]:|QnnDsp <\w>|<\w>|\S+\.\w+:\d+::?ERROR:|\s)+")
_NO_CAUSE = re.compile("unexpected GraphHtpSettings|validateOpConfig failed")  # The first comes with every compile.
_LINES_QUOTED = 2


def first_errors(log: str) -> str:
    """The first errors are the cause. The rest report that each caller failed in turn."""
    lines = (line for line in log.splitlines() if "ERROR" in line and not _NO_CAUSE.search(line))
    errors = (_PREFIX.sub("", line).strip() for line in lines)
    return "; ".join(list(dict.fromkeys(filter(None, errors)))[:_LINES_QUOTED])
