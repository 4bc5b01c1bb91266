"""Applies rules to a graph, and records which of them fired."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import has_side_effect

from etnpu._compat.private.torch import is_erased
from etnpu.backends.transforms.rewrite.rule import Rule, RuleSet
from etnpu.backends.transforms.strided.refresh_strides import refresh_strides
from etnpu.exir.graph.aliases import Aliases, stored_values
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.op import Op, is_tensor
from etnpu.exir.graph.provenance import get_note, set_note
from etnpu.exir.graph.reasons import Reason, is_pinned, pin_to_cpu
from etnpu.exir.graph.stored import Stored

logger = logging.getLogger("etnpu.rules")

_FIRED = "etnpu_fired_rules"
_TURNED_OFF = "etnpu_rules_turned_off"


def apply_rules(
    module: GraphModule, rules: RuleSet, stored: Stored | None = None, *, also_pinned: bool = False
) -> bool:
    """Gives each node to the first of its rules that takes it, and then does so with the pieces.

    No rule gets a node that it had a part in making, so this ends, and a second run changes nothing.
    Returns whether the graph changed.
    """
    return _Driver(module, rules, stored).run(also_pinned)


def refusal(op: Op, rules: RuleSet) -> Reason | None:
    """Why `op` must stay on the CPU, if it is a form that no fix has removed."""
    for rule in rules.of(op):
        if reason := rule.refusal(op, is_turned_off=rule.name in _turned_off(op.node)):
            log_firing(rule, op.node)
            return reason
    return None


def fixes(op: Op, rules: RuleSet, *, also_pinned: bool = False) -> Iterator[Rule]:
    """The rules whose fix is to be tried on `op`, in order."""
    candidates = rules.of(op)
    if not candidates or (is_pinned(op.node) and not also_pinned):
        return
    if any("val" not in n.meta for n in (op.node, *op.node.all_input_nodes)):
        return
    spent = {*fired_rules(op.node), *_turned_off(op.node)}
    yield from (rule for rule in candidates if rule.name not in spent and rule.applies(op))


def fired_rules(node: Node) -> list[str]:
    """The rules that made or changed `node`, the earliest first."""
    return get_note(node, _FIRED) or []


def without_rules(node: Node, *names: str) -> None:
    """Turns fixes off for `node` and what it decomposes into. Their fallbacks still hold."""
    set_note(node, _TURNED_OFF, [*_turned_off(node), *names])


def _turned_off(node: Node) -> list[str]:
    return get_note(node, _TURNED_OFF) or []


def log_firing(rule: Rule, node: Node) -> None:
    logger.debug("%s fired on %s", rule.name, node.name, extra={"rule": rule.name})


def hiding(
    module: GraphModule, rules: RuleSet, stock_pass: Any, stored: Stored | None = None
) -> contextlib.AbstractContextManager[None]:
    """For a block, hides the nodes that a rule hides from `stock_pass`."""
    hiders, nodes = rules.hiding_from(type(stock_pass)), []
    for node in module.graph.nodes:
        op = Op(node, stored)
        for rule in hiders.of(op):
            if rule.matches(op):
                log_firing(rule, node)
                nodes.append(node)
    return hidden(module, nodes)


@contextlib.contextmanager
def hidden(module: GraphModule, nodes: Iterable[Node]) -> Iterator[None]:
    """For a block, gives the nodes an op that no pass knows."""
    targets = {node: node.target for node in nodes}
    for node in targets:
        node.target = _hidden
    try:
        yield
    finally:
        for node, target in targets.items():
            node.target = target
        if targets:
            module.recompile()


@has_side_effect  # It may stand for a write, which the pass must not remove as dead code.
def _hidden(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("a hidden node was run before it got its op back")


class _Driver:
    def __init__(self, module: GraphModule, rules: RuleSet, stored: Stored | None) -> None:
        self.module, self.rules, self.stored = module, rules, stored or stored_values(module)
        self.aliases: Aliases | None = None
        self.restrided: list[Node] = []

    def run(self, also_pinned: bool) -> bool:
        waiting, changed = list(reversed(self.module.graph.nodes)), False
        while waiting:
            op = Op(waiting.pop(), self.stored)
            for rule in () if is_erased(op.node) else fixes(op, self.rules, also_pinned=also_pinned):
                if (pieces := self._try(rule, op)) is not None:
                    waiting += reversed(pieces)
                    changed = True
                    break
        if self.restrided:
            refresh_strides(self.module.graph, self.restrided, self.aliases)
        if changed:
            self.module.recompile()
        return changed

    def _try(self, rule: Rule, op: Op) -> list[Node] | None:
        """The nodes that the rule leaves in the place of `op`, or None if it declines."""
        node, build, result = op.node, Builder(op.node), None
        try:
            with build.encoded(op.encoding if rule.keeps_encoding else None):
                result = rule.fix and rule.fix(op, build)
        finally:
            if result is None or isinstance(result, Reason):
                build.discard()
        if result is None:
            return None
        log_firing(rule, node)
        if isinstance(result, Reason):
            pin_to_cpu(node, result)
            return []
        for old, new in () if build.is_edge else _replacements(node, result):
            if _strides(old) != _strides(new):
                self.aliases = self.aliases or Aliases(node.graph)
                self.restrided.append(new)
        fired, operands = [*fired_rules(node), rule.name], node.all_input_nodes
        build.replace_with(result)
        erase_unused(node.graph, operands)
        pieces = [*build.made, node] if result is node else build.made
        for piece in pieces:
            set_note(piece, _FIRED, fired)
        if node in self.restrided and isinstance(result, Node):
            self.restrided.append(result)
        return pieces


def _replacements(node: Node, result: Any) -> list[tuple[Node, Node]]:
    """Each tensor that `node` gives, with the one that takes its place."""
    if isinstance(result, Node):
        return [(node, result)] if is_tensor(node) else []
    return [(item, result[item.args[1]]) for item in node.users if item.users]


def _strides(node: Node) -> str:
    return str(node.meta["val"].stride())  # Comparing symbolic strides would add guards.
