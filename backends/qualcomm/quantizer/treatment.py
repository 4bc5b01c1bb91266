"""Quantizes the pieces of a rewritten op as the user asked for the op itself.

Discards, module configs, block sizes and recipes name ops and nodes of the user's graph. So each node's treatment
is decided before anything is rewritten, and its pieces find it through a note that they inherit.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from executorch.backends.qualcomm.quantizer.quant_recipe import QuantGranularity
from torch.fx import GraphModule, Node

from etnpu._compat.private.qualcomm import (
    default_strategy,
    pending_annotations,
    quant_config,
    set_strategy_matches,
    strategies_of,
    strategy_matches,
    submodule_config,
)
from etnpu.backends.qualcomm._passes.ops.conv import IN_BLOCKS
from etnpu.backends.transforms.rewrite.driver import fired_rules
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import get_note, origins, set_note

_TREATMENT = "etnpu_treatment"


@dataclasses.dataclass(frozen=True)
class Treatment:
    op: Any
    is_discarded: bool
    config: Any  # The ModuleQConfig.
    block_size: Any
    strategy: Any  # The recipe's, if there is a recipe.


class Treatments:
    def __init__(self, quantizer: Any, model: GraphModule, discarded_ops: set[Any]) -> None:
        self._all: list[Treatment] = []
        choices = quantizer.discard_nodes, quantizer.submodule_qconfig_list, quantizer.block_size_map, quantizer.recipe
        graphs = [module.graph for module in model.modules() if isinstance(module, GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes) if discarded_ops or any(choices) else ():
            if node.op == "call_function":
                self._decide(node, quantizer, node.name in quantizer.discard_nodes or node.target in discarded_ops)

    def config(self, quantizer: Any, node: Node) -> Any:
        """What `quantizer._get_quant_config` would say of `node`, if it were what it came from."""
        treatment = self._of(node)
        if treatment and treatment.is_discarded:
            return None
        if not treatment or not origins(node) or node.name in quantizer.block_size_map:
            return quant_config(quantizer, node)
        for_origin = copy.copy(quantizer)
        for_origin.default_quant_config, for_origin.submodule_qconfig_list = treatment.config, []
        for_origin.quant_ops = quantizer.supported_ops
        for_origin.block_size_map = {node.name: treatment.block_size} if node.target is treatment.op else {}
        if _is_linear_as_convolution(node):
            for_origin.block_size_map = {node.name: treatment.block_size and (*treatment.block_size, 1, 1)}
        return with_own_blocks(quant_config(for_origin, node))

    def tell_recipe(self, recipe: Any, model: GraphModule) -> None:
        for node in model.graph.nodes:
            if node.op == "call_function" and origins(node) and (treatment := self._of(node)):
                strategy = copy.copy(treatment.strategy)
                set_strategy_matches(strategy, bool)
                if node.target not in strategy.quant_config.op_axis_dict:
                    strategy.granularity = QuantGranularity.PER_TENSOR
                elif _is_linear_as_convolution(node):
                    given = strategy.extra_kwargs
                    strategy.extra_kwargs = {**given, "block_size": (*given["block_size"], 1, 1)}
                elif node.target is not treatment.op:
                    strategy.granularity = min(strategy.granularity, QuantGranularity.PER_CHANNEL)
                pending_annotations(recipe)[node] = (
                    with_own_blocks(strategy.get_quant_config(node)),
                    treatment.strategy,
                )

    def forget(self, model: GraphModule) -> None:
        for node in model.graph.nodes if self._all else ():
            set_note(node, _TREATMENT, None)

    def _of(self, node: Node) -> Treatment | None:
        index = get_note(node, _TREATMENT)
        return None if index is None else self._all[index]

    def _decide(self, node: Node, quantizer: Any, is_discarded: bool) -> None:
        block_size, strategy = quantizer.block_size_map.get(node.name), None
        if recipe := quantizer.recipe:
            # Of equal priorities, the latest wins.
            matching = (each for each in reversed(strategies_of(recipe)) if strategy_matches(each, node))
            strategy = max(matching, key=lambda each: each.priority, default=default_strategy(recipe))
        if strategy.granularity == QuantGranularity.PER_BLOCK if strategy else block_size:
            set_note(node, IN_BLOCKS, True)
        set_note(node, _TREATMENT, len(self._all))
        self._all.append(Treatment(node.target, is_discarded, submodule_config(quantizer, node), block_size, strategy))


def with_own_blocks(config: Any) -> Any:
    """Stock writes a layer's block shape into a config that all layers share, whatever the ranks of their weights."""
    return copy.deepcopy(config) if getattr(config, "block_size", None) else config


def _is_linear_as_convolution(node: Node) -> bool:
    return Op(node).name == "conv2d" and "linear_in_blocks" in fired_rules(node)
