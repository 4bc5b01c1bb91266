"""Tells a backend's refusal of a graph, which a fallback answers, from a bug in etnpu, which must be seen."""

from __future__ import annotations

import traceback

_VENDORS = "executorch.backends."
_OURS = "etnpu."
IN_CHILD = "modules_in_child"  # An error's traceback stays in the process where it arose, so these names stand in.


def modules_passed_by(error: BaseException) -> list[str]:
    """From where it was caught to where it arose."""
    frames = traceback.walk_tb(error.__traceback__)
    return [*(frame.f_globals.get("__name__", "") for frame, _ in frames), *getattr(error, IN_CHILD, ())]


def is_our_bug(error: BaseException) -> bool:
    """Whether etnpu's code is nearer to where `error` first arose than a backend's own code is."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    modules = [name for each in chain for name in modules_passed_by(each)]
    owners = (name for name in reversed(modules) if name.startswith((_VENDORS, _OURS)) and ".tests" not in name)
    return next(owners, "").startswith(_OURS)
