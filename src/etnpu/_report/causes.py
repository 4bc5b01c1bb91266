"""Groups CPU ops by cause, with what to do about each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from etnpu._report.records import UNRECORDED, CpuOp
from etnpu.exir.graph.reasons import Cause

# Title and advice, in the order of display: first what the user did not ask for and can change.
_CAUSES: dict[str, tuple[str, str]] = {
    Cause.DTYPE: (
        "Data type",
        "Compute these in a type that the NPU takes: float32, not float64, and int32, not int64. "
        "On an integer-only NPU, quantize them.",
    ),
    Cause.RANGE: (
        "Range of fp16",
        "These read or give values that fp16 cannot hold, so they run in fp32. "
        "Keep the values under 65,504, or quantize the model. etnpu.lower rescales them where the graph allows it.",
    ),
    Cause.SHAPE: (
        "Shape",
        "Give these static, non-empty shapes of lower rank. "
        "For several lengths, give etnpu.lower a dict of inputs, or `etnpu lower` a --shapes for each. "
        "Replace a result whose size depends on data with a mask or padding.",
    ),
    Cause.NO_BUILDER: (
        "No builder",
        "The backend cannot translate these ops. Write them with ops that it has, "
        "or move them to the start or end of the model, where they split no delegate.",
    ),
    Cause.SIZE_LIMIT: (
        "Size limit",
        "The NPU form of these would be too large. Make the tensors smaller, or process them in chunks.",
    ),
    Cause.REJECTED: (
        "Rejected by the backend",
        "The backend has these ops, but not in this form. Change the argument, type or shape that its message names.",
    ),
    Cause.COMPILE_FAILED: (
        "Refused by the compiler",
        "The compiler failed on a graph with these ops, and succeeded without them. "
        "Try another precision or smaller tensors. Skipping them saves the retries.",
    ),
    Cause.CRASH: (
        "Crashes the backend",
        "With these ops on the NPU, the vendor's compiler or emulator crashed. Write them another way, or try another "
        "precision. Skipping them saves the retries.",
    ),
    Cause.WRONG_RESULT: (
        "Wrong on the NPU",
        "With these ops on the NPU, the model gave a wrong result. Write them another way, or try another "
        "precision. etnpu.lower can save a reproduction of each, for the backend's maintainers.",
    ),
    Cause.NO_RUNTIME_INPUT: (
        "No runtime input",
        "These depend only on constants, and the NPU refuses a graph with no input. "
        "Compute them once in __init__ and keep the result in a buffer.",
    ),
    UNRECORDED: (
        "No reason recorded",
        "Control flow and arithmetic on sizes always run on the CPU. "
        "For other ops, call etnpu.install() before lowering: ExecuTorch's own partitioners record no reasons.",
    ),
    Cause.SKIPPED: ("Skipped", "You asked for these. Take them out of the skip sets to delegate them."),
    Cause.BOUNDARY: (
        "Conversion at a boundary",
        "These convert a value for a delegate or another CPU op, and go away with that boundary. "
        "At the model's inputs and outputs they are expected.",
    ),
}
_NO_BFLOAT16 = "QNN has no torch.bfloat16"
_FOR_BFLOAT16 = (
    "HTP runs bfloat16 ops in fp16 under etnpu.install(bfloat16_as_float16=True). "
    "etnpu.lower and the command line turn that on by default, and check the range on your samples."
)


@dataclass(frozen=True)
class CauseGroup:
    cause: str
    title: str
    advice: str
    sites: list[list[CpuOp]]  # Ops of one kind, source line and reason, as a repeated block makes them.

    @property
    def count(self) -> int:
        return sum(map(len, self.sites))


def by_cause(ops: Iterable[CpuOp]) -> list[CauseGroup]:
    sites: dict[str, dict[tuple, list[CpuOp]]] = defaultdict(lambda: defaultdict(list))
    for op in ops:
        sites[op.cause][op.op, op.source, op.detail].append(op)
    # A cause with no row above is still shown.
    texts = _CAUSES | {cause: (cause, "") for cause in sites if cause not in _CAUSES}
    if any(are_bfloat16 := [detail == _NO_BFLOAT16 for *_, detail in sites.get(Cause.DTYPE, ())]):
        title, advice = texts[Cause.DTYPE]
        texts[Cause.DTYPE] = title, _FOR_BFLOAT16 if all(are_bfloat16) else f"{advice} {_FOR_BFLOAT16}"
    return [
        CauseGroup(str(cause), title, advice, sorted(sites[cause].values(), key=len, reverse=True))
        for cause, (title, advice) in texts.items()
        if cause in sites
    ]
