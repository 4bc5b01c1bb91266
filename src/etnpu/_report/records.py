"""The report's rows. Their fields are the JSON format: a change of name or meaning needs a new version."""

from __future__ import annotations

from dataclasses import dataclass

FORMAT = "etnpu-report"
VERSION = 1
UNRECORDED = "unrecorded"


@dataclass(frozen=True)
class Op:
    node_id: str
    op: str
    module: str | None
    source: str | None


@dataclass(frozen=True)
class CpuOp(Op):
    method: str
    step: int
    cause: str
    detail: str
    origins: tuple[str, ...]
    runs_as: tuple[str, ...]


@dataclass(frozen=True)
class IntegerOp(Op):
    """A delegate's op whose result or weights are quantized."""

    activation_bits: int | None
    weight_bits: int | None


@dataclass(frozen=True)
class CostlyOp(Op):
    """The first of `count` equal calls that cost far more than their arithmetic and bytes explain."""

    count: int
    estimated_cycles: int


@dataclass(frozen=True)
class Delegate:
    name: str
    backend: str
    method: str
    step: int
    input_bytes: int | None
    output_bytes: int | None
    compiled_bytes: int
    ops: tuple[Op, ...]
    qnn_version: str | None = None  # A device needs this one or a newer one.
    estimated_cycles: int | None = None
    estimated_ddr_bytes: int | None = None
    estimated_on: str | None = None  # The SoC that the estimate is for.
    estimate_stands_in_for: str | None = None  # The SoC that was lowered for, if that is another.
    costly_ops: tuple[CostlyOp, ...] = ()


@dataclass(frozen=True)
class QuantizedOp:
    """An input or an op of the float graph that a quantization plan speaks of."""

    name: str
    op: str
    module: str
    source: str | None
    activation_bits: int | None  # None is a float.
    weight_bits: int | None
    sqnr: float | None  # Of its result against the float model's, in dB.
    noise: float  # The share of the outputs' noise that comes from rounding its result,
    weight_noise: float  # and its weights.


@dataclass(frozen=True)
class Quantization:
    """What PyTorch's simulation of one quantized method shows."""

    sqnr: float | None  # Of its worst float output, in dB.
    samples: int
    are_unseen: bool  # Whether calibration was without these samples.
    ops: tuple[QuantizedOp, ...]
    method: str = "forward"


@dataclass(frozen=True)
class Boundary:
    """An input or output whose form is not the model's. A code `q` stands for `(q - zero_point) * scale`."""

    method: str
    kind: str  # "input" or "output"
    index: int
    dtype: str
    shape: tuple[int | None, ...]  # None for a dynamic size.
    is_nhwc: bool
    scale: float | None = None
    zero_point: int | None = None
    quant_min: int | None = None
    quant_max: int | None = None
