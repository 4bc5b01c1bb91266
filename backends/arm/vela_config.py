"""Makes an Ethos-U's compile spec, with names that are checked against Vela's configuration file first."""

from __future__ import annotations

import configparser
import os
from importlib import resources

from executorch.backends.arm.ethosu import EthosUCompileSpec

from etnpu._compat.private.arm import default_memory
from etnpu.exir.backend.backend import Memory

_SECTIONS = {"system_config": "System_Config.", "memory_mode": "Memory_Mode."}


def ethos_spec(target: str, memory: Memory) -> tuple[EthosUCompileSpec, str]:
    """The spec, and its system configuration and memory mode in words. Raises ValueError for an unknown name."""
    own_file = None if memory.vela_config is None else os.path.abspath(memory.vela_config)
    sections = _sections(own_file or str(resources.files("ethosu") / "config_files" / "Arm" / "vela.ini"))
    wanted = default_memory(EthosUCompileSpec, target, memory.system_config, memory.memory_mode)
    chosen = []
    for (option, prefix), name in zip(_SECTIONS.items(), map(str, wanted)):
        names = (section.removeprefix(prefix) for section in sections if section.startswith(prefix))
        known = {each.lower(): each for each in names}
        if name.lower() not in known:
            there_are = ", ".join(known.values()) or "none"
            raise ValueError(f"{memory.vela_config or 'Vela'} has no `{option}` '{name}'. It has: {there_are}.")
        chosen.append(known[name.lower()])
    return EthosUCompileSpec(target, *chosen, **({"config_ini": own_file} if own_file else {})), ", ".join(chosen)


def _sections(path: str) -> list[str]:
    if not path.endswith(".ini"):
        raise ValueError(f"Vela reads only files whose names end in .ini, and `vela_config` is {path}.")
    parser = configparser.ConfigParser()
    try:
        with open(path, encoding="utf-8") as file:
            if file.read(1) == "\ufeff":
                raise ValueError(f"{path} starts with a byte order mark, which Vela cannot read. Save it without.")
            file.seek(0)
            parser.read_file(file)
    except OSError as error:
        raise ValueError(f"Cannot read Vela's configuration {path}: {error.strerror}.") from None
    except (configparser.Error, UnicodeError) as error:
        raise ValueError(f"{path} is not an INI file in UTF-8: {str(error).splitlines()[0]}") from None
    return parser.sections()
