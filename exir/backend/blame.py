"""Tells a backend's refusal of a graph, which a fallback answers, from a bug in etnpu, which must be seen."""

from __future__ import annotations

import traceback

_VENDORS = "executorch.backends."
_OURS = "etnpu."


def is_our_bug(error: BaseException) -> bool:
    """Whether etnpu's code is nearer to where `error` first arose than a backend's own code is."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    modules = [
        frame.f_globals.get("__name__", "") for each in chain for frame, _ in traceback.walk_tb(each.__traceback__)
    ]
    owners = (name for name in reversed(modules) if name.startswith((_VENDORS, _OURS)) and ".tests" not in name)
    return next(owners, "").startswith(_OURS)
