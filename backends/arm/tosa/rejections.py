"""Turns what Arm's partitioner reports into the reason that each CPU node carries."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from executorch.backends.arm.constants import DQ_OPS, Q_OPS
from executorch.backends.arm.operator_support.tosa_profile_supported_op_lists import TOSA_PRO_FP_SupportList
from executorch.exir.backend.utils import WhyNoPartitionReporter
from executorch.exir.delegate import executorch_call_delegate
from torch.fx import Graph, Node

from etnpu._compat.private.exir import rejections_of
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason, is_pinned, record_reason
from etnpu.exir.partition import tuple_producer

INTERNAL_UINT8 = "TOSA allows uint8 only at the inputs and outputs of a delegate."
NO_COMPUTE = "It computes nothing, and would cost a delegate of its own."
WIRE = "It would only pass an input of the delegate to an output."
SPLIT_INDEX_CAST = "Its indices are also needed outside the delegate, which cannot return them."
SPLIT_TUPLE = "One of its results cannot leave the delegate."
_CONVERSION = "It converts between the float values of the CPU and the integers of a delegate."
_FLOAT_RESULT = "A CPU op reads its float result, and this target returns only integers."

_STOCK_UNSUPPORTED = "Not included in BaseTOSASupportList"
_OWN_CAUSES = dict.fromkeys((NO_COMPUTE, WIRE, SPLIT_INDEX_CAST, SPLIT_TUPLE), Cause.BOUNDARY)
# Stock's checks report free text. The first pattern that is found in it decides.
_CAUSES = {
    "Was first node in partition": Cause.BOUNDARY,
    r"dtype|quantized|\bu?int(8|16|32|64)\b|float|\bbool": Cause.DTYPE,
    r"rank|shape|symbolic|nonempty": Cause.SHAPE,
}


def record_reasons(
    graph: Graph, delegated: Collection[Node], reporter: WhyNoPartitionReporter, refused: Mapping[Node, Reason]
) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or is_pinned(node):
            continue
        op = tuple_producer(node) or node
        if node in delegated:
            if cpu_reason(node):  # from an earlier partitioner
                record_reason(node, None)
        elif op.target is not executorch_call_delegate:
            record_reason(node, refused.get(op) or reason_for(op, rejections_of(reporter).get(op)))


def reason_for(node: Node, message: str | None) -> Reason:
    if node.target in (*Q_OPS, *DQ_OPS):
        return Reason(Cause.BOUNDARY, _CONVERSION)
    if message is None:  # Stock de-tags a float output without a word.
        return Reason(Cause.BOUNDARY, _FLOAT_RESULT)
    if message.startswith(_STOCK_UNSUPPORTED):
        if node.target in TOSA_PRO_FP_SupportList:
            return Reason(Cause.DTYPE, "Arm's backend lowers this op in float only, unless the quantizer rewrites it.")
        return Reason(Cause.NO_BUILDER, "Arm's backend has no lowering of this op for the target's TOSA profile.")
    found = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, message, re.IGNORECASE))
    return Reason(_OWN_CAUSES.get(message) or next(found, Cause.REJECTED), message)
