"""Casts between floats, quantized values, integers and masks."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.integer import is_nonzero
from etnpu.backends.qualcomm._passes.ops.registry import QNN_2_51_FAULT, rule
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Trait
from etnpu.backends.transforms.rewrite.rule import Stage, cpu, floats
from etnpu.backends.transforms.rewrite.samples import distinct, integers, masks, positions, sample
from etnpu.backends.transforms.rewrite.types import truncated
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import CASTS, Op, is_integer
from etnpu.exir.graph.provenance import get_note

aten = torch.ops.aten

MEETS_FLOAT = "etnpu_meets_float"  # The note on a clone between quantized ops and those that are kept in float.
_FINE_IN_FP16 = 64  # Up to here, fp16 holds a value to 1/64.


@rule(
    *CASTS,
    when=lambda op: op.dtype == torch.bool != op.source.dtype,
    at=Stage.EDGE,
    on=Trait.QNN,
    otherwise=cpu("HTP's cast to bool loses the negative numbers"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[
        sample(lambda i: i.bool(), integers(16, low=-2, high=3), modes="fp16"),
        sample(lambda x: torch.zeros(8, dtype=torch.bool).copy_(x.relu()), distinct(8), modes="16a8w"),
    ],
)
def cast_to_mask(op: Op, build: Builder) -> Node:
    """HTP's cast loses the negative numbers. They are compared with zero."""
    if encoding := op.source.encoding:
        zero = build.encode(build(aten.full.default, [1] * op.rank, 0, dtype=op.source.dtype), encoding)
        return build(aten.ne.Tensor, op["self"], zero)
    return is_nonzero(build, op["self"])


def _may_round(op: Op) -> bool:
    source = op.source
    if not (is_integer(op.dtype) and source.is_float) or source.is_(aten.floor, aten.ceil, aten.round):
        return False
    # Only between the graph's ends HTP truncates, and it does so without a step through fp16.
    is_between_ends = source.node.op == "placeholder" and all(user.op == "output" for user in op.node.users)
    return not (is_between_ends and (source.dtype, op.dtype) == (torch.float32, torch.int32))


@rule(
    *CASTS,
    when=_may_round,
    needs=[floats],
    at=Stage.EDGE,
    on=Trait.QNN,
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (x * 3).long(), distinct(16), modes="fp16")],
)
def float_to_integer(op: Op, build: Builder) -> Node:
    """HTP's cast rounds to nearest. The fraction is dropped first."""
    return build.update(self=truncated(build, op["self"]))


@rule(
    *CASTS,
    when=lambda op: op.is_quantized and not op.source.is_quantized,
    at=Stage.BUILD,
    on=Trait.QNN,
    otherwise=cpu("HTP's cast takes the values for quantized codes"),
    why=QNN_2_51_FAULT.refusal,
    samples=[sample(lambda i, x: (i.float() * x, (i > 0).float().exp()), integers(8), (8,), modes="8a8w 16a8w")],
)
def cast_to_quantized(op: Op, qnn: OpSequence) -> Any:
    """HTP's cast takes the values for quantized codes. They are quantized, and integers go through float."""
    values = qnn.tensor(op["self"])
    if op.source.dtype in (torch.int64, torch.bool):  # HTP casts these only to int32.
        values = qnn.step(qnn_ops.OpCast, values, dtype=torch.int32)
    return qnn.quantized(values if op.source.is_float else qnn.step(qnn_ops.OpCast, values))


@rule(
    *CASTS,
    when=lambda op: op.source.is_quantized and op.dtype in (torch.float16, torch.float32) and not op.is_quantized,
    at=Stage.BUILD,
    on=Trait.FP16,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: x.tanh().half(), (8,), modes="8a8w 16a8w")],
)
def quantized_to_float(op: Op, qnn: OpSequence) -> Any:
    """HTP's cast takes no codes. They are dequantized."""
    return qnn.add(qnn_ops.OpDequantize, [qnn.tensor(op["self"])], qnn.result())


@rule(
    *CASTS,
    when=lambda op: (op.source.dtype, op.dtype) == (torch.bool, torch.int64),
    at=Stage.BUILD,
    on=Trait.QNN,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda m: m.long(), masks(8), modes="fp16")],
)
def mask_to_int64(op: Op, qnn: OpSequence) -> Any:
    """HTP casts to int64 only from int32."""
    return qnn.add(qnn_ops.OpCast, [qnn.step(qnn_ops.OpCast, qnn.tensor(op["self"]), dtype=torch.int32)], qnn.result())


def _casts_codes_to_integer(op: Op) -> bool:
    """HTP refuses 16 bits, so the CPU casts those of them that fp16 would round too coarsely."""
    source = op.source.encoding
    fits = source and (source.bits <= 8 or max(map(abs, source.range)) <= _FINE_IN_FP16)
    return bool(fits) and is_integer(op.dtype) and not op.is_quantized


@rule(
    *CASTS,
    when=_casts_codes_to_integer,
    at=Stage.BUILD,
    on=Trait.QNN,
    otherwise=cpu("HTP's cast rounds to nearest"),
    why=QNN_2_51_FAULT.wrong_values,
    samples=[sample(lambda x: (x.long(), x.round().int(), x.int() * 1.0 + x), distinct(2, 3, 4), modes="8a8w 16a8w")],
)
def quantized_to_integer(op: Op, qnn: OpSequence) -> Any:
    """HTP's cast of quantized values rounds to nearest. The fraction is dropped in fp16."""
    real, encoding = qnn.dequantized(op["self"]), op.source.encoding
    # Quantizing can leave a whole number up to half a step short, and that must not cost it one.
    slack = qnn.number(min(encoding.scale if encoding else 0.0, 1.0) / 2)
    size = qnn.step(qnn_ops.OpElementWiseAdd, qnn.step(qnn_ops.OpElementWiseAbs, real), slack)
    size = qnn.step(qnn_ops.OpElementWiseFloor, size)
    whole = qnn.step(qnn_ops.OpElementWiseMultiply, size, qnn.step(qnn_ops.OpElementWiseSign, real))
    if op.dtype != torch.int32:
        whole = qnn.step(qnn_ops.OpCast, whole, dtype=torch.int32)
    return qnn.add(qnn_ops.OpCast, [whole], qnn.result())


@rule(
    *CASTS,
    when=lambda op: (
        op.dtype == torch.int32 and op.source.is_(aten.view_copy) and op.source.source.is_(aten.argmax, aten.argmin)
    ),
    at=Stage.ENCODED,
    why=MISSING_FORM.refusal,
    samples=[sample(lambda x: x.view(3, 2, 2, 2, 2).max(0).indices + 1, distinct(48), modes="fp16")],
)
def view_of_int64(op: Op, build: Builder) -> Node:
    """Folding the dims of an `argmax` leaves a view of its int64 result, which HTP lacks. The cast goes first."""
    return build.reshape(build.again(self=op.source["self"]), op.shape)


def _converts(clone: Op) -> bool:
    source = clone.source
    if get_note(clone.node, MEETS_FLOAT):
        return True
    return is_dequantize(source.node) and all(
        is_quantize(user) and Encoding.of(user) != source.encoding for user in clone.node.users
    )


@rule(
    torch.ops.dim_order_ops._clone_dim_order,
    aten.clone,
    when=_converts,
    at=Stage.EDGE,
    on=Trait.QNN,
    why=STOCK_BUG.refusal,
    samples=[
        sample(
            lambda x, i: ((y := x.tanh()).scatter(1, i, 30.0) / 30, y * 2),
            (3, 4),
            positions(3, 1, below=4),
            modes="16a8w",
        ),
        sample(
            lambda x: (x.tanh() + torch.eye(4) * 100).clamp(-2, 2).sin(),
            (4, 4),
            modes="8a8w",
            keep_float=["add", "clamp"],
            tolerance=0.02,
        ),
    ],
)
def clone_between_encodings(op: Op, build: Builder) -> Node:
    """Stock drops the clone, and converts for one of its readers only. It becomes a cast, as next to a float op."""
    return build(aten._to_copy.default, op["self"])
