"""Reads Vela's configuration as users save it, and makes an Ethos-U's compile spec.

Vela has two parsers for the file, which disagree on comments and letter case. So it gets a plain copy of what applies.
"""

from __future__ import annotations

import base64
import configparser
import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec

from etnpu._compat.private.arm import default_memory
from etnpu.exir.backend.backend import Memory

_INLINE = "inline:"  # A compile spec is stored in the .pte, so it holds the configuration and not its path.
_LARGEST_FILE = 2**20
_AREAS, _PORTS = ("Sram", "Dram", "OnChipFlash", "OffChipFlash"), ("Axi0", "Axi1")
_FIGURES = "ports_used", "burst_length", "read_latency", "write_latency", "max_reads", "max_writes"
# Each key, with its choices or its type of number.
_KEYS: dict[str, Any] = {
    **dict.fromkeys(("core_clock", *(f"{area}_clock_scale" for area in _AREAS)), float),
    **dict.fromkeys(("arena_cache_size", *(f"{area}_{each}" for area in _AREAS for each in _FIGURES)), int),
    **dict.fromkeys(("axi0_port", "axi1_port"), _AREAS),
    **dict.fromkeys(("const_mem_area", "arena_mem_area", "cache_mem_area"), _PORTS),
}
_SECTIONS = {"system_config": "System_Config.", "memory_mode": "Memory_Mode."}


@dataclasses.dataclass(frozen=True)
class VelaConfig:
    """One system configuration and one memory mode, with all that they inherit."""

    names: tuple[str, ...]
    sections: tuple[dict[str, str], ...]

    @classmethod
    def read(cls, source: str, names: Sequence[str]) -> VelaConfig:
        """`source` is what `--config` holds. Raises ValueError, with the cause."""
        parser, chosen = _parsed(source), []
        for (option, prefix), name in zip(_SECTIONS.items(), names):
            known = [each[len(prefix) :] for each in parser.sections() if each.lower().startswith(prefix.lower())]
            if (found := _spelled(name, known)) is None:
                raise ValueError(f"{source} has no `{option}` '{name}'. It has: {', '.join(known) or 'none'}.")
            chosen.append(found)
        sections = (prefix + name for prefix, name in zip(_SECTIONS.values(), chosen))
        return cls(tuple(chosen), tuple(_values(parser, section, source) for section in sections))

    @property
    def text(self) -> str:
        lines = []
        for prefix, name, values in zip(_SECTIONS.values(), self.names, self.sections):
            lines += [f"[{prefix}{name}]", *(f"{key}={value}" for key, value in values.items())]
        return "\n".join([*lines, ""])

    @property
    def has_scratch_in_sram(self) -> bool:
        """If not, the SRAM is a cache, whose size Vela keeps to by itself."""
        return len({self.sections[1].get(f"{part}_mem_area", _PORTS[0]) for part in ("arena", "cache")}) == 1

    @property
    def most_scratch_bytes(self) -> int | None:
        return int(self.sections[1].get("arena_cache_size", 0)) * self.has_scratch_in_sram or None


def ethos_spec(target: str, memory: Memory) -> tuple[EthosUCompileSpec, str]:
    """The spec, and its system configuration and memory mode in words. Raises ValueError for an unknown name."""
    own_file = None if memory.vela_config is None else os.path.abspath(memory.vela_config)
    names = default_memory(EthosUCompileSpec, target, memory.system_config, memory.memory_mode)
    config = VelaConfig.read(own_file or "Arm/vela.ini", list(map(str, names)))
    spec = EthosUCompileSpec(
        target,
        *config.names,
        config_ini=own_file and _INLINE + base64.b64encode(config.text.encode()).decode(),
        max_scratch_size=min(filter(None, (memory.max_scratch_bytes, config.most_scratch_bytes)), default=None),
    )
    return spec, ", ".join(config.names)


def _parsed(source: str) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=None)
    try:
        parser.read_file(map(str.strip, _text(source).splitlines()), source)
    except OSError as error:
        raise ValueError(f"Cannot read Vela's configuration {source}: {error.strerror}.") from None
    except (configparser.Error, UnicodeError) as error:
        raise ValueError(f"{source} is not an INI file in UTF-8: {' '.join(str(error).split())[:200]}") from None
    return parser


def _text(source: str) -> str:
    if source.startswith(_INLINE):
        return base64.b64decode(source.removeprefix(_INLINE)).decode()
    is_velas_own = len(Path(source).parts) == 2 and not source.startswith((".", "~", os.sep))
    path = Path(str(resources.files("ethosu") / "config_files" / source) if is_velas_own else source)
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise ValueError(f"Vela's configuration must be a file of up to 1 MiB, and {source} is not.")
    return path.read_text(encoding="utf-8-sig")


def _values(parser: configparser.ConfigParser, name: str, source: str, heirs: Sequence[str] = ()) -> dict[str, str]:
    if (section := _spelled(name, parser.sections())) is None or section in heirs:
        raise ValueError(f"In {source}, [{heirs[-1]}] inherits from {name}, which is missing or inherits from it.")
    own = dict(parser[section])
    values = _values(parser, own.pop("inherit"), source, [*heirs, section]) if "inherit" in own else {}
    for given, text in own.items():
        if (key := _spelled(given, _KEYS)) is None:
            warnings.warn(f"Vela ignores the key '{given}' in [{section}] of {source}.", stacklevel=1)
        elif (value := _plain(text, _KEYS[key])) is None:
            wanted = {int: "a whole number", float: "a number"}.get(_KEYS[key]) or " or ".join(_KEYS[key])
            raise ValueError(f"In [{section}] of {source}, {key} must be {wanted}, and not '{text}'.")
        else:
            values[key] = value
    return values


def _plain(text: str, kind: Any) -> str | None:
    if isinstance(kind, tuple):
        return _spelled(text, kind)
    try:
        return str(kind(text)) if 0 <= kind(text) < math.inf else None
    except ValueError:
        return None


def _spelled(name: str, known: Iterable[str]) -> str | None:
    return next((each for each in known if each.lower() == name.lower()), None)
