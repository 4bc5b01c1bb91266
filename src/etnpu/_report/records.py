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
    estimated_floor_cycles: int | None = None  # What reading its weights and inputs and writing its outputs takes.
    estimated_spilled_bytes: int | None = None
    spilling_ops: tuple[Op, ...] = ()
    scratch_bytes: int | None = None  # The memory that an Ethos-U needs for it while it runs.
    shares_binary_with: str | None = None  # An earlier method, whose delegate holds the same compiled bytes.
    repeated_weight_bytes: int = 0  # Weights that another binary of an earlier method holds too.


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
    holds: str | None = None  # The codes' own type, where `dtype` only stands in for it.


@dataclass(frozen=True)
class Value:
    """An input or an output. A number has the type `int`, `float` or `bool`, and no shape."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # None for a dynamic size.


@dataclass(frozen=True)
class StateUpdate:
    """The output `values` replaces the state, or its rows at the output `positions` along `dim`."""

    values: int
    positions: int | None
    dim: int | None


@dataclass(frozen=True)
class CallersState:
    """One tensor of state that the caller keeps. It is the same tensor in each method that has its name."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    starts_as: float | None  # The value of all its elements at first. None if they differ.
    input: int | None
    updates: tuple[StateUpdate, ...]


@dataclass(frozen=True)
class MethodSignature:
    """The inputs and outputs are in the order of the runtime's arguments and results."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    state: tuple[CallersState, ...] = ()


@dataclass(frozen=True)
class Linked:
    """What the runtime must have, to load the file."""

    backends: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    beyond_portable: tuple[str, ...] = ()  # The kernels that ExecuTorch's portable library lacks.


@dataclass(frozen=True)
class Measured:
    """The median time of a method's checked calls on a device, as ExecuTorch's runner gives it."""

    method: str
    device: str
    milliseconds: float
