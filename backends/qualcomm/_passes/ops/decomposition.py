"""The last resort for an op that HTP lacks and no other rule has taken: PyTorch's own decomposition."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
from torch.fx import Node

from etnpu._compat.private.qualcomm import BUILDERS, HTP_ANNOTATORS
from etnpu._compat.private.torch import OpOverload, can_decompose, decomposition_table
from etnpu.backends.qualcomm._passes.ops.registry import RULES, rule
from etnpu.backends.qualcomm.cost.model import boundary_cycles, explained_cycles
from etnpu.backends.qualcomm.utils.target import Target, Trait
from etnpu.backends.transforms.rewrite.rule import Need, Stage, static_shapes
from etnpu.backends.transforms.rewrite.samples import integers, sample
from etnpu.backends.transforms.rewrite.tracing import Tracer, Untraceable
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind, is_op, kind_of, mutates
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import Reason
from etnpu.exir.graph.stored import Stored

logger = logging.getLogger(__name__)
aten = torch.ops.aten

MOST_ROUND_TRIPS = 16  # What the pieces may cost, in hand-offs of the op's tensors to the CPU and back.
_TYPES = {torch.float32, torch.float16, torch.int64, torch.int32, torch.bool}

# Stock's passes, or rules of a later stage, make ops of these that HTP has.
_LOWERED_LATER = {
    *(aten.acos, aten.addmm, aten.atan2, aten.diagonal, aten.div, aten.einsum, aten.expm1, aten.fill, aten.glu),
    *(aten.cosh, aten.sinh, aten.log10, aten.log1p, aten.log2, aten.max_pool3d, aten.pdist, aten.remainder),
    *(aten.roll, aten.select_scatter, aten.silu, aten.tan, aten.threshold, aten.triu, aten.trunc, aten.var),
    *(aten.pow, aten.masked_fill, aten.where, aten.add, aten.sub, aten.rsub, aten.mul, aten.floor_divide),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.logical_or, aten.logical_xor),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not, aten.__and__, aten.__or__, aten.__xor__),
}
# These compute nothing. Nor do copies and casts.
_IDLE = {
    aten.dropout,
    *(aten.zeros_like, aten.ones_like, aten.empty_like, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}
_PRODUCTS = Kind.MATMUL, aten.linear, aten.convolution
_UNBOUNDED = aten.div, aten.reciprocal, aten.rsqrt, aten.log, aten.log1p, aten.exp, aten.expm1, aten.pow, aten.tan


@functools.cache
def _is_native(overload: OpOverload) -> bool:
    is_listed = overload in HTP_ANNOTATORS or str(overload) in BUILDERS or overload in get_skip_decomp_table()
    is_idle = overload.overloadpacket in _IDLE or bool(kind_of(overload) & (Kind.COPY | Kind.CAST))
    return is_listed or is_idle or overload.overloadpacket in _LOWERED_LATER


def _decomposition(overload: Any) -> Callable[..., Any] | None:
    if overload.namespace == "prims":
        return getattr(overload, "impl_aten", None)
    return overload.decompose if can_decompose(overload) else decomposition_table.get(overload)


def _is_lacking(op: Op) -> bool:
    overload = op.aten
    if overload.namespace != "aten" or _is_native(overload) or not op.node.all_input_nodes:
        return False
    is_pure = not mutates(op.node) and torch.Tag.nondeterministic_seeded not in overload.tags
    return is_pure and isinstance(op.value, torch.Tensor) and _decomposition(overload) is not None


class _DownToHtp(Tracer):
    """Decomposes each piece until HTP has it, or a rule is for it."""

    def decomposition(self, piece: Node) -> Callable[..., Any] | None:
        op = Op(piece, self.op.stored)
        if any(tensor.dtype not in _TYPES or not tensor.numel() for tensor in op.tensors):
            raise Untraceable(f"HTP does not take the tensors of {op.aten}")
        rules = RULES.rules_for({Trait.HTP, Trait.QNN}, Target().options, Stage.ATEN).of(op)
        if _is_native(op.aten) or any(each.ops and each.applies(op) for each in rules):
            return None
        if (decomposition := _decomposition(op.aten)) is None:
            raise Untraceable(f"HTP lacks {op.aten}")
        return decomposition


def _is_sound(pieces: list[Node], stored: Stored) -> bool:
    """False if a value may be out of fp16's range, or be infinite and then selected away: no encoding holds it."""
    unbounded: set[Node] = set()
    for piece in pieces:
        constant = stored.tensor(piece) if piece.op == "get_attr" else None
        if constant is not None and constant.is_floating_point() and not constant.abs().max() <= FP16_MAX:
            return False
        reads_one = not unbounded.isdisjoint(piece.all_input_nodes)
        if reads_one and is_op(piece, aten.where, aten.masked_fill):
            return False
        if reads_one or (is_op(piece, *_UNBOUNDED) and piece.all_input_nodes[-1].op != "get_attr"):
            unbounded.add(piece)
    return True


def _is_cliff(op: Op, pieces: list[Node]) -> bool:
    """Products do not count, since the CPU would have to compute them too."""
    counted = (piece for piece in pieces if piece.op == "call_function" and not is_op(piece, *_PRODUCTS))
    return sum(map(explained_cycles, counted)) > MOST_ROUND_TRIPS * boundary_cycles(op.node, lambda _: False)


@rule(
    when=_is_lacking,
    needs=[
        static_shapes,
        Need("types that HTP has", lambda op: {tensor.dtype for tensor in op.tensors} <= _TYPES),
        Need("a model quantized with etnpu", lambda op: not any(Op(n).is_quantized for n in op.node.all_input_nodes)),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(lambda x, y: (torch.tensordot(x, y.t(), 1), x.kron(y), torch.trapezoid(x), x.diff()), (3, 4), (5, 4)),
        sample(lambda x, y: (torch.linalg.cross(x, y), F.relu6(x), x.deg2rad(), *x.aminmax(dim=1)), (4, 3), (4, 3)),
        sample(lambda i: (i.rot90(), i.count_nonzero(1)), integers(3, 4), modes="fp16"),
    ],
)
def own_decomposition(op: Op, build: Builder) -> Any:
    """Any other op that HTP lacks becomes PyTorch's own decomposition, before it is quantized.

    That is kept only if HTP has each piece, no piece is an infinity that is selected away, and the pieces cost less
    than 16 round trips to the CPU.
    """
    decomposition: Any = _decomposition(op.aten)
    try:
        result = _DownToHtp(op, build).run(decomposition, op.node.args, op.node.kwargs)
    except (Untraceable, RuntimeError) as error:  # torch's own complaints, such as a branch on a tensor's value.
        logger.debug("%s is not decomposed: %s", op.node.name, error)
        return None
    is_kept = not isinstance(result, Reason) and _is_sound(build.made, op.stored) and not _is_cliff(op, build.made)
    return result if is_kept else None
