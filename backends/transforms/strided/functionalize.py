"""Takes the in-place writes out of an ATen graph, so that rules and quantizers meet only functional ops.

A quantizer gives an op a dequantized copy of its operand, and a write to that copy is lost. Stock's passes before it
also turn some in-place ops, such as `masked_fill_`, into ones that write nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.torch import OpOverload
from etnpu.backends.transforms.strided.functionalize_views import (
    can_functionalize,
    functionalize,
    has_functional_form,
    is_whole,
    out_of_place,
)
from etnpu.exir.graph.aliases import Aliases, written_by
from etnpu.exir.graph.op import is_static


class Functionalize(PassBase):
    """State and inputs get their new value by one `copy_` at the end. `DecomposeAsStrided` must follow.

    Before a quantizer, it takes all memory. Otherwise exir removes any write later, so it takes
    intermediate values, and the state and inputs that are written by an op for which `is_rewritten` holds.
    """

    def __init__(self, is_rewritten: Callable[[OpOverload], object] | None = None) -> None:
        self._is_rewritten = is_rewritten

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        if not (targets := [target for node in graph.nodes for target in written_by(node)]):
            return PassResult(graph_module, False)
        aliases = Aliases(graph)
        owners = [owner for owner in dict.fromkeys(map(aliases.owner, targets)) if self._takes(owner, aliases)]
        if modified := functionalize(graph, owners, aliases):
            graph_module.recompile()
        return PassResult(graph_module, modified)

    def _takes(self, owner: Node, aliases: Aliases) -> bool:
        value, writes = owner.meta.get("val"), aliases.writes(owner)
        if not isinstance(value, torch.Tensor) or not can_functionalize(owner, aliases):
            return False
        is_whole_each_time = all(is_whole(x, owner) for w in writes for x in written_by(w) if aliases.owner(x) is owner)
        if owner.op == "call_function":
            # An op with no functional form writes to a clone, which this pass may have made.
            is_wanted = not is_whole_each_time or any(map(has_functional_form, writes))
        else:
            is_wanted = all(map(has_functional_form, writes)) and not aliases.is_only_written_back(owner)
        if not is_wanted or self._is_rewritten is None:
            return is_wanted
        if not is_whole_each_time and not all(is_static(x.meta["val"]) for x in (owner, *writes)):
            return False  # Ours would be a scatter on the CPU.
        forms = filter(None, (out_of_place(write.target) for write in writes))
        return owner.op == "call_function" or any(map(self._is_rewritten, forms))
