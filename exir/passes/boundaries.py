"""Changes the form in which a lowered method takes a tensor or returns one.

The conversion goes into each delegate that touches the tensor, where its compiler cancels it against the one that
it had to make. Whatever else reads the tensor gets it converted back on the CPU.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import exir_ops, set_original_program
from etnpu.exir.backend.backend import Backend
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.encoding import FOLDED, Encoding
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import set_value, shape_of
from etnpu.exir.graph.reasons import Cause, Reason, record_reason
from etnpu.exir.graph.stored import set_user_result, user_inputs, user_results

TO_NHWC = (0, 2, 3, 1)
_PERMUTE = exir_ops.edge.aten.permute_copy.default
_VIEW, _CAST = exir_ops.edge.aten.view_copy.default, exir_ops.edge.aten._to_copy.default
_QUANTIZE = exir_ops.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = exir_ops.edge.quantized_decomposed.dequantize_per_tensor.default
_CODE_TYPES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32)
_CONVERSION = Reason(Cause.BOUNDARY, "converts an input or an output for an op on the CPU")


class BoundaryEditor:
    """Edits `program`, a copy that shares no delegate with the original. Its delegates must then be compiled again."""

    def __init__(self, program: ExportedProgram, backend_of: Callable[[str], Backend | None]) -> None:
        self.program, self._backend_of = copy_without_weights(program), backend_of
        self.delegates: list[LoweredBackendModule] = []
        self.has_edited_a_delegate = False
        for name, delegate in list(self.program.graph_module.named_children()):
            if isinstance(delegate, LoweredBackendModule):
                self.delegates.append(own := copy.copy(delegate))
                set_original_program(own, copy_without_weights(delegate.original_module))
                setattr(self.program.graph_module, name, own)

    def take_permuted(self, tensor: Node, order: Sequence[int]) -> None:
        old, readers = tensor.meta["val"], list(tensor.users)
        set_value(tensor, old.permute(order).contiguous())
        others = []
        for reader in readers:
            if is_quantize(reader) and reader.graph is self.program.graph:
                self.take_permuted(reader, order)
            elif reader.target is executorch_call_delegate:
                self.take_permuted(self.inside(reader, tensor), order)
                self.has_edited_a_delegate = True
            else:
                others.append(reader)
        if not others:
            return
        restored = self._read_through(
            tensor, others, _PERMUTE, (sorted(range(len(order)), key=order.__getitem__),), old
        )
        if tensor.graph is not self.program.graph:  # What the backend noted for the readers now belongs to the permute.
            restored.meta = {**tensor.meta, "val": old}
            tensor.meta = {key: value for key, value in tensor.meta.items() if key in ("val", FOLDED)}

    def take_codes(self, tensor: Node) -> Encoding | None:
        """Returns the encoding in which the input is now taken, or None if nothing quantizes it."""
        wanted = {reader: self.encoding_for(reader, tensor) for reader in tensor.users}
        encoding = next(filter(None, wanted.values()), None)
        if encoding is None:
            return None
        old, encoding, others = tensor.meta["val"], in_fewest_bits(encoding), []
        set_value(tensor, old.to(encoding.dtype))
        for reader, own in wanted.items():
            if own == encoding and reader.target is executorch_call_delegate:
                inner = self.inside(reader, tensor)
                set_value(inner, inner.meta["val"].to(encoding.dtype))
                self._read_through(inner, list(inner.users), _DEQUANTIZE, encoding.arguments, old)
                self._keep_codes(reader, inner)
            elif own == encoding and reader.meta["val"].dtype == encoding.dtype and not _is_output(reader):
                reader.replace_all_uses_with(tensor)
                reader.graph.erase_node(reader)
            else:
                others.append(reader)
        if others:
            self._read_through(tensor, others, _DEQUANTIZE, encoding.arguments, old)
        return encoding

    def return_codes(self) -> dict[int, Encoding]:
        """Returns the encoding of each output that is now quantized, by its position among the user's outputs."""
        outputs = user_results(self.program)
        results = {node: self.codes_of(node) for node in dict.fromkeys(outputs) if isinstance(node, Node)}
        encodings = {}
        for index, node in enumerate(outputs):
            if found := results.get(node):
                set_user_result(self.program, index, found[0])
                encodings[index] = found[1]
        for node in results:
            if is_dequantize(node) and not node.users:
                node.graph.erase_node(node)
        return encodings

    def finish(self) -> ExportedProgram:
        for program in (self.program, *(delegate.original_module for delegate in self.delegates)):
            program.graph_module.recompile()
        return self.program

    def take_half(self, tensor: Node) -> None:
        """Only delegates may read it."""
        old = tensor.meta["val"]
        set_value(tensor, old.half())
        for inner in (self.inside(reader, tensor) for reader in tensor.users):
            set_value(inner, inner.meta["val"].half())
            self._read_through(inner, list(inner.users), _CAST, (), old).kwargs = {"dtype": old.dtype}
        self.has_edited_a_delegate = True

    def return_half(self, result: Node) -> None:
        """`result` is one of a delegate's, as it is in `return_permuted`."""
        self._return_through(result, _CAST, (), result.meta["val"].half()).kwargs = {"dtype": torch.float16}

    def return_permuted(self, result: Node, shape: Sequence[int], order: Sequence[int]) -> None:
        value = result.meta["val"].contiguous().view(shape)
        steps = [(_VIEW, shape, value)] * (list(shape) != shape_of(result))
        for op, argument, new in (*steps, (_PERMUTE, order, value.permute(order).contiguous())):
            notes = self.source_of(result).meta
            node = self._return_through(result, op, (list(argument),), new)
            node.meta.update({FOLDED: notes[FOLDED]} if FOLDED in notes else {})

    def source_of(self, result: Node) -> Node:
        """The node inside a delegate that computes one of its results."""
        return user_results(self._delegate(result.all_input_nodes[0]).original_module)[cast(int, result.args[1])]

    def encoding_from(self, result: Node) -> Encoding | None:
        """The encoding whose codes `codes_of` would give."""
        if is_dequantize(result):
            return Encoding.of(result)
        if not is_delegate_result(result) or not result.meta["val"].is_floating_point():
            return None
        source = self.source_of(result)
        return self._folded_encoding(result.all_input_nodes[0], source, source.graph.output_node())

    def codes_of(self, result: Node) -> tuple[Node, Encoding] | None:
        if (encoding := self.encoding_from(result)) is None:
            return None
        if is_dequantize(result):
            return result.all_input_nodes[0], encoding
        encoding, source, old = in_fewest_bits(encoding), self.source_of(result), result.meta["val"]
        self._return_through(result, _QUANTIZE, encoding.arguments, old.to(encoding.dtype))
        self._keep_codes(result.all_input_nodes[0], source)
        if others := [reader for reader in result.users if reader.op != "output"]:
            self._read_through(result, others, _DEQUANTIZE, encoding.arguments, old)
        return result, encoding

    def _return_through(self, result: Node, op: Any, arguments: tuple, value: Any) -> Node:
        call, index = result.all_input_nodes[0], cast(int, result.args[1])
        node = self._read_through(self.source_of(result), [], op, arguments, value)
        set_user_result(self._delegate(call).original_module, index, node)
        set_value(result, value)
        set_value(call, [value if at == index else each for at, each in enumerate(call.meta["val"])])
        self.has_edited_a_delegate = True
        return node

    def encoding_for(self, reader: Node, tensor: Node) -> Encoding | None:
        if reader.target is executorch_call_delegate:
            return self._folded_encoding(reader, self.inside(reader, tensor))
        return Encoding.of(reader) if is_quantize(reader) else None

    def _folded_encoding(self, call: Node, inner: Node, reader: Node | None = None) -> Encoding | None:
        backend = self._backend_of(self._delegate(call).backend_id)
        return (backend.encoding(inner, reader) or backend.encoding(inner)) if backend else None

    def _keep_codes(self, call: Node, inner: Node) -> None:
        if backend := self._backend_of(self._delegate(call).backend_id):
            backend.keep_codes(inner)
        self.has_edited_a_delegate = True

    def _delegate(self, call: Node) -> LoweredBackendModule:
        return getattr(self.program.graph_module, str(call.all_input_nodes[0].target))

    def inside(self, call: Node, operand: Node) -> Node:
        return user_inputs(self._delegate(call).original_module)[call.args.index(operand) - 1]

    def _read_through(self, tensor: Node, readers: list[Node], op: Any, arguments: tuple, value: Any) -> Node:
        output = tensor.graph.output_node()
        node = Builder(output, before=min(readers, default=output)).known(value, op, tensor, *arguments)
        for reader in readers:
            reader.replace_input_with(tensor, node)
        if tensor.graph is self.program.graph:
            record_reason(node, _CONVERSION)
            for index, output in enumerate(user_results(self.program)):
                if output is node:
                    set_user_result(self.program, index, node)
        return node


def is_delegate_result(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target is executorch_call_delegate


def in_fewest_bits(encoding: Encoding) -> Encoding:
    """A quantizer may keep 16-bit codes in int32."""
    ranges = ((dtype, torch.iinfo(dtype)) for dtype in _CODE_TYPES)
    dtype = next(dtype for dtype, each in ranges if each.min <= encoding.lowest and encoding.highest <= each.max)
    return dataclasses.replace(encoding, dtype=dtype)


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)
