"""Applies the CPU's rules to a lowered program."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu.backends.transforms.cpu.rules import CPU, RULES
from etnpu.backends.transforms.rewrite.driver import apply_rules, refusal
from etnpu.backends.transforms.rewrite.op import Op
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.passes.repair import NoKernelError
from etnpu.exir.program.provenance import describe
from etnpu.exir.program.weights import lift_constants


def mend_cpu_ops(program: ExportedProgram) -> None:
    """Edits `program`, nested graphs included. Raises NoKernelError for a form that has no fix."""
    rules = RULES.rules_for({CPU})
    for module in [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]:
        reserve_node_names(module)
        with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
            if apply_rules(module, rules, also_pinned=True):
                module.recompile()
        for node in module.graph.nodes:
            if reason := refusal(Op(node), rules):
                raise NoKernelError(f"No backend took {describe(node)}, and {reason.detail}.")
    lift_constants(program)
