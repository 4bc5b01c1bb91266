"""Scales a tensor and leaves the model's result as it is, by folding the factor into the weights around it.

The factor spreads through the ops that commute with it, until weights or norms absorb it. A heuristic picks the
tensors that it spreads to. The result never depends on that: wherever an op gets an operand in another scale than
`scale_rules.needs` asks for, a multiplication makes up the difference.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etnpu.backends.transforms.precision import scale_rules as rules
from etnpu.backends.transforms.precision.scale_rules import UNSCALED, Place, is_scaled
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, is_tensor, same_shape
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Edit:
    """An operand of `reader` that must be multiplied by 2 ** `scale`."""

    reader: Node
    place: Place
    operand: Any
    scale: Tensor
    is_free: bool  # A weight or a number is changed. Any other operand needs a multiplication at run time.


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A plan. `scales` holds the base-2 logarithm of the factor of each tensor that changes."""

    scales: dict[Node, Tensor]
    edits: list[Edit]

    @property
    def multiplications(self) -> list[Edit]:
        return [edit for edit in self.edits if not edit.is_free]

    def times(self, power: float) -> Scaling:
        """The same plan, with every factor raised to `power`."""
        scales = {node: scale * power for node, scale in self.scales.items()}
        return Scaling(scales, [dataclasses.replace(edit, scale=edit.scale * power) for edit in self.edits])


class Scaler:
    """Plans and applies scalings in a module whose weights are attributes. It never writes to a weight's tensor."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self._aliases = module, Aliases(module.graph)
        self.stored = Stored(module, is_written=self._aliases.writes)

    def op(self, node: Node) -> Op:
        return Op(node, self.stored)

    def plan(self, node: Node, scale: Tensor | float, *, only_free: bool = False) -> Scaling | None:
        """How to multiply `node` by 2 ** `scale`. None if its op cannot, or with `only_free`, if that adds an op."""
        spread = _Spread(self, only_free)
        if not spread.run(node, rules.compact(torch.as_tensor(scale, dtype=torch.float64))):
            return None
        scaling = Scaling(spread.scales, list(spread.edits()))
        if any(only_free or not is_tensor(edit.operand) for edit in scaling.multiplications):
            return None
        return scaling

    def apply(self, scaling: Scaling) -> None:
        """The caller recompiles the module."""
        made: dict[Node, list[tuple[Tensor, Node]]] = {}
        for edit in sorted(scaling.edits, key=lambda edit: edit.reader):
            if isinstance(edit.operand, Node):
                earlier = made.setdefault(edit.operand, [])
                value: Any = next((node for scale, node in earlier if not is_scaled(scale - edit.scale)), None)
                if value is None:
                    value = self._scaled(edit)
                    if not self.is_overwritten(edit.operand):
                        earlier.append((edit.scale, value))
            else:
                value = edit.operand * 2 ** float(edit.scale.max())
            _replace_operand(edit, value)
        for operand in made:
            drop_if_unused(operand)

    def insert_factor(self, layers: Sequence[Node]) -> Node:
        """Multiplies the input of these layers by one. The product can take any scale."""
        first = min(layers)
        build = Builder(first)
        product = build(aten.mul.Tensor, first.args[0], build.constant(torch.ones(()), "factor"))
        for layer in layers:
            layer.update_arg(0, product)
        return product

    def is_overwritten(self, node: Node) -> bool:
        """Whether readers of `node` can see different values."""
        return self._aliases.is_written_from(node, node.next)

    def can_scale(self, node: Node) -> bool:
        """Whether `node` is a result that no in-place write reaches, or that only the writer reads."""
        if node.op != "call_function":
            return False
        writes = self._aliases.writes(node)
        if not writes:
            return True
        owner = self._aliases.owner(node)
        earlier = [each for each in (owner, *self._aliases.views(node)) if each < writes[-1]]
        is_chain = all([self._aliases.bases.get(user) for user in each.users] == [each] for each in earlier)
        return owner.op == "call_function" and is_chain and all(self._is_whole(each, owner) for each in earlier)

    def _is_whole(self, view: Node, owner: Node) -> bool:
        return is_tensor(view) and same_shape(self.op(view).shape, self.op(owner).shape)

    def _scaled(self, edit: Edit) -> Node:
        operand, factor = self.op(edit.operand), rules.compact(edit.scale).exp2()
        build = Builder(edit.operand, before=edit.reader) if edit.reader.op == "output" else Builder(edit.reader)
        if (weight := operand.constant) is not None:
            wide = torch.promote_types(weight.dtype, torch.float32)
            return build.constant((weight.detach() * factor.to(wide)).to(weight.dtype), edit.place[0])
        return build(aten.mul.Tensor, edit.operand, build.constant(factor.to(operand.dtype), "factor"))


def drop_if_unused(node: Node) -> None:
    """Frees a weight that has been replaced."""
    if node.op == "get_attr" and not node.users:
        graph = node.graph
        graph.erase_node(node)
        if not any(other.target == node.target for other in graph.find_nodes(op="get_attr", sort=False)):
            path, _, name = str(node.target).rpartition(".")
            delattr(graph.owning_module.get_submodule(path), name)  # type: ignore[union-attr]


def _replace_operand(edit: Edit, value: Any) -> None:
    reader, (name, at) = edit.reader, edit.place
    if Op(reader).aten is None:
        reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), lambda n: value if n is edit.operand else n)
        return
    if at is not None:
        value = [value if index == at else item for index, item in enumerate(Op(reader)[name])]
    Builder(reader).update(**{name: value})


class _Spread:
    def __init__(self, scaler: Scaler, only_free: bool) -> None:
        self.scaler, self.only_free = scaler, only_free
        self.scales: dict[Node, Tensor] = {}
        self._asked: set[Node] = set()  # Those whose scale a reader chose. The others follow their operands.
        self._waiting: list[Node] = []

    def run(self, seed: Node, scale: Tensor) -> bool:
        self._ask([(seed, scale)])
        while self._waiting:
            node = heapq.heappop(self._waiting)
            while self._waiting and self._waiting[0] is node:
                heapq.heappop(self._waiting)
            if node not in self._asked:
                self._follow(node)
            if self.only_free and not all(edit.is_free for edit in self._edits_of(node)):
                return False
        return seed in self.scales

    def edits(self) -> Iterator[Edit]:
        readers = (user for scaled in self.scales for user in scaled.users)
        for node in sorted({*self.scales, *readers}):
            yield from self._edits_of(node)

    def _edits_of(self, node: Node) -> Iterator[Edit]:
        op = self.scaler.op(node)
        if op.aten is None and node not in self.scales:
            for operand in filter(self.scales.__contains__, node.all_input_nodes):
                yield Edit(node, ("", None), operand, -self.scales[operand], is_free=False)
            return
        needed = self._needs(node, self._scale_of(node))
        if needed is None:
            raise RuntimeError(f"{describe(node)} took a scale that it cannot give.")
        for place, value in rules.operands(op):
            if value is None and place in needed:
                value = rules.implied_value(op, place[0])
            missing = needed.get(place, UNSCALED) - self._scale_of(value)
            if value is not None and is_scaled(missing):
                is_free = not isinstance(value, Node) or self.scaler.stored.is_weight(value)
                yield Edit(node, place, value, missing, is_free)

    def _scale_of(self, value: Any) -> Tensor:
        return self.scales.get(value, UNSCALED) if isinstance(value, Node) else UNSCALED

    def _needs(self, node: Node, scale: Tensor) -> rules.Needs | None:
        op = self.scaler.op(node)
        if is_scaled(scale) and not (self.scaler.can_scale(node) and _broadcasts_to(scale, op)):
            return None
        return rules.needs(op, scale, self._scale_of) if node.op == "call_function" else None

    def _follow(self, node: Node) -> None:
        had = self.scales.pop(node, None)
        scale = rules.compact(rules.natural_scale(self.scaler.op(node), self._scale_of))
        if is_scaled(scale) and (needed := self._needs(node, scale)) is not None:
            self._ask(self._set(node, scale, needed))
            return
        self._ask(self._requests(node, self._needs(node, UNSCALED) or {}))
        if had is not None:
            self._visit_users(node)

    def _ask(self, requests: list[tuple[Node, Tensor]]) -> None:
        while requests:
            node, scale = requests.pop()
            if node not in self.scales and (needed := self._needs(node, scale)) is not None:
                self._asked.add(node)
                requests += self._set(node, scale, needed)

    def _set(self, node: Node, scale: Tensor, needed: rules.Needs) -> list[tuple[Node, Tensor]]:
        self.scales[node] = scale
        self._visit_users(node)
        return self._requests(node, needed)

    def _requests(self, node: Node, needed: rules.Needs) -> list[tuple[Node, Tensor]]:
        wanted = ((value, needed.get(place, UNSCALED)) for place, value in rules.operands(self.scaler.op(node)))
        return [(value, rules.compact(each)) for value, each in wanted if isinstance(value, Node) and is_scaled(each)]

    def _visit_users(self, node: Node) -> None:
        for user in node.users:
            heapq.heappush(self._waiting, user)


def _broadcasts_to(scale: Tensor, op: Op) -> bool:
    if not scale.dim():
        return True
    sizes = zip(reversed(scale.shape), reversed(op.shape))
    return scale.dim() <= op.rank and all(a == 1 or (isinstance(b, int) and a == b) for a, b in sizes)
