"""Applies the CPU's rules to a lowered program."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument
from torch.fx import GraphModule

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.torch import renaming_outputs
from etnpu.backends.transforms.cpu.rules import CPU, RULES
from etnpu.backends.transforms.rewrite.driver import apply_rules, refusal
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op, is_tensor
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import lift_constants
from etnpu.exir.options import Options
from etnpu.exir.passes.repair import NoKernelError

aten = torch.ops.aten


def mend_cpu_ops(program: ExportedProgram, options: Options) -> None:
    """Edits `program`, nested graphs included. Raises NoKernelError for a form that has no fix."""
    rules = RULES.rules_for({CPU}, options)
    for module in [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]:
        reserve_node_names(module)
        with renaming_outputs(program):
            if apply_rules(module, rules, also_pinned=True):
                module.recompile()
        refuse_what_cannot_run(module, options)
        _warn_of_dropout(module)
    lift_constants(program)
    _copy_what_is_overwritten(program)


def refuse_what_cannot_run(module: GraphModule, options: Options) -> None:
    """Also for a quantizer, whose calibration would fail on such a form with no word of why."""
    for node in module.graph.nodes:
        if reason := refusal(Op(node), RULES.rules_for({CPU}, options)):
            raise NoKernelError(f"No backend took {describe(node)}, and {reason.detail}.")


def _warn_of_dropout(module: GraphModule) -> None:
    for op in map(Op, module.graph.nodes):
        if op.is_(aten.native_dropout) and op["train"] and op["p"]:
            warnings.warn(
                f"Dropout is active in {describe(op.node)}, so each call gives another result. Unless that is meant, "
                "call `eval()` before exporting, and pass attention no `dropout_p`.",
                stacklevel=1,
            )
            return


def _copy_what_is_overwritten(program: ExportedProgram) -> None:
    """exir writes state back last, and not at all if its new value is another buffer. Passes drop copies.

    So a result that is just a stored tensor or an input, where either it or the result is state, gets a copy.
    """
    signature, output = program.graph_signature, program.graph.output_node()
    results: list[Any] = list(output.args[0])
    paths = {spec.arg.name: spec.target or spec.arg.name for spec in signature.input_specs}
    written = {spec.target for spec in signature.output_specs if spec.target}
    for at, spec in enumerate(signature.output_specs):
        source = results[at]
        while is_op(source, aten.view_copy, aten.alias_copy):
            source = source.args[0]
        path = paths.get(source.name) if is_tensor(source) and source.op == "placeholder" else None
        if path and path != spec.target and (spec.target or path in written):
            copy = Builder(results[at])(exir_ops.edge.dim_order_ops._clone_dim_order.default, results[at])
            output.prepend(copy)
            results[at], spec.arg = copy, TensorArgument(copy.name)
    if results != list(output.args[0]):
        output.args = (tuple(results),)
        program.graph_module.recompile()
