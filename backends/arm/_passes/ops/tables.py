"""Functions that become a table. For 16-bit values, TOSA's has 513 entries and draws straight lines between them."""

from __future__ import annotations

import functools

import torch

from etnpu.backends.arm._passes.ops.registry import unfixable
from etnpu.backends.transforms.precision.poles import WITH_POLES, seen_operands
from etnpu.backends.transforms.rewrite.rule import cpu
from etnpu.backends.transforms.rewrite.samples import between, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_BELOW_STEPS = functools.partial(torch.arange, -8.01, 9)
_STEPS = aten.floor, aten.ceil, aten.round
_CODES_BETWEEN_ENTRIES = 128
_BEARABLE = 0.02  # The largest error, as a share of the largest result.


def _reads_16_bits(op: Op) -> bool:
    return bool(op.encoding and op.source.encoding and op.source.encoding.bits == 16)


@unfixable(
    *_STEPS,
    aten.remainder.Scalar,
    otherwise=cpu("a 16-bit table makes a slope of each step"),
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda x: x - x.floor(), _BELOW_STEPS, modes="u85", scheme="16a8w", whole=False)],
)
def steps_in_16_bits(op: Op) -> bool:
    """Near each step, a 16-bit table gives values between the two that are possible."""
    return _reads_16_bits(op)


def _is_rounded(op: Op) -> bool:
    """As a quotient is in `//` and `%`, where the least error can make a whole step."""
    readers = map(Op, op.node.users)
    return any(each.is_(*_STEPS) or (each.is_(aten.mul, Kind.CONVERSION) and _is_rounded(each)) for each in readers)


@unfixable(
    *WITH_POLES,
    otherwise=cpu("a 16-bit table is too coarse near this function's pole"),
    why=MISSING_FORM.wrong_values,
    samples=[sample(lambda x: x.exp().log(), between(-6, 3, 512), modes="u85", scheme="16a8w", whole=False)],
)
def pole_in_16_bits(op: Op) -> bool:
    """A 16-bit table cannot follow a logarithm or a reciprocal whose operand comes close to its pole."""
    source, result = op.source.encoding, op.encoding
    if not (source and result and _reads_16_bits(op)):
        return False
    if op.is_(aten.reciprocal) and _is_rounded(op):
        return True
    function, top = op.aten.overloadpacket, max(map(abs, result.range))
    operands = source.decode(torch.arange(-(2**15), 2**15 + 1))
    exact = function(operands)
    entries = result.round(exact[::_CODES_BETWEEN_ENTRIES].nan_to_num(0.0))
    lines = torch.nn.functional.interpolate(entries[None, None], len(exact), mode="linear", align_corners=True)
    low, high = seen_operands(op.node)
    was_seen = (low <= operands) & (operands <= high) & (exact.abs() <= top)
    errors, sizes = (each.abs().where(was_seen, 0) for each in (lines.flatten() - exact, exact))
    return bool(errors.max() > _BEARABLE * sizes.max())
