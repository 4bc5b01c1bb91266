"""Tags a graph for `TOSAPartitioner` and its subclasses.

What may be delegated is stock's decision: its operator support, its de-tagging of boundaries and its checks of
a partition. Each of those can take nodes away, which changes what the best valid partitions are. So after
every step that does, all the nodes that remain are split again, until no step finds anything to take.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Set
from types import SimpleNamespace

import torch
from executorch.backends.arm.constants import DQ_OPS, Q_OPS
from executorch.backends.arm.operator_support.tosa_supported_operators import is_quantized
from executorch.backends.arm.tosa import partitioner as stock
from executorch.exir.backend.utils import WhyNoPartitionReporter
from executorch.exir.graph_module import get_cond_while_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import Partition

from etnpu._compat.private.arm import (
    computes_nothing,
    create_operator_support,
    detag_boundary_nodes,
    detag_split_gathers,
    detag_split_topks,
    has_invalid_uint8,
    preserves_io_quantization,
    tag_nested_module,
)
from etnpu.backends.arm._passes.ops import rules_for
from etnpu.backends.arm.tosa import rejections
from etnpu.backends.arm.tosa.idle_nodes import find_idle_nodes, find_wires, idle_before_cpu
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.rewrite.driver import refusal
from etnpu.exir.backend.resplit import find_regions, resplit
from etnpu.exir.entry.data_dependent import has_data_dependent_size
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import Reason, is_pinned
from etnpu.exir.partition import tuple_producer
from etnpu.exir.validation import validate_partitions

TAG = "delegation_tag"
_TRIAL_TAG = "trial"

Partitions = list[list[Node]]


def tag_module(
    partitioner: stock.TOSAPartitioner,
    module: GraphModule,
    containing_program: ExportedProgram,
    reporter: WhyNoPartitionReporter,
    tag_iterator: Iterator[int] | None = None,
) -> Set[str]:
    """Takes the place of `TOSAPartitioner._tag_module`. The tags come in an order that is the same on every run."""
    numbers = itertools.count() if tag_iterator is None else tag_iterator
    tags: list[str] = []
    for _, submodule, _ in get_cond_while_submodules(module):  # The support of a cond depends on its branches' tags.
        tags += tag_nested_module(partitioner, submodule, containing_program, reporter, numbers)

    planner = _Planner(partitioner, module, containing_program, reporter)
    partitions = planner.plan()
    validate_partitions(module.graph, partitions)
    for partition in partitions:
        tags.append(f"tag{next(numbers)}")
        _tag(partition, tags[-1])
    rejections.record_reasons(module.graph, set(itertools.chain(*partitions)), reporter, planner.refused)
    return dict.fromkeys(tags).keys()


def is_inseparable(partitioner: stock.TOSAPartitioner, source: Node, user: Node) -> bool:
    """Whether the value on this edge exists only before lowering, so that it cannot pass between delegates."""
    value = source.meta.get("val")
    if source.op == "get_attr" or isinstance(value, list | tuple):
        return True
    if not isinstance(value, torch.Tensor):
        return False
    if value.dtype == torch.int64:
        return not partitioner.tosa_spec.support_extension("int64")
    if not value.is_floating_point():
        return False
    if not partitioner.tosa_spec.support_float() or user.target in (*Q_OPS, *DQ_OPS):
        return True
    if source.target in DQ_OPS:
        return len(source.users) == 1 or preserves_io_quantization(partitioner) or is_quantized(user)
    return is_quantized(source) and is_quantized(user)


class _Planner:
    def __init__(
        self,
        partitioner: stock.TOSAPartitioner,
        module: GraphModule,
        program: ExportedProgram,
        reporter: WhyNoPartitionReporter,
    ) -> None:
        self.partitioner = partitioner
        self.module = module
        self.program = program
        self.reporter = reporter
        self._is_inseparable = functools.partial(is_inseparable, partitioner)
        self.refused: dict[Node, Reason] = {}
        self.is_root = module is program.graph_module
        self.integer_only = partitioner.tosa_spec.support_integer() and not partitioner.tosa_spec.support_float()
        self.preserves_io = preserves_io_quantization(partitioner)
        # A branch is delegated with its cond only if all of it is tagged.
        self.must_stay_whole = not self.is_root and partitioner.tosa_spec.support_extension("cf")
        signature = program.graph_signature
        mutated = set(signature.buffers_to_mutate.values())
        self.weights = {spec.arg.name for spec in signature.input_specs if spec.target and spec.target not in mutated}

    def plan(self) -> Partitions:
        members = self._supported()
        while True:
            # What no partition could hold goes first, so that the search counts every crossing to the CPU.
            members = self._survivors_as_one(members)
            partitions = self._split(members)
            steps = (self._detag, self._without_idle_partitions, self._without_wires, self._without_costly_idlers)
            survivors = next((kept for step in steps if len(kept := step(partitions)) < len(members)), None)
            if survivors is None:
                return partitions
            members = survivors

    def _supported(self) -> set[Node]:
        support = create_operator_support(self.partitioner, self.program, self.reporter)
        submodules = dict(self.module.named_modules())
        rules = rules_for(Target(self.partitioner.tosa_spec))
        members: set[Node] = set()
        for node in self.module.graph.nodes:
            if producer := tuple_producer(node):
                supported = producer in members
            else:
                is_op = node.op not in ("placeholder", "output")
                # Stock's checks compare sizes, which raises for those that the data decides.
                may_ask = is_op and not is_pinned(node) and not has_data_dependent_size(node)
                supported = may_ask and support.is_node_supported(submodules, node)
            if supported and (reason := refusal(Op(node), rules)):
                supported, self.refused[node] = False, reason
            if supported:
                members.add(node)
        return members

    def _split(self, members: set[Node]) -> Partitions:
        return resplit(
            self.module.graph,
            members,
            self._is_inseparable,
            is_constant=lambda node: self.is_root and node.name in self.weights,
            followers=self._idle(members),
        )

    def _idle(self, members: set[Node]) -> set[Node]:
        nodes = self._in_order(members)
        return find_idle_nodes(nodes, find_regions(nodes, self._is_inseparable))

    def _in_order(self, members: set[Node]) -> list[Node]:
        return [node for node in self.module.graph.nodes if node in members]

    def _survivors_as_one(self, members: set[Node]) -> set[Node]:
        while len(survivors := self._detag([self._in_order(members)])) < len(members):
            members = survivors
        return members

    def _detag(self, partitions: Partitions) -> set[Node]:
        """The nodes that survive stock's de-tagging of these partitions. No tag is left behind."""
        nodes = list(itertools.chain(*partitions))
        tags = [f"{_TRIAL_TAG}{number}" for number in range(len(partitions))]
        for partition, tag in zip(partitions, tags):
            _tag(partition, tag)
        for partition, tag in zip(partitions, tags):
            # Stock scans its module's every node for each tag. Showing it one partition keeps the whole linear.
            alone = SimpleNamespace(graph=SimpleNamespace(nodes=partition))
            if self.integer_only:
                detag_boundary_nodes(self.partitioner, alone, tag, self.reporter)
            if self.preserves_io:
                detag_boundary_nodes(self.partitioner, alone, tag, self.reporter, detag_first_fp_node=False)
            self._detag_uint8(partition, tag)
        self._reporting(detag_split_gathers, nodes, rejections.SPLIT_INDEX_CAST)
        self._reporting(detag_split_topks, nodes, rejections.SPLIT_INDEX_CAST)
        self._reporting(_detag_split_tuples, nodes, rejections.SPLIT_TUPLE)
        return {node for node in nodes if node.meta.pop(TAG, None)}

    def _detag_uint8(self, partition: list[Node], tag: str) -> None:
        """Takes the nodes that make or read an invalid uint8 value, and not the whole partition with them."""
        invalid = [n for n in partition if has_invalid_uint8(self.partitioner, Partition(nodes=[n]), tag)]
        readers = [user for node in invalid for user in node.users if user.target not in DQ_OPS]
        stock.reject_partition(rejections.INTERNAL_UINT8, Partition(nodes=invalid + readers), self.reporter)

    def _reporting(self, detag: Callable[[list[Node]], object], nodes: list[Node], message: str) -> None:
        tagged = [node for node in nodes if TAG in node.meta]
        detag(list(self.module.graph.nodes))
        self._reject([node for node in tagged if TAG not in node.meta], message)

    def _reject(self, nodes: Iterable[Node], message: str) -> None:
        for node in nodes:
            self.reporter.report_reject(node, message)

    def _without(self, partitions: Partitions, dropped: set[Node], message: str) -> set[Node]:
        nodes = list(itertools.chain(*partitions))
        self._reject((node for node in nodes if node in dropped), message)
        return set(nodes) - dropped

    def _without_idle_partitions(self, partitions: Partitions) -> set[Node]:
        idle = {node for nodes in partitions if computes_nothing(nodes) for node in nodes}
        return self._without(partitions, idle, rejections.NO_COMPUTE)

    def _without_wires(self, partitions: Partitions) -> set[Node]:
        wires = set() if self.must_stay_whole else {node for nodes in partitions for node in find_wires(nodes)}
        return self._without(partitions, wires, rejections.WIRE)

    def _without_costly_idlers(self, partitions: Partitions) -> set[Node]:
        """A reshape on the way to a CPU op is not worth a delegate more."""
        members = set(itertools.chain(*partitions))
        idlers = idle_before_cpu(self._in_order(self._idle(members)), members) if len(partitions) > 1 else set()
        if idlers and len(self._split(members - idlers)) < len(partitions):
            return self._without(partitions, idlers, rejections.NO_COMPUTE)
        return members


def _tag(nodes: Iterable[Node], tag: str) -> None:
    for node in nodes:
        node.meta[TAG] = tag


def _detag_split_tuples(nodes: list[Node]) -> None:
    """A delegate can neither take nor return a tuple."""
    split = {p for node in nodes if (p := tuple_producer(node)) and p.meta.get(TAG) != node.meta.get(TAG)}
    for producer in split:
        for node in (producer, *producer.users):
            node.meta.pop(TAG, None)
