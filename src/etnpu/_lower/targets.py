"""Finds the target that `soc` names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from etnpu._backends import backend_for, require_tools
from etnpu._errors import InputError, suggestion
from etnpu._lower.settings import Settings

if TYPE_CHECKING:
    from etnpu.exir.backend.backend import Chip


def check_tools(soc: str) -> None:
    """Does not load torch, so the answer comes at once."""
    try:
        require_tools(soc)
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None


def find_target(settings: Settings) -> Chip:
    check_tools(soc := settings.soc)
    backend, name = backend_for(soc), soc.strip().lower().replace("_", "-")
    known = {each.lower().replace("_", "-"): each for each in backend.chip_names()}
    if name not in known:
        others = "" if require_tools(soc) else " Arm's are named like ethos-u85-256 and TOSA-1.0+INT."
        names = known.values()
        raise InputError(f"Unknown SoC '{soc}'.{suggestion(name, names)} There are {', '.join(names)}.{others}")
    return backend.chip(known[name])
