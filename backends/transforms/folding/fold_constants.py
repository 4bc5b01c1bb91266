"""Replaces what a graph computes from constants alone with stored tensors.

A constant that a runtime op reads is either stored, or kept as an op whose own inputs then face the same choice. The
choice is made from shapes, and only what is stored gets evaluated. ExecuTorch's `constant_prop_pass` evaluates
everything first, has no size limit, and stops at in-place ops, regions and ops that read only a shape.
"""

from __future__ import annotations

import heapq
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etnpu._compat.private.torch import unset_fake_temporarily
from etnpu.backends.transforms.folding.constant_analysis import (
    Constants,
    find_constants,
    size_in_bytes,
    value_inputs,
)
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import is_static
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import Stored
from etnpu.exir.options import HasOptions

logger = logging.getLogger(__name__)
aten = torch.ops.aten

GROWTH_LIMIT = 16 << 20  # Bytes that folding may add to one method.
SMALL = 4 << 10  # Bytes up to which a second copy of a weight does not matter.
LARGEST_BROADCAST = 64 << 10  # Bytes up to which a fill or a broadcast is written out.

_FILLS = {
    *(aten.zeros, aten.ones, aten.full, aten.empty, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.repeat, aten.tile, aten.expand_copy),
}
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.new_empty}
_READS_STRIDES = {aten.view, aten._unsafe_view, aten.view_as, aten.view_as_complex}
_READS_STRIDES |= {aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter}
_COMPRESSED = {torch.int8, torch.uint8, torch.int16, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2}
FOLDED = "etnpu_folded"  # Marks the `get_attr` of a result.
_SPENT = "etnpu_folding_growth"


class FoldConstants(ExportPass):
    """Folds what depends on neither an input nor a parameter, nor on a buffer that has been lifted to an input.

    Only a caller knows whether `parameters` may be folded too: they may be trained, or used by another method.
    """

    def __init__(
        self, edge_program: ExportedProgram | None = None, target: HasOptions | None = None, *, parameters: bool = False
    ) -> None:
        super().__init__()
        self.is_on = target is None or target.options.fold_constants
        self.edge_program, self.parameters = edge_program, parameters

    def call(self, graph_module: GraphModule) -> PassResult:
        if not self.is_on:
            return PassResult(graph_module, False)
        lifted = {}
        if self.edge_program is not None:
            names = self.edge_program.graph_signature.inputs_to_lifted_tensor_constants
            inputs = graph_module.graph.find_nodes(op="placeholder")
            lifted = {n: self.edge_program.constants[names[n.name]] for n in inputs if n.name in names}
        sources = {**attributes(graph_module, parameters=self.parameters), **lifted}
        return PassResult(graph_module, fold_constants(graph_module, sources, pinned=lifted))


def attributes(module: GraphModule, *, parameters: bool = True) -> dict[Node, Any]:
    """The tensor behind each `get_attr` node."""
    found = {node: Stored(module).tensor(node) for node in module.graph.find_nodes(op="get_attr")}
    return {n: t for n, t in found.items() if parameters or not isinstance(t, torch.nn.Parameter)}


def fold_constants(
    module: GraphModule,
    sources: Mapping[Node, Any],
    *,
    pinned: Collection[Node] = (),
    growth_limit: int = GROWTH_LIMIT,
) -> bool:
    """Folds `module` in place, given the tensors of `sources`, and returns whether it changed.

    A `pinned` source is stored anyway, so it is not copied. Results are buffers, read by `get_attr`.
    """
    tensors = plain_tensors(sources)
    failed: set[Node] = set()
    while True:
        constants = find_constants(module, tensors, failed)
        if not constants.computed:
            return False
        plan = _Plan(module, constants, pinned)
        plan.shrink_to(growth_limit - module.meta.get(_SPENT, 0))
        values, failures = _evaluate(constants, plan.stored)
        if not failures:
            break
        failed |= failures

    for node, tensor in values.items():
        stored = Builder(node).constant(tensor, "folded")
        stored.meta[FOLDED] = True
        node.replace_all_uses_with(stored)
    dropped = [node for node in constants.computed if node not in plan.kept]
    for node in reversed(dropped):
        module.graph.erase_node(node)
    for node in constants.sources:
        if node.op == "get_attr" and not node.users:
            module.graph.erase_node(node)
    module.meta[_SPENT] = module.meta.get(_SPENT, 0) + max(plan.growth, 0)
    return bool(dropped)


def plain_tensors(sources: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
    """Leaves out submodules, tensors without data, and subclasses, which are how torchao stores quantized weights."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return {n: t for n, t in sources.items() if type(t) in plain and t.device.type == "cpu" and is_static(t)}


class _Plan:
    """Which constants are stored and which are still computed at run time. The rest are dropped."""

    def __init__(self, module: GraphModule, constants: Constants, pinned: Collection[Node]) -> None:
        self.constants = constants
        self.stored: set[Node] = set()
        self.kept: set[Node] = set()
        self._largest_first: list[tuple[int, Node]] = []
        self._laid_out = _layout_matters(module)

        weights = {n: t for n, t in constants.sources.items() if isinstance(t, torch.Tensor)}
        self._storage = {n: t.untyped_storage().data_ptr() for n, t in weights.items()}
        staying = {self._storage[n] for n in weights if n in pinned or self._is_read_at_run_time(n)}
        self._freed = {self._storage[n]: t.nbytes for n, t in weights.items() if self._storage[n] not in staying}
        self.growth = -sum(self._freed.values())

        self._largest_source = {n: t.nbytes for n, t in weights.items()}
        large = {n: t for n, t in weights.items() if t.nbytes > SMALL}
        self._copies = {n for n, t in large.items() if self._storage[n] in staying or t.dtype in _COMPRESSED}
        for node in constants.computed:
            inputs = value_inputs(node)
            self._largest_source[node] = max((self._largest_source.get(n, 0) for n in inputs), default=0)
            if size_in_bytes(node) > SMALL and not self._copies.isdisjoint(inputs):
                self._copies.add(node)
        self._supply(node for node in module.graph.nodes if node not in constants)

    def shrink_to(self, limit: int) -> None:
        """Gives up the stored values that add the most, until the graph grows by no more than `limit` bytes."""
        while self.growth > limit and self._largest_first:
            _, node = heapq.heappop(self._largest_first)
            if node in self.stored:
                self._supply(self._keep(node))

    def _is_read_at_run_time(self, node: Node) -> bool:
        return any(user not in self.constants for user in node.users)

    def _supply(self, readers: Iterable[Node]) -> None:
        """Stores or keeps every constant that `readers` need at run time."""
        pending = list(readers)
        while pending:
            reader = pending.pop()
            for node in reader.all_input_nodes:
                if node in self.constants.sources:
                    self.growth += self._freed.pop(self._storage.get(node, -1), 0)
                elif node in self.constants.computed and node not in self.kept:
                    if not self._can_store(node, reader):
                        pending.extend(self._keep(node))
                    elif node not in self.stored:
                        self.stored.add(node)
                        self.growth += size_in_bytes(node)
                        heapq.heappush(self._largest_first, (self._largest_source[node] - size_in_bytes(node), node))

    def _keep(self, node: Node) -> Collection[Node]:
        group = self.constants.written_with.get(node, (node,))
        self.growth -= sum(map(size_in_bytes, self.stored.intersection(group)))
        self.stored.difference_update(group)
        self.kept.update(group)
        return group

    def _can_store(self, node: Node, reader: Node) -> bool:
        value: Any = node.meta.get("val")
        if not is_static(value) or not value.numel() or node in self._copies or node in self._laid_out:
            return False
        if reader.op == "output":  # A delegate cannot return a weight, so the last op stays.
            return False
        if node in self.constants.last_write and self.constants.last_write[node] > reader:
            return False
        is_fill = getattr(node.target, "overloadpacket", None) in _FILLS and node not in self.constants.last_write
        is_broadcast = any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride()))
        return not (is_fill or is_broadcast) or size_in_bytes(node) <= LARGEST_BROADCAST


def _layout_matters(module: GraphModule) -> set[Node]:
    """The nodes that cannot become contiguous copies, since a later view relies on their strides or storage."""
    readers = (n for n in module.graph.nodes if getattr(n.target, "overloadpacket", None) in _READS_STRIDES)
    pending = [n.all_input_nodes[0] for n in readers]
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        value: Any = node.meta.get("val")
        is_compact = is_static(value) and value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        if not is_compact and node not in found:
            found.add(node)
            pending.extend(node.all_input_nodes)
    return found


def _evaluate(constants: Constants, wanted: set[Node]) -> tuple[dict[Node, torch.Tensor], set[Node]]:
    """The values of `wanted`, and the nodes that raised. Each intermediate is freed after its last use."""
    needed: set[Node] = set()
    pending = list(wanted)
    while pending:
        node = pending.pop()
        if node in constants.computed and node not in needed:
            group = constants.written_with.get(node, (node,))
            needed.update(group)
            pending.extend(n for member in group for n in value_inputs(member))
    uses = Counter([*wanted, *(n for node in needed for n in value_inputs(node))])

    values, failures = dict(constants.sources), set()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), unset_fake_temporarily():
        for node in (n for n in constants.computed if n in needed):
            inputs = value_inputs(node)
            if all(n in values for n in inputs):
                try:
                    values[node] = _call(node, {n: values[n] for n in inputs})
                except (RuntimeError, IndexError, TypeError, ValueError) as error:
                    logger.warning("Cannot fold %s, so it will run with the model: %s", describe(node), error)
                    failures.add(node)
            uses.subtract(inputs)
            for spent in (n for n in inputs if not uses[n]):
                values.pop(spent, None)
        results = (n for n in constants.computed if n in wanted and not failures)
        return {n: _own_copy(values.pop(n)) for n in results}, failures


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _call(node: Node, values: Mapping[Node, Any]) -> Any:
    def value(operand: Node) -> Any:
        if operand in values:
            return values[operand]
        like = operand.meta["val"]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    args, kwargs = map_arg((node.args, node.kwargs), value)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    return result.zero_() if getattr(node.target, "overloadpacket", None) in _UNINITIALIZED else result
