"""The passes through which the registry's rules reach a graph."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.qualcomm import stock
from etnpu.backends.qualcomm._passes.ops import RULES, rules_for
from etnpu.backends.qualcomm.utils.target import Target, Trait
from etnpu.backends.transforms.folding.fold_constants import FoldConstants
from etnpu.backends.transforms.rewrite.driver import apply_rules, hidden, hiding
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.strided.functionalize import Functionalize
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.reasons import is_pinned


class ApplyRules(PassBase):
    stage: ClassVar[Stage]

    def __init__(self, edge_program: ExportedProgram | None = None, target: Target | None = None) -> None:
        self.edge_program, self.target = edge_program, target or Target()

    def call(self, graph_module: GraphModule) -> PassResult:
        rules = rules_for(self.target, self.stage)
        return PassResult(
            graph_module, apply_rules(graph_module, rules, stored_values(graph_module, self.edge_program))
        )


class AnnotationRules(ApplyRules):
    stage = Stage.ANNOTATION


class ExportRules(ApplyRules):
    stage = Stage.EXPORT


class EdgeRules(ApplyRules):
    stage = Stage.EDGE


class EncodedRules(ApplyRules):
    stage = Stage.ENCODED


class DelegateRules(ApplyRules):
    stage = Stage.DELEGATE


class LaidOutRules(ApplyRules):
    stage = Stage.LAID_OUT


class FunctionalizeForRules(Functionalize):
    def __init__(self, target: Target) -> None:
        super().__init__(rules_for(target, Stage.EXPORT).names)


class FoldWeights(FoldConstants):
    """Before a quantizer, which would otherwise quantize each step of a weight's preparation."""

    def __init__(self, target: Target) -> None:
        super().__init__(target=target, parameters=Trait.FINAL_WEIGHTS in target.traits)


# These divide integers as floats. Rules keep that from the NPU, and no rule sees an op that is pinned to the CPU.
_THROUGH_FLOATS = stock.DecomposeRemainder, stock.DecomposeDivMode


@functools.cache
def with_hidden_forms(stock_pass: Any) -> type:
    """The pass, or if a rule hides a form from it, a subclass that does not see that form."""
    spares_pinned = issubclass(stock_pass, _THROUGH_FLOATS)
    if not spares_pinned and not any(
        issubclass(stock_pass, rule.otherwise.hidden_from) for rule in RULES.rules.values()
    ):
        return stock_pass

    def call(self: Any, graph_module: GraphModule) -> Any:
        stored = stored_values(graph_module, getattr(self, "edge_program", None))
        pinned = [node for node in graph_module.graph.nodes if spares_pinned and is_pinned(node)]
        with hiding(graph_module, rules_for(Target()), self, stored), hidden(graph_module, pinned):
            return stock_pass.call(self, graph_module)

    return type(stock_pass.__name__, (stock_pass,), {"call": call})
