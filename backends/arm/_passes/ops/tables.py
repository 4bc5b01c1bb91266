"""Functions that become a table. For 16-bit values, TOSA's has 513 entries and draws straight lines between them."""

from __future__ import annotations

import functools

import torch

from etnpu.backends.arm._passes.ops.registry import unfixable
from etnpu.backends.transforms.rewrite.rule import cpu
from etnpu.backends.transforms.rewrite.samples import between, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.kinds import Kind
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

_BELOW_STEPS = functools.partial(torch.arange, -8.01, 9)
_STEPS = aten.floor, aten.ceil, aten.round
_CODES_BETWEEN_ENTRIES = 128
# The largest error, as a share of the result's range. Norms and softmaxes hold the last two, and should stay whole.
_BEARABLE = {
    **dict.fromkeys((aten.log, aten.log1p, aten.log10, aten.atanh), 0.02),
    aten.reciprocal: 0.1,
    aten.rsqrt: 0.1,
}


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


def _reads_a_softmax_sum(op: Op) -> bool:
    """That is at least 1, which a symmetric encoding does not show."""
    for step in (aten.sum, aten.exp, aten.sub):
        op = op.source
        while op.is_(Kind.CONVERSION):
            op = op.source
        if not op.is_(step):
            return False
    return True


@unfixable(
    *_BEARABLE,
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
    was_seen = exact.abs() <= top  # Calibration met no operand that is closer to the pole.
    was_seen &= operands >= (1 if _reads_a_softmax_sum(op) else -torch.inf)
    return bool(((lines.flatten() - exact)[was_seen].abs() > _BEARABLE[function] * top).any())
