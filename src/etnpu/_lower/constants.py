"""Makes state of the tensors that a model writes to without reaching them as its buffers."""

from __future__ import annotations

import collections

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from etnpu._compat.private.torch import root_of
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.stored import Stored
from etnpu.exir.state.buffers import identity_of

_ORDER = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)
_WRITABLE = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def with_written_constants_as_buffers(program: ExportedProgram) -> ExportedProgram:
    """Export takes a cache object's tensor for a constant, and a buffer with two names for two buffers.

    Decomposition refuses both.
    """
    aliases = Aliases(program.graph)
    inputs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    stored = Stored.of(program)
    held = {node: identity_of(stored.tensor(node)) for node, spec in inputs.items() if spec.kind in _WRITABLE}
    state = {identity for node, identity in held.items() if aliases.writes(node)}
    names = collections.Counter(held.values())
    written = {
        node.name
        for node, identity in held.items()
        if identity in state and (names[identity] > 1 or inputs[node].kind == InputKind.CONSTANT_TENSOR)
    }
    if not written:
        return program
    program = copy_without_weights(program)
    stored, graph = Stored.of(program), program.graph
    specs = dict(zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
    read_last = sorted((node for node in specs if specs[node].kind == InputKind.BUFFER), key=lambda n: len(n.users))
    buffers = {identity_of(stored.tensor(node)): node for node in read_last}
    for node in [node for node in specs if node.name in written]:
        buffer, spec = buffers.setdefault(identity_of(stored.tensor(node)), node), specs[node]
        if buffer is node:
            specs[node] = InputSpec(InputKind.BUFFER, spec.arg, spec.target, persistent=bool(spec.persistent))
        else:
            node.replace_all_uses_with(buffer)
            graph.erase_node(node)
            del specs[node], (program.state_dict if spec.persistent else program.constants)[spec.target]
    ordered = sorted(specs, key=lambda n: _ORDER.index(specs[n].kind) if specs[n].kind in _ORDER else len(_ORDER))
    for node in reversed(ordered):
        root_of(graph).append(node)
    program.graph_signature.input_specs = [specs[node] for node in ordered]
    program.graph_module.recompile()
    return program
