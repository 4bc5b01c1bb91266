"""An embedding with `max_norm` shortens the rows that it looks up, in place. All rows are shortened once instead."""

from __future__ import annotations

from typing import cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.torch import unset_fake_temporarily
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten


class FoldRenorms(PassBase):
    def __init__(self, edge_program: ExportedProgram | None = None) -> None:
        self.edge_program = edge_program

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, has_changed = graph_module.graph, False
        writes = graph.find_nodes(op="call_function", target=aten.embedding_renorm_.default)
        stored, aliases = Stored(graph_module, self.edge_program), Aliases(graph) if writes else None
        for table in dict.fromkeys(aliases.owner(each.args[0]) for each in writes if aliases):
            has_changed |= _fold(table, stored, cast(Aliases, aliases))
        if has_changed:
            graph_module.recompile()
        return PassResult(graph_module, has_changed)


def _fold(table: Node, stored: Stored, aliases: Aliases) -> bool:
    """Only if nothing but such lookups reads the table, since anything else would see the other rows change."""
    writes, values, views = aliases.writes(table), stored.tensor(table), {table, *aliases.views(table)}
    readers = {user for view in views for user in view.users} - views
    if values is None or len(readers) != len(writes) or any("embedding" not in Op(each).name for each in readers):
        return False
    if {(each.target, each.args[2:]) for each in writes} != {(aten.embedding_renorm_.default, writes[0].args[2:])}:
        return False
    with unset_fake_temporarily():
        stored.replace(
            table, torch.embedding_renorm_(values.detach().clone(), torch.arange(len(values)), *Op(writes[0]).args[2:])
        )
    for write in writes:
        write.replace_all_uses_with(write.all_input_nodes[0])
        write.graph.erase_node(write)
    return True
