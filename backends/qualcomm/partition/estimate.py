"""Predicts, before decomposition, which kept-whole ops HTP will leave on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from executorch.backends.qualcomm.partition.utils import filter_fn
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.backends.qualcomm.partition.cpu_rules import must_stay_on_cpu
from etnpu.exir.backend.runtime_inputs import find_runnable_partitions
from etnpu.exir.graph.stored import Stored

KeptWhole = tuple[list[Any], Callable[[Node], bool]]


def with_estimate(stock: Callable[[Any, ExportedProgram], KeptWhole]) -> Callable[[Any, ExportedProgram], KeptWhole]:
    """Extends `QnnPartitioner.ops_to_not_decompose`, which exir calls at two stages.

    Before decomposition, on the ATen program, the filter picks the nodes to keep whole. After lowering, on the
    edge program, it picks the leftovers to complain about; there, as for GPU and LPAI, it stays `filter_fn`.
    """

    def ops_to_not_decompose(partitioner: Any, ep: ExportedProgram) -> KeptWhole:
        ops, stock_filter = stock(partitioner, ep)
        if partitioner.backend != QnnExecuTorchBackendType.kHtpBackend or ep.dialect == "EDGE":
            return ops, stock_filter
        return ops, HtpFilter(ep)

    return ops_to_not_decompose


class HtpFilter:
    """True for the nodes that HTP may take. It answers only for the program that it was given.

    It runs the real search and the real drop, as if QNN took every op that `must_stay_on_cpu` allows. Repair
    covers the ops about which that is wrong. Skip sets play no part: decomposing a node renames later ones,
    so one skip would change what another's node id means.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program

    def __call__(self, node: Node) -> bool:
        return node in self._delegated and filter_fn(node)

    @functools.cached_property
    def _delegated(self) -> set[Node]:
        """Computed on first use, since exir asks for several filters and uses one."""
        graph, is_weight = self._program.graph, Stored.of(self._program).is_weight
        partitions = find_runnable_partitions(graph, lambda node: not must_stay_on_cpu(node), is_weight)
        return {node for partition in partitions for node in partition}
