"""Turns the weights that torchao's `quantize_` has packed into plain tensors with the same values.

An NPU has no scales that are found at run time. So where a layer would round its input by one, it does not round.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.torch import unset_fake_temporarily
from etnpu._errors import InputError
from etnpu.backends.transforms.folding.fold_constants import FOLDED
from etnpu.backends.transforms.folding.fold_methods import remove_inputs
from etnpu.backends.transforms.folding.lift_folded_constants import lift_folded_constants
from etnpu.backends.transforms.precision.scaling import drop_if_unused
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.op import Op, dtype_of
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import Stored
from etnpu.exir.state.buffers import note_conversion

_ACCESS = "access_subclass_inner_tensor"
_WAY_OUT = "Quantize it with IntxWeightOnlyConfig or Int8DynamicActivationIntxWeightConfig, or use the float model."
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_FORMATS = "IntxUnpackedToInt8Tensor", "Int8Tensor", "Float8Tensor"


class UnpackCheckpoint(PassBase):
    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        stored = stored_values(graph_module, self.edge_program)
        if not (packed := packed_weights(graph_module, stored)):
            return PassResult(graph_module, False)
        _drop_dynamic_rounding(graph_module)
        _fold(graph_module, packed)
        if self.edge_program:
            lift_folded_constants(self.edge_program)
            remove_inputs(self.edge_program, list(packed))
        else:
            for node in packed:
                drop_if_unused(node)
        graph_module.recompile()
        return PassResult(graph_module, True)


def packed_weights(module: GraphModule, stored: Stored) -> dict[Node, Tensor]:
    tensors = {node: stored.tensor(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")}
    return {node: tensor for node, tensor in tensors.items() if tensor is not None and is_packed(tensor)}


def is_packed(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def unpacked(tensor: Any, name: str) -> Tensor:
    """In float32."""
    _check_format(tensor, name)
    if getattr(tensor, "act_pre_scale", None) is not None:
        raise InputError(f"The weight {name} scales its layer's input, as AWQ does. {_WAY_OUT}")
    if hasattr(tensor, "target_dtype"):  # The one that ExecuTorch's checkpoints have.
        return torch.ops.torchao.dequantize_affine(
            tensor.qdata, tensor.block_size, tensor.scale.float(), tensor.zero_point, torch.int8
        )
    return tensor.dequantize(torch.float32)


def _check_format(tensor: Tensor, name: str) -> None:
    if type(tensor).__name__ not in _FORMATS:
        raise InputError(f"The weight {name} is a {type(tensor).__name__}, which etnpu cannot read. {_WAY_OUT}")


def _drop_dynamic_rounding(module: GraphModule) -> None:
    for restore in module.graph.find_nodes(op="call_function", target=torch.ops.torchao.dequantize_affine.default):
        codes = Op(restore).source
        is_pair = codes.is_(torch.ops.torchao.quantize_affine) and codes["scale"] is Op(restore)["scale"]
        if is_pair and codes["scale"].target is operator.getitem and Op(restore).dtype == codes.source.dtype:
            restore.replace_all_uses_with(codes["input"])
            erase_unused(module.graph, [restore])


@torch.no_grad()
def _fold(module: GraphModule, packed: Mapping[Node, Tensor]) -> None:
    for node, tensor in packed.items():
        _check_format(tensor, node.name)
    values: dict[Node, Any] = dict(packed)
    sources = {node: getattr(tensor, "qdata", tensor) for node, tensor in packed.items()}
    for node in list(module.graph.nodes):
        if not (known := [each for each in node.all_input_nodes if each in values]) or node.op == "output":
            continue
        if Op(node).is_(torch.ops.aten._assert_tensor_metadata):
            module.graph.erase_node(node)
        elif len(known) == len(node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with unset_fake_temporarily():
                values[node] = (getattr if _ACCESS in str(node.target) else node.target)(*args, **kwargs)
            sources[node] = max((sources[each] for each in known), key=torch.numel)
        elif "mm" in Op(node).name and not all(values[each].dtype in _FLOATS for each in known):
            raise InputError(f"{describe(node)} multiplies integers with scales that are found at run time. {_WAY_OUT}")
    for node in [node for node in values if any(user not in values for user in node.users)]:
        with unset_fake_temporarily():
            tensor = unpacked(values[node], node.name).to(dtype_of(node)) if node in packed else values[node]
            tensor = tensor.detach().contiguous()
        if tensor.shape == sources[node].shape and dtype_of(node).is_floating_point:
            note_conversion(sources[node], tensor)  # Methods still share it.
        constant = Builder(node, before=min(node.users)).constant(tensor, "unpacked")
        constant.meta[FOLDED] = True
        node.replace_all_uses_with(constant, lambda user: user not in values)
    for node in reversed([node for node in values if node not in packed]):
        module.graph.erase_node(node)
