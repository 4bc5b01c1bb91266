"""The options of `etnpu.lower`, which are those of the command line too."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, Literal

from etnpu._device import Device
from etnpu._errors import InputError, check_tolerance
from etnpu._judge.demand import Metric
from etnpu._quantize.plan import BLOCK_SIZES, Plan, is_block_size

AUTO = "auto"
_FOR_JAVA = "quantized_io", "java"
Samples = Iterable[Any] | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`etnpu.lower` documents these. One that is named as a parameter of `etnpu.install` is passed on to it."""

    soc: str
    quantize: str | None = None
    calibration: Samples | None = None
    evaluation: Samples | None = None
    skip_ops: Collection[Any] = ()
    skip_nodes: Collection[str] = ()
    require_full_delegation: bool = False
    nhwc_inputs: bool | Collection[str] = ()
    quantized_io: bool | Literal["java"] = False
    share_weights: bool = True

    state: Literal["program", "caller"] = "program"
    constant_methods: Mapping[str, Any] | None = None
    cpu_backend: Literal["portable", "xnnpack"] = "portable"
    etrecord: bool = False
    min_sqnr: float | None = None
    metric: Metric | None = None
    min_metric: float | None = None
    block_size: int | None = None
    cache_bits: int | None = None
    keep_float: Collection[Any] = ()
    keep_16bit: Collection[Any] = ()
    plan: Plan | str | os.PathLike[str] | None = None
    bfloat16_as_float16: bool = True

    verify: bool = True
    device: Device | None = None
    tolerance: float | None = None
    checked_outputs: Collection[int | str] = ()
    max_checked_samples: int = 8
    mend: bool = True
    reproductions: str | os.PathLike[str] | None = None

    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: str | os.PathLike[str] | None = None

    max_scratch_bytes: int | None = None
    fold_constants: bool | None = None
    convert_state: bool | None = None
    estimate: bool | None = None
    max_delegate_ops: int | None = None
    max_delegate_bytes: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    disabled_rules: Collection[str] | None = None
    verbose: bool = False

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @property
    def scheme(self) -> str | None:
        return None if self.quantize is None else str(self.quantize).lower()

    @property
    def quantizes(self) -> bool:
        return self.quantize is not None or self.plan is not None

    def __post_init__(self) -> None:
        self._check_values()
        self._check_quantization_values()
        self._check_quantization()
        for name in ("reproductions", "device", *("tolerance", "min_sqnr", "metric") * (self.scheme != AUTO)):
            if getattr(self, name) is not None and not self.verify:
                raise InputError(f"`{name}` has no effect with `verify=False`.")

    def _check_quantization(self) -> None:
        if self.quantizes and self.calibration is None:
            option = "quantize" if self.scheme else "plan"
            raise InputError(f"`{option}` needs `calibration`, with real inputs from which to learn value ranges.")
        if self.plan is not None and (self.scheme or self.keep_float or self.keep_16bit):
            raise InputError(
                "A plan holds every choice. Edit it, and leave out `quantize`, `keep_float` and `keep_16bit`."
            )
        if self.block_size is not None and self.scheme != "16a4w":
            raise InputError('`block_size` has no effect without `quantize="16a4w"`.')
        if self.cache_bits is not None and not (self.scheme or "").startswith("16a"):
            raise InputError('`cache_bits` has no effect without a 16-bit scheme, such as `quantize="16a8w"`.')
        for name in ("keep_float", "keep_16bit"):
            if getattr(self, name) and not self.scheme:
                raise InputError(f"`{name}` has no effect without `quantize`.")
        if (self.metric is None) != (self.min_metric is None) and not (self.plan and self.metric):
            raise InputError("`metric` and `min_metric` go together: a function, and the least that it must return.")

    def _check_quantization_values(self) -> None:
        for name in ("min_sqnr", "min_metric"):
            value = getattr(self, name)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value)
            ):
                raise InputError(f"`{name}` must be a finite number, not {value!r}.")
        if self.metric is not None and not callable(self.metric):
            raise InputError(f"`metric` must be a function of the outputs and the float ones, not {self.metric!r}.")
        if self.block_size is not None and not is_block_size(self.block_size):
            raise InputError(f"`block_size` must be {BLOCK_SIZES}, not {self.block_size!r}.")
        if self.cache_bits not in (None, 8, 16):
            raise InputError(f"`cache_bits` must be 8 or 16, not {self.cache_bits!r}.")
        if not (self.plan is None or isinstance(self.plan, str | os.PathLike | Plan)):
            raise InputError(f"`plan` must be a path or an earlier result's plan, not a {type(self.plan).__name__}.")
        for name in ("keep_float", "keep_16bit"):
            given = getattr(self, name)
            names = [given] if isinstance(given, str) or not isinstance(given, Collection) else given
            object.__setattr__(self, name, tuple(_name_of(each, name) for each in names))

    def _check_values(self) -> None:
        if not isinstance(self.soc, str):
            raise InputError(f"`soc` must be a name such as 'SM8650', not {self.soc!r}.")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool) and not isinstance(value, bool) and (field.name, value) != _FOR_JAVA:
                raise InputError(f"`{field.name}` must be True or False, not {value!r}.")
            if field.name.startswith("max_") and value is not field.default and (type(value) is not int or value < 1):
                raise InputError(f"`{field.name}` must be a whole number from 1 up, not {value!r}.")
        for name, choices in (("state", ("program", "caller")), ("cpu_backend", ("portable", "xnnpack"))):
            if getattr(self, name) not in choices:
                raise InputError(f"`{name}` must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}.")
        constants = self.constant_methods or {}
        if not isinstance(constants, Mapping) or not all(isinstance(name, str) and name for name in constants):
            raise InputError(f"`constant_methods` must be a dict of values by name, not {constants!r}.")
        names = () if isinstance(self.nhwc_inputs, bool) else self.nhwc_inputs
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise InputError(f"`nhwc_inputs` must be True or the names of inputs, not {names!r}.")
        check_tolerance(self.tolerance)


def _name_of(chosen: Any, option: str) -> str:
    """A module's class and an op stand for their names."""
    if isinstance(chosen, type):
        return chosen.__name__
    if isinstance(chosen, str) or type(chosen).__name__ in ("OpOverload", "OpOverloadPacket"):
        return str(chosen)
    raise InputError(f"`{option}` takes modules' paths and classes, and ops, not a {type(chosen).__name__}.")
