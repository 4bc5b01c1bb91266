"""QNN's check of one op, which always says why it refuses."""

from __future__ import annotations

import logging
import warnings
from typing import Any

from executorch.backends.qualcomm.builders.qnn_constants import OpContextLoader
from executorch.backends.qualcomm.partition import common_defs
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnOperatorSupport
from executorch.backends.qualcomm.utils.constants import QCOM_BYPASS_NODE, QCOM_FALLBACK_NODE
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._errors import is_lack_of_memory
from etnpu.backends.qualcomm._passes.ops import rules_for
from etnpu.backends.qualcomm.partition.cpu_rules import must_stay_on_cpu
from etnpu.backends.qualcomm.utils import vendor_log
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.rewrite.driver import refusal
from etnpu.exir.backend.apart import Crash, each_apart
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.backend.output import captured
from etnpu.exir.backend.skip_sets import SkipSets
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, cpu_reason, is_pinned
from etnpu.exir.graph.stored import Stored

logger = logging.getLogger(__name__)


class ExplainedSupport(QnnOperatorSupport):
    def __init__(self, program: ExportedProgram, compiler_specs: list[Any], skips: SkipSets) -> None:
        super().__init__(program, compiler_specs, set(), set())
        self.target = Target.of(compiler_specs)
        self._module, self._stored, self._skips = program.graph_module, Stored.of(program), skips
        self._listeners = [_Listener(manager) for manager in self.qnn_managers]  # type: ignore[has-type]
        self.qnn_managers = self._listeners

    def verdicts(self, nodes: list[Node]) -> dict[Node, Reason | None]:
        """`why_not` of each. QNN's check is native code, which is not trusted with this process."""
        answers = each_apart(self.why_not, nodes)
        return {node: _fatal(node, each) if isinstance(each, Crash) else each for node, each in zip(nodes, answers)}

    def why_not(self, node: Node) -> Reason | None:
        """None if QNN takes the node."""
        if is_pinned(node):
            return cpu_reason(node)
        if node.meta.get(QCOM_FALLBACK_NODE):
            return Reason(Cause.SKIPPED, "a pass marked it to run on the CPU")
        if not _follows_its_consumer(node):
            reason = self._skips.reason(node) or must_stay_on_cpu(node) or self._lacks_builder(node)
            if reason := reason or refusal(Op(node, self._stored), rules_for(self.target)):
                return reason
        with self.target.attached(self._module):
            return self._ask_builder_and_backend(node)

    def _lacks_builder(self, node: Node) -> Reason | None:
        ruled_out = node.target in common_defs.not_supported_operator + common_defs.to_be_implemented_operator
        if ruled_out or getattr(node.target, "__name__", None) not in self.node_visitors:
            return Reason(Cause.NO_BUILDER, "ExecuTorch's QNN backend has no builder for this op")
        return None

    def _ask_builder_and_backend(self, node: Node) -> Reason | None:
        for listener in self._listeners:
            listener.refusal = ""
        try:
            # A builder gives its reason as a warning, and then returns nothing.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                supported = self.is_node_supported(None, node)
        except Exception as error:
            if is_our_bug(error) or is_lack_of_memory(error):
                raise
            logger.debug("The builder for %s raised", node.name, exc_info=True)
            self.nodes_to_wrappers.clear()
            return Reason(Cause.REJECTED, f"its builder raised {type(error).__name__}: {error}")
        if supported:
            for warning in caught:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
            return None
        said = [listener.refusal for listener in self._listeners] + [str(warning.message) for warning in caught]
        return Reason(Cause.REJECTED, next(filter(None, said), "QNN's builder or backend refused it with no message"))


def _fatal(node: Node, crash: Crash) -> Reason:
    warnings.warn(f"QNN crashes ({crash}) when it checks {describe(node)}. It now runs on the CPU.", stacklevel=1)
    return Reason(Cause.CRASH, f"it crashes QNN's check of single ops ({crash})")


def _follows_its_consumer(node: Node) -> bool:
    """A weight's dequantize, or a precompiled QNN graph: stock passes both without a check."""
    is_loader = getattr(node.target, "namespace", None) == OpContextLoader.namespace
    return is_loader or bool(node.meta.get(QCOM_BYPASS_NODE))


class _Listener:
    """Stands in for a QnnManager, and keeps the backend's reason for its last refusal."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.refusal = ""

    def IsNodeSupportedByBackend(self, ops: list[Any]) -> bool:
        with captured() as log:
            supported = self._manager.IsNodeSupportedByBackend(ops)
        if log.text:
            logger.debug("%s", log.text.rstrip())
        if not supported:
            self.refusal = vendor_log.first_errors(log.text)
        return supported
