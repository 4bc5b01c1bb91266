"""A `QnnQuantizer` that gives each op the format that is noted on it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu._compat.private.torch import is_erased
from etnpu.backends.qualcomm._passes.ops.cast import MEETS_FLOAT
from etnpu.backends.qualcomm._passes.ops.conv import IN_BLOCKS
from etnpu.backends.qualcomm._passes.ops.registry import rules_for
from etnpu.backends.qualcomm.quantizer.treatment import with_own_blocks
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.precision.formats import FLOAT, Format, format_of, set_format
from etnpu.backends.transforms.precision.scale_rules import is_layer
from etnpu.backends.transforms.precision.scaling import drop_if_unused
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.rule import RuleSet
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_tensor
from etnpu.exir.graph.provenance import set_note
from etnpu.exir.graph.stored import Stored

_BLOCK_RULES = "bias_beside_blocks", "linear_in_blocks"
_OF_BITS = {8: Format("8a8w"), 16: Format("16a8w")}


class PlannedQuantizer(QnnQuantizer):
    def __init__(self, soc: QcomChipset, scheme: str) -> None:
        super().__init__(soc_model=soc)
        self._default = Format(scheme)
        self._config = functools.cache(_config)

    def annotate(self, model: GraphModule) -> GraphModule:
        self._convert_between_formats(model)
        formats = {self._format(node) for node in model.graph.nodes} - {Format(FLOAT)}
        self.set_block_size_map({n.name: _block_shape(n, self._format(n).block_size) for n in _in_blocks(model)})
        self.set_submodule_qconfig_list([(functools.partial(self._has, each), self._config(each)) for each in formats])
        self.add_discard_nodes([node.name for node in model.graph.nodes if self._has(Format(FLOAT), node)])
        return super().annotate(model)

    def _get_quant_config(self, node: Node) -> Any:
        return with_own_blocks(super()._get_quant_config(node))

    def _format(self, node: Node) -> Format:
        return format_of(node, self._default)

    def _has(self, chosen: Format, node: Node) -> bool:
        return self._format(node) == chosen

    def _convert_between_formats(self, model: GraphModule) -> None:
        """Each conversion becomes an op, which no later pass can lose."""
        aliases = Aliases(model.graph)
        stored = Stored(model, is_written=aliases.writes)
        for node in list(model.graph.nodes):
            if not is_tensor(node) or dtype_of(node) != torch.float32 or stored.is_weight(node):
                continue
            readers: dict[int | None, list[Node]] = {}
            for user in node.users:
                if user.op == "call_function" and not aliases.is_written_from(node, user):
                    readers.setdefault(self._format(user).activation_bits, []).append(user)
            own = self._format(node).activation_bits
            if node.op != "call_function":
                own = max(readers, key=lambda bits: bits or 32, default=None)
            for bits, users in readers.items():
                if bits != own:
                    conversion = Builder(min(users))(torch.ops.aten.clone.default, node)
                    set_note(conversion, MEETS_FLOAT, None in (own, bits))
                    inputs = {node: self._activation(own)} if own else {}
                    conversion.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
                        inputs, self._activation(bits) if bits else None, _annotated=True
                    )
                    for user in users:
                        user.replace_input_with(node, conversion)

    def _activation(self, bits: int) -> Any:
        return self._config(_OF_BITS[bits]).quant_config.input_activation


def rewrite_blocks(model: GraphModule) -> None:
    """Applies the rules for layers in blocks, whose formats were not yet noted when the other rules ran."""
    weights = {node.all_input_nodes[1] for node in _in_blocks(model)}
    for node in _in_blocks(model):
        set_note(node, IN_BLOCKS, True)
    apply_rules(model, RuleSet([rule for rule in rules_for(Target()).rules if rule.name in _BLOCK_RULES]))
    for node in _in_blocks(model):
        if not is_layer(Op(node)):
            set_format(node, _OF_BITS[16])
    for weight in weights:
        if not is_erased(weight):
            drop_if_unused(weight)
    model.recompile()


def _in_blocks(model: GraphModule) -> list[Node]:
    return [
        node for node in model.graph.nodes if node.op == "call_function" and format_of(node, _OF_BITS[8]).block_size
    ]


def _config(chosen: Format) -> ModuleQConfig:
    # The default observer is a moving average, in which the first sample outweighs the next fifty.
    return ModuleQConfig(
        QuantDtype[f"use_{chosen.scheme}{'_block' if chosen.block_size else ''}"],
        is_conv_per_channel=True,
        is_linear_per_channel=True,
        act_observer=MinMaxObserver,
    )


def _block_shape(layer: Node, size: int) -> tuple[int, ...]:
    return 1, size, *[1] * (Op(layer.all_input_nodes[1]).rank - 2)
