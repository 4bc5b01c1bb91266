"""Phrases that the table, the page and the command line share."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from etnpu._report.records import (
    Boundary,
    CostlyOp,
    CpuOp,
    Delegate,
    Linked,
    MethodSignature,
    Op,
    Quantization,
    QuantizedOp,
    Value,
)

NOT_MEASURED = (
    "Estimates come from the vendor's compiler and are not measurements. They leave out CPU ops and hand-offs."
)
COSTLY = "These ops cost far more than their arithmetic and bytes explain:"
_MOST_VALUES = 12
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: int | None) -> str:
    if number is None:
        return "unbounded"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return f"{number} B"


def headline(delegates: Sequence[Delegate], cpu_ops: Sequence[CpuOp]) -> str:
    delegated = count(sum(len(delegate.ops) for delegate in delegates), "op")
    return f"{count(len(delegates), 'delegate')} with {delegated}, {count(len(cpu_ops), 'op')} on the CPU"


def qnn_version(delegates: Iterable[Delegate]) -> str:
    version = next(filter(None, (delegate.qnn_version for delegate in delegates)), None)
    return f"Compiled with QNN {version}. A device needs that version or a newer one." if version else ""


def estimate(delegate: Delegate) -> str:
    if delegate.estimated_cycles is None:
        return ""
    memory = "DDR" if delegate.scratch_bytes is None else "flash and DRAM"
    traffic, real = size(delegate.estimated_ddr_bytes), delegate.estimate_stands_in_for
    figures = f"an estimated {delegate.estimated_cycles:,} cycles and {traffic} of {memory} traffic"
    figures += f" on {delegate.estimated_on}"
    figures = f"{figures}, the nearest SoC to {real} that has an estimate" if real else figures
    floor = delegate.estimated_floor_cycles
    return f"{figures}. Its weights, inputs and outputs alone take {floor:,}" if floor else figures


def blame(op: CostlyOp) -> str:
    others = f" and {op.count - 1:,} more like it" if op.count > 1 else ""
    return f"{op.node_id} ({op.op}){others}: about {op.estimated_cycles:,} cycles"


def bits(op: Op | QuantizedOp) -> str:
    """Such as `16a8w`. Empty for an op in float, or on indices."""
    widths = ((getattr(op, f"{part}_bits", None), part[0]) for part in ("activation", "weight"))
    return "".join(f"{width}{letter}" for width, letter in widths if width)


def widths(ops: Iterable[Op]) -> str:
    return ", ".join(f"{name}: {count(n, 'op')}" for name, n in Counter(filter(None, map(bits, ops))).most_common())


def accuracy(quantization: Quantization) -> str:
    if quantization.sqnr is None:
        return "It has no float output to measure an SQNR on"
    samples = count(quantization.samples, "sample")
    seen = "that calibration did not see" if quantization.are_unseen else "of the calibration"
    return f"Simulated SQNR {quantization.sqnr:.1f} dB, on {samples} {seen}"


def most_sensitive(quantization: Quantization, most: int) -> list[QuantizedOp]:
    noisy = (op for op in quantization.ops if op.noise + op.weight_noise >= 0.005)
    return sorted(noisy, key=lambda op: -op.noise - op.weight_noise)[:most]


def noise_source(op: QuantizedOp) -> str:
    part = "weights" if op.weight_noise > op.noise else "result"
    module = f" in {op.module}" if op.module else ""
    return f"{op.noise + op.weight_noise:.0%} from the {part} of {op.name} ({bits(op) or 'float'}){module}"


def tally(ops: Iterable[Op]) -> list[tuple[str, int]]:
    """Short op names with their counts, the most frequent first."""
    return Counter(short_op(op.op) for op in ops).most_common()


def kinds(ops: Iterable[Op], most: int) -> str:
    return first([name if n == 1 else f"{name}*{n}" for name, n in tally(ops)], most, ", ")


def first(items: Sequence[str], most: int, separator: str) -> str:
    return separator.join([*items[:most], f"and {len(items) - most:,} more"] if len(items) > most else items)


def printable(text: str) -> str:
    """Names come from the model, and must not drive the terminal or reverse the text around them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def short_op(name: str) -> str:
    parts = name.split(".")
    return parts[1] if len(parts) == 3 else name


def short_source(source: str | None) -> str:
    """A source line without the folders that every line shares."""
    return (source or "").rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def lineage(op: CpuOp) -> str:
    """What an op was rewritten from and what runs in its place, where those differ from the op."""
    notes = []
    if sources := [name for name in op.origins if name != op.op]:
        notes.append(f"from {', '.join(sources)}")
    if len(op.runs_as) > 1:
        notes.append(f"runs as {count(len(op.runs_as), 'op')}")
    elif op.runs_as != (op.op,):
        notes.append(f"runs as {op.runs_as[0]}")
    return "; ".join(notes)


def boundary(each: Boundary) -> str:
    shape = ", ".join("?" if size is None else str(size) for size in each.shape)
    forms = [
        f"{each.dtype}[{shape}]",
        *[f"whose bits are {each.holds} codes"] * bool(each.holds),
        *["NHWC"] * each.is_nhwc,
    ]
    if each.scale is not None:
        forms.append(f"scale {each.scale:.9g}, zero point {each.zero_point}")
    return f"{each.kind.capitalize()} {each.index} of {each.method}: {', '.join(forms)}"


def spills(delegate: Delegate) -> str:
    if not delegate.estimated_spilled_bytes:
        return ""
    largest = first([f"{op.node_id} ({short_op(op.op)})" for op in delegate.spilling_ops], 3, ", ")
    spilled = f"Of the traffic, {size(delegate.estimated_spilled_bytes)} is spilled, since it does not fit on the chip."
    return f"{spilled} The largest tensors are {largest}." if largest else spilled


def signature(method: MethodSignature) -> str:
    """Such as `forward(x: float32[1, 8]) -> logits: float32[1, 2]`."""

    def listed(values: Sequence[Value]) -> str:
        shapes = ("" if each.shape is None else str(list(each.shape)).replace("None", "?") for each in values)
        return first([f"{each.name}: {each.dtype}{shape}" for each, shape in zip(values, shapes)], _MOST_VALUES, ", ")

    return f"{method.name}({listed(method.inputs)}) -> {listed(method.outputs) or 'nothing'}"


def linked(needs: Linked | None) -> str:
    if needs is None:
        return ""
    portable = len(needs.kernels) - len(needs.beyond_portable)
    parts = [*needs.backends, *[count(portable, "portable kernel")] * bool(portable)]
    beyond = f" It also needs these, which the portable library lacks: {', '.join(needs.beyond_portable)}."
    return f"The runtime must link {' and '.join(parts) or 'no backend'}.{beyond * bool(needs.beyond_portable)}"


def repeats(delegates: Iterable[Delegate]) -> str:
    total = sum(delegate.repeated_weight_bytes for delegate in delegates)
    return f"The methods do not share {size(total)} of weights that they have in common." if total else ""
