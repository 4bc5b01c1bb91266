"""Turns the ops that no delegate took into ops that have CPU kernels.

Partitioners keep ops such as `linear` whole, and their passes recompose others, before anyone knows what
the backend will accept. Each leftover is traced alone through exir's own decomposition and edge passes, once
for each distinct call, and the result is spliced in its place. No other node is touched or renamed.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Hashable
from typing import Any

from executorch.exir import EdgeCompileConfig
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from etnpu._compat.private.exir import default_decomposition_table, generate_edge_program, skips_dim_order
from etnpu._compat.private.torch import (
    DispatchKey,
    OpOverload,
    call_with_key,
    decomposition_table,
    names_in_use,
    rename,
    renaming_outputs,
)
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import aten_op
from etnpu.exir.graph.op import call_key, items_of
from etnpu.exir.graph.provenance import NODE_ID, describe, get_note, op_name, set_note
from etnpu.exir.graph.stored import Stored, lift_constants
from etnpu.exir.graph.subprogram import extract
from etnpu.exir.passes.cpu_decompositions import DECOMPOSITIONS
from etnpu.exir.passes.cpu_kernels import has_cpu_kernel

_COMPOSITE = (DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd)


class NoKernelError(RuntimeError):
    """An op is in no delegate and has no way to run on the CPU."""


def repair(
    program: ExportedProgram, kept_whole: Collection[OpOverload], config: EdgeCompileConfig, *, strict: bool = True
) -> None:
    """Repairs `program` in place, nested graphs included.

    Custom ops that are not in `kept_whole`, and ops in `config.preserve_ops`, are taken to have a kernel in
    the user's own runtime. Raises NoKernelError before anything is changed, or without `strict`, warns and
    leaves that op as it is.
    """
    modules = [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    leftovers = [n for m in modules for n in m.graph.nodes if _needs_repair(n, kept_whole, config)]
    if not leftovers:
        return
    calls = {node: call_key(node) for node in leftovers}
    traces: dict[Hashable, ExportedProgram | None] = {}
    for node, call in calls.items():
        if call not in traces:
            traces[call] = (_trace if strict else _trace_or_warn)(program, node, config)

    for module in modules:
        names_in_use(module.graph).update(node.name for node in module.graph.nodes)
    with renaming_outputs(program):
        for node, call in calls.items():
            if (traced := traces[call]) is not None:
                _splice(node, traced)
    for module in modules[1:]:
        module.recompile()
    lift_constants(program)


def _needs_repair(node: Node, kept_whole: Collection[OpOverload], config: EdgeCompileConfig) -> bool:
    op = aten_op(node)
    if op is None or op in config.preserve_ops:
        return False
    if op in kept_whole and op in _default_table():
        return True
    if has_cpu_kernel(op):
        return False
    if op.namespace == "aten":
        return True
    # `to_executorch` can fuse a dequantize into the embedding that reads it.
    return op in kept_whole and not all(op_name(user.target) == "aten.embedding.default" for user in node.users)


@functools.cache
def _default_table() -> dict[OpOverload, Callable[..., Any]]:
    return dict(default_decomposition_table().items())


def _trace(program: ExportedProgram, node: Node, config: EdgeCompileConfig) -> ExportedProgram:
    op = aten_op(node)
    alone = extract(program, [node, *items_of(node)], items_of(node) or [node], as_aten=True)
    table = {**_default_table(), **DECOMPOSITIONS}
    if op not in table and (decomposition := _last_resort(op)):
        table[op] = decomposition
    edge_config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=skips_dim_order(config))
    try:
        traced = generate_edge_program(edge_config, alone.run_decompositions(table))
    except Exception as error:
        raise _no_kernel(node, f"its decomposition failed ({type(error).__name__}: {error})") from error
    missing = {str(part) for n in traced.graph.nodes if (part := aten_op(n)) and not has_cpu_kernel(part)}
    if missing:
        raise _no_kernel(node, f"ExecuTorch has no CPU kernel for {', '.join(sorted(missing))}")
    return traced


def _trace_or_warn(program: ExportedProgram, node: Node, config: EdgeCompileConfig) -> ExportedProgram | None:
    try:
        return _trace(program, node, config)
    except NoKernelError as error:
        warnings.warn(f"The .pte will need a kernel of your own. {error}", stacklevel=2)
        return None


def _last_resort(op: Any) -> Callable[..., Any] | None:
    """torch's decomposition of a core op that ExecuTorch lacks, or a custom op's own Python kernel."""
    if op in decomposition_table:
        return decomposition_table[op]
    key = next(filter(op.has_kernel_for_dispatch_key, _COMPOSITE), None)
    return functools.partial(call_with_key, op, key) if key and op.namespace != "aten" else None


def _no_kernel(node: Node, why: str) -> NoKernelError:
    return NoKernelError(
        f"No backend took {describe(node)}, and {why}. Write that line with other ops, or, if your runtime has "
        f"its own kernel, pass EdgeCompileConfig(preserve_ops=[torch.ops.{aten_op(node)}])."
    )


def _splice(node: Node, traced: ExportedProgram) -> None:
    build, sources, stored = Builder(node), iter(node.all_input_nodes), Stored.of(traced)
    copies: dict[Node, Node] = {}
    for part in traced.graph.nodes:
        if part.op == "placeholder":
            tensor = stored.tensor(part)
            copies[part] = next(sources) if tensor is None else build.constant(tensor, part.name)
        elif part.op == "call_function":
            args, kwargs = map_arg((part.args, part.kwargs), copies.__getitem__)
            copy = copies[part] = build.known(part.meta.get("val"), part.target, *args, **kwargs)
            rename(copy, f"{node.name}_{part.name}")
            set_note(copy, NODE_ID, get_note(node, NODE_ID) or node.name)

    replaced = items_of(node) or [node]
    for old, result in zip(replaced, traced.graph.output_node().args[0]):
        old.replace_all_uses_with(copies[result])
        node.graph.erase_node(old)
    if node not in replaced:
        node.graph.erase_node(node)
