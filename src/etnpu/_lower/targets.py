"""Finds the target that `soc` names."""

from __future__ import annotations

from etnpu._backends import backend_for, check_tools, require_tools
from etnpu._errors import InputError, suggestion
from etnpu._lower.settings import Settings
from etnpu.exir.backend.backend import Chip, Memory


def find_target(settings: Settings) -> Chip:
    check_tools(soc := settings.soc)
    backend, name = backend_for(soc), soc.strip().lower().replace("_", "-")
    known = {each.lower().replace("_", "-"): each for each in backend.chip_names()}
    if name not in known:
        others = "" if require_tools(soc) else " Arm's are named like ethos-u85-256 and TOSA-1.0+INT."
        names = known.values()
        raise InputError(f"Unknown SoC '{soc}'.{suggestion(name, names)} There are {', '.join(names)}.{others}")
    memory = Memory(*(getattr(settings, option) for option in Memory._fields))
    try:
        chip = backend.chip(known[name], memory)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not chip.memory and (given := [option for option, value in memory._asdict().items() if value is not None]):
        raise InputError(f"`{given[0]}` is for an Ethos-U, and has no effect on {chip.name}.")
    return chip
