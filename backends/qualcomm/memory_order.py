"""Converts the channels-last and transposed tensors that enter and leave a QNN delegate.

QNN's runtime takes a tensor's memory as contiguous, whatever its dim order, and so computes on shuffled values.
"""

from __future__ import annotations

from typing import Any

from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.torch import renaming_outputs
from etnpu.backends.transforms.cpu.rules import is_permuted
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.reasons import Cause, Reason, record_reason
from etnpu.exir.graph.stored import set_user_result, user_results

_CONVERSION = Reason(Cause.BOUNDARY, "QNN takes and returns only contiguous tensors")
_CHANNELS_LAST = (0, 2, 3, 1)


def make_boundaries_contiguous(program: ExportedProgram) -> None:
    """Edits a lowered program, whose own inputs keep their dim order. So do its outputs, if they are channels-last."""
    changed = False
    for call in program.graph.find_nodes(op="call_function", target=executorch_call_delegate):
        delegate = getattr(program.graph_module, call.args[0].target)
        if delegate.backend_id != "QnnBackend":
            continue
        for source in filter(_is_permuted, call.all_input_nodes):
            call.replace_input_with(source, _reordered(source, before=call))
            changed = True
        for result in list(filter(_is_permuted, call.users)):
            _convert_result(program, result, delegate.original_module)
            changed = True
    if changed:
        program.graph_module.recompile()


def _convert_result(program: ExportedProgram, result: Any, inner: ExportedProgram) -> None:
    """Serialization learns the order of a delegate's result by tracing `inner`, so that has to tell the truth."""
    call, index = result.args
    set_user_result(inner, index, _reordered(user_results(inner)[index], before=inner.graph.output_node()))
    inner.graph_module.recompile()

    if result.meta["val"].dim_order() == _CHANNELS_LAST:  # The CPU kernel can make no other permuted order.
        restored = _reordered(result, before=result.next, order=_CHANNELS_LAST)
        with renaming_outputs(program):
            result.replace_all_uses_with(restored, lambda user: user is not restored)
    result.meta["val"] = result.meta["val"].contiguous()
    call.meta["val"] = [result.meta["val"] if i == index else value for i, value in enumerate(call.meta["val"])]


def _is_permuted(node: Node) -> bool:
    return is_permuted(node.meta.get("val"))


def _reordered(source: Node, *, before: Node, order: tuple[int, ...] | None = None) -> Node:
    """A copy in the dim order `order`, which by default is the contiguous one."""
    value = source.meta["val"]
    build, copy = Builder(source.graph.output_node(), before=before), exir_ops.edge.dim_order_ops._to_dim_order_copy
    dims = list(order or range(value.dim()))
    node = build.known(value if order else value.contiguous(), copy.default, source, dim_order=dims)
    record_reason(node, _CONVERSION)
    return node
