"""The options of `etnpu.lower`, which are those of the command line too."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Collection
from typing import Any

from etnpu._errors import InputError, suggestion


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A field that is named as a parameter of `etnpu.install` is passed on to it."""

    soc: str
    quantize: str | None = None
    calibration: Any = None
    evaluation: Any = None
    skip_ops: Collection[Any] = ()
    skip_nodes: Collection[str] = ()
    require_full_delegation: bool = False
    share_weights: bool = True

    verify: bool = True
    tolerance: float | None = None
    max_checked_samples: int = 8
    mend: bool = True
    reproductions: str | os.PathLike[str] | None = None

    fold_constants: bool | None = None
    estimate: bool | None = None
    max_delegate_ops: int | None = None
    verbose: bool = False

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, **options: Any) -> Settings:
        if unknown := [name for name in options if name not in cls.names()]:
            raise TypeError(f"etnpu.lower has no option '{unknown[0]}'.{suggestion(unknown[0], cls.names())}")
        return cls(**options)

    def __post_init__(self) -> None:
        self._check_values()
        if self.quantize is not None and self.calibration is None:
            raise InputError("`quantize` needs `calibration`, with real inputs from which to learn value ranges.")
        for name in ("calibration", "evaluation"):
            if getattr(self, name) is not None and self.quantize is None and not self.verify:
                raise InputError(f"`{name}` has no effect without `quantize` or `verify`.")
        for name in ("tolerance", "reproductions"):
            if getattr(self, name) is not None and not self.verify:
                raise InputError(f"`{name}` has no effect without `verify`.")

    def _check_values(self) -> None:
        if not isinstance(self.soc, str):
            raise InputError(f"`soc` must be a name such as 'SM8650', not {self.soc!r}.")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool) and not isinstance(value, bool):
                raise InputError(f"`{field.name}` must be True or False, not {value!r}.")
            if field.name.startswith("max_") and value is not field.default and (type(value) is not int or value < 1):
                raise InputError(f"`{field.name}` must be a whole number from 1 up, not {value!r}.")
        check_tolerance(self.tolerance)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a finite number from 0 up, not {tolerance!r}.")
