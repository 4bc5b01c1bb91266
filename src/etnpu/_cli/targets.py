"""Finds the target that --soc names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from etnpu._backends import backend_for, require_tools
from etnpu._cli.errors import CommandError, suggestion

if TYPE_CHECKING:
    from etnpu.exir.backend.backend import Chip


def check_tools(soc: str) -> None:
    """Does not load torch, so the answer comes at once."""
    try:
        require_tools(soc)
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from None


def find_target(soc: str) -> Chip:
    backend, name = backend_for(soc), soc.strip().lower().replace("_", "-")
    known = {each.lower().replace("_", "-"): each for each in backend.chip_names()}
    if name not in known:
        others = "" if require_tools(soc) else " Arm's are named like ethos-u85-256 and TOSA-1.0+INT."
        names = known.values()
        raise CommandError(f"Unknown SoC '{soc}'.{suggestion(name, names)} There are {', '.join(names)}.{others}")
    return backend.chip(known[name])
