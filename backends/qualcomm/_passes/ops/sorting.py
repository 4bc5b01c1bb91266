"""Sorts, as HTP's TopK: along the last dim, and with equal values in no known order."""

from __future__ import annotations

import torch
from torch import Tensor

from etnpu.backends.qualcomm._passes.ops.registry import rule, unfixable
from etnpu.backends.transforms.ops.frames import from_rows, rows
from etnpu.backends.transforms.rewrite.rule import cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import distinct, integers, sample
from etnpu.backends.transforms.rewrite.tracing import formula
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import Cause, Reason
from etnpu.exir.passes.cpu_ordering import ALWAYS_STABLE

aten = torch.ops.aten

LONGEST_STABLE = 4096  # A run's number and a position then fit 24 bits together.


def _is_along_last(op: Op) -> bool:
    return 0 < op.rank <= 4 and op["dim"] % op.rank == op.rank - 1


@rule(
    aten.sort.default,
    aten.sort.stable,
    when=lambda op: op.uses(1) or "stable" in op or op.dtype == torch.bool or not _is_along_last(op),
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x: (*x.sort(0), x.sort(1, True).values), distinct(3, 4, 2), modes="fp16 16a8w 8a8w"),
        sample(lambda i: (*i.sort(stable=True), *(i > 0)[:, :16].sort(1, True)), integers(2, 40), modes="fp16"),
    ],
)
@formula
def stable_sort(x: Tensor, dim: int, descending: bool, op: Op, stable: bool | None = None) -> list[Tensor] | Reason:
    """The dim is moved last. A second sort orders the indices of equal values, for a stable one of up to 4,096."""
    lines = rows(x.int() if x.dtype == torch.bool else x, dim)
    (values, order), size = lines.sort(-1, descending), lines.shape[1]
    if size > LONGEST_STABLE and stable and op.uses(1):
        return Reason(Cause.SIZE_LIMIT, f"HTP sorts at most {LONGEST_STABLE:,} elements stably")
    if 1 < size <= (LONGEST_STABLE if stable else ALWAYS_STABLE):
        steps = (values[:, 1:] != values[:, :-1]).int()
        runs = torch.cat([steps.new_zeros(len(steps), 1), steps], 1).cumsum(1, dtype=torch.int32) * size
        order = (runs + order.int()).sort(-1).values - runs
    return [from_rows(values, x, dim), from_rows(order, x, dim)]


@rule(
    aten.topk,
    when=lambda op: not _is_along_last(op) and (op.dtype.is_floating_point or not op.uses(1)),
    needs=[static_shapes],
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: (*x.topk(2, 0), x.topk(3, 1, False).values), distinct(3, 4, 2), tolerance=0.02)],
)
@formula
def topk_along_any_dim(x: Tensor, k: int, dim: int, largest: bool) -> list[Tensor]:
    """The dim is moved last."""
    return [from_rows(each, x, dim) for each in rows(x, dim).topk(k, -1, largest)]


@unfixable(
    aten.topk,
    otherwise=cpu("HTP chooses among equal integers otherwise than PyTorch: use a stable sort", Cause.DTYPE),
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda i: i.topk(3), integers(4, 40, low=0, high=3), modes="fp16", whole=False)],
)
def topk_of_integers(op: Op) -> bool:
    """Among integers ties are common, and HTP gives other indices for them."""
    return not op.dtype.is_floating_point and op.uses(1)
