"""Every choice of one quantization, as a file that a user can read, edit and pass back. Needs no torch."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etnpu._errors import InputError
from etnpu._files import replacing

_FORMAT, _VERSION = "etnpu-quantization-plan", 2
_LARGEST_FILE = 2**26
BLOCK_SIZES = "16, 32, 64 or 128, or 0 for no blocks"


@dataclasses.dataclass(frozen=True)
class Plan:
    """Ops go by their names in the report's `quantization`. With the same samples, a plan gives the same model."""

    scheme: str  # of the ops that `ops` leaves out
    ops: Mapping[str, str] = dataclasses.field(default_factory=dict)  # A scheme or "float", by op.
    block_size: int = 32  # for 4-bit weights
    scaled_tables: tuple[str, ...] = ()
    side_branches: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Widths, by the block's last layer.
    smoothing: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Strengths, by a tensor's first reader.
    compensated_rounding: bool = False  # for 8-bit weights. 4-bit ones always get it.
    keep_float: tuple[str, ...] = ()
    caches: Mapping[str, int] = dataclasses.field(default_factory=dict)  # The bits of each, by its buffer's name.
    held_out: int = 0  # How many of the calibration samples were set aside, to score on.
    min_sqnr: float | None = None  # These three are what it was made to reach. Version 1 has none of them.
    min_metric: float | None = None
    tolerance: float | None = None
    modules: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)  # For the reader, by op.
    version: int = dataclasses.field(default=_VERSION, compare=False)  # Of the file that it came from.

    def save(self, path: str | os.PathLike[str]) -> None:
        data = {
            "format": _FORMAT,
            "version": _VERSION,
            **dataclasses.asdict(dataclasses.replace(self, version=_VERSION)),
        }
        modules = data.pop("modules")
        ops = {name: {"scheme": scheme, "module": modules.get(name, "")} for name, scheme in data.pop("ops").items()}
        rows = ",\n".join(f"    {json.dumps(name)}: {json.dumps(op)}" for name, op in ops.items())
        head = json.dumps(data, indent=2).removesuffix("\n}")
        with replacing(path) as draft:
            draft.write_text(f'{head},\n  "ops": {{\n{rows}\n  }}\n}}\n', encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Raises ValueError, with the cause, for a file that is no plan."""
        try:
            if Path(path).stat().st_size > _LARGEST_FILE:
                raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
            return _parse(json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats))
        except OSError as error:
            raise InputError(f"Cannot read the quantization plan {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot use {path} as a quantization plan: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has '{key}' twice")
        found[key] = value
    return found


def is_block_size(value: Any) -> bool:
    return type(value) is int and value in (0, 16, 32, 64, 128)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_optional_number(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and math.isfinite(value))


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _maps_to(value: Any, is_valid: Any) -> bool:
    return isinstance(value, dict) and all(map(is_valid, value.values()))


def _scheme_of(op: Any) -> Any:
    return op.get("scheme") if isinstance(op, dict) else op


_FIELDS: dict[str, tuple[str, Any]] = {
    "scheme": ("a name such as 8a8w", lambda v: isinstance(v, str)),
    "ops": ("a scheme for each op", lambda v: _maps_to(v, lambda op: isinstance(_scheme_of(op), str))),
    "block_size": (BLOCK_SIZES, is_block_size),
    "scaled_tables": ("a list of names", _are_names),
    "side_branches": ("a width over 0 for each op", lambda v: _maps_to(v, lambda n: _is_count(n) and n)),
    "smoothing": ("from 0 to 1 for each op", lambda v: _maps_to(v, lambda n: type(n) in (int, float) and 0 <= n <= 1)),
    "compensated_rounding": ("true or false", lambda v: isinstance(v, bool)),
    "keep_float": ("a list of names", _are_names),
    "caches": ("8 or 16 for each buffer", lambda v: _maps_to(v, lambda bits: type(bits) is int and bits in (8, 16))),
    "held_out": ("a whole number", _is_count),
    "min_sqnr": ("a number or null", _is_optional_number),
    "min_metric": ("a number or null", _is_optional_number),
    "tolerance": ("a number from 0 up, or null", lambda v: _is_optional_number(v) and (v or 0) >= 0),
}


def _parse(data: Any) -> Plan:
    if not isinstance(data, dict) or data.pop("format", None) != _FORMAT:
        raise ValueError(f"its 'format' is not '{_FORMAT}'")
    if (version := data.pop("version", None)) not in range(1, _VERSION + 1):
        raise ValueError(f"it has version {version}, and this etnpu reads versions up to {_VERSION}")
    if unknown := data.keys() - _FIELDS.keys():
        raise ValueError(f"it has the unknown key '{min(unknown)}', where the keys are {', '.join(_FIELDS)}")
    for key, value in {"scheme": None, **data}.items():
        wanted, is_valid = _FIELDS[key]
        if not is_valid(value):
            raise ValueError(f"'{key}' must be {wanted}")
    ops = data.pop("ops", {})
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
    return Plan(
        **{**fields, "scheme": data["scheme"].lower()},
        version=version,
        ops={name: _scheme_of(op).lower() for name, op in ops.items()},
        modules={name: str(op.get("module", "")) for name, op in ops.items() if isinstance(op, dict)},
    )
