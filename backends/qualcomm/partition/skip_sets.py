"""Warns of the entries in a `QnnPartitioner`'s skip sets that match nothing."""

from __future__ import annotations

from collections.abc import Mapping

from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.exir import EdgeProgramManager

from etnpu.exir.backend.skip_sets import SkipSets, warn_about_unmatched


def check_skip_sets(edge: EdgeProgramManager, methods: Mapping[str, QnnPartitioner]) -> None:
    """An entry that matches in any one method is in order."""
    nodes = [node for method in methods for node in edge.exported_program(method).graph.nodes]
    skips = [SkipSets(each.skip_node_id_set, each.skip_node_op_set) for each in methods.values()]
    warn_about_unmatched({entry for sets in skips for entry in sets.unmatched(nodes)}, nodes)
