"""`apply_rules` by op name, for a pass of your own. etnpu's rules are in a registry: see `rewrite/rule.py`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from etnpu.backends.transforms.rewrite import driver
from etnpu.backends.transforms.rewrite.builder import Builder as DialectEmitter
from etnpu.backends.transforms.rewrite.rule import Rule, RuleSet, Stage, as_usual

__all__ = ["DialectEmitter", "apply_rules"]

Rewrite = Callable[[Node, DialectEmitter], Any]


def apply_rules(module: GraphModule, *stages: Mapping[str, Rewrite]) -> bool:
    changed = [driver.apply_rules(module, RuleSet([_rule(*item) for item in stage.items()])) for stage in stages]
    return any(changed)


def _rule(name: str, rewrite: Rewrite) -> Rule:
    return Rule(
        f"{name}:{getattr(rewrite, '__qualname__', '')}",
        ops=(),
        when=lambda op: op.name == name,
        needs=(),
        fix=lambda op, build: rewrite(op.node, build),
        otherwise=as_usual(),
        at=Stage.ATEN | Stage.EDGE,
        on=None,
        samples=(),
        keeps_encoding=False,
        text="",
        family="",
    )
