"""Makes state of the tensors that a model writes to without reaching them as its buffers."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from etnpu._compat.private.torch import root_of
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.stored import Stored
from etnpu.exir.state.buffers import identity_of

_ORDER = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)


def with_written_constants_as_buffers(program: ExportedProgram) -> ExportedProgram:
    """Export takes such a tensor for a constant, as it does a cache object's, and decomposition then refuses it."""
    aliases = Aliases(program.graph)
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    written = {node.name for node, spec in inputs if spec.kind == InputKind.CONSTANT_TENSOR and aliases.writes(node)}
    if not written:
        return program
    program = copy_without_weights(program)
    stored, graph = Stored.of(program), program.graph
    specs = dict(zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    buffers = {identity_of(stored.tensor(node)): node for node, spec in specs.items() if spec.kind == InputKind.BUFFER}
    for node in [node for node in specs if node.name in written]:
        buffer, spec = buffers.setdefault(identity_of(stored.tensor(node)), node), specs[node]
        if buffer is node:
            specs[node] = InputSpec(InputKind.BUFFER, spec.arg, spec.target, persistent=False)
        else:
            node.replace_all_uses_with(buffer)
            graph.erase_node(node)
            del specs[node], program.constants[spec.target]
    ordered = sorted(specs, key=lambda n: _ORDER.index(specs[n].kind) if specs[n].kind in _ORDER else len(_ORDER))
    for node in reversed(ordered):
        root_of(graph).append(node)
    program.graph_signature.input_specs = [specs[node] for node in ordered]
    program.graph_module.recompile()
    return program
