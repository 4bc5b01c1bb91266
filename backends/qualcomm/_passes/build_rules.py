"""Lets the rules of the build stage stand in for ExecuTorch's builders."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from etnpu._compat.private.qualcomm import BUILDERS
from etnpu.backends.qualcomm._passes.ops import RULES, rules_for
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.rewrite.driver import fixes, log_firing
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.exir.graph.op import Op


def ops_built_by_rules() -> list[str]:
    """As keys of ExecuTorch's table of builders."""
    names = {str(op) for rule in RULES.rules.values() if rule.at & Stage.BUILD for op in rule.overloads}
    return sorted(names & BUILDERS.keys())


def trying_rules_first(builder: Any) -> type:
    class ByRules(builder):
        def define_node(self, node: Node, nodes_to_wrappers: dict) -> Any:
            op, target = Op(node), Target.attached_to(self.edge_program.graph_module)
            for rule in fixes(op, rules_for(target, Stage.BUILD)):
                sequence = OpSequence(self, node, nodes_to_wrappers)
                if rule.fix and rule.fix(op, sequence) is not None:
                    log_firing(rule, node)
                    return sequence.ops
            return super().define_node(node, nodes_to_wrappers)

    return ByRules
