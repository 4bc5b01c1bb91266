"""Inlines `no_grad` and `autocast` regions, so that every rule and pass sees the ops in them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.torch import dispatch_has_kernel_for_dispatch_key, tree_leaves
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.graph.aliases import recompute
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_tensor

_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class InlineRegions(PassBase):
    def __init__(self, is_trained: bool = False) -> None:
        self.is_trained = is_trained

    def call(self, graph_module: GraphModule) -> PassResult:
        return PassResult(graph_module, inline_regions(graph_module, stop_gradients=self.is_trained))


def inline_regions(module: GraphModule, *, stop_gradients: bool = False) -> bool:
    """What autocast did becomes explicit casts, and each op stays whole. Returns whether there was a region.

    With `stop_gradients`, for a graph that will be trained, what a `no_grad` region returns is detached.
    """
    regions = [
        node for op in (_GRAD_MODE, _AUTOCAST) for node in module.graph.find_nodes(op="call_function", target=op)
    ]
    if regions:
        reserve_node_names(module)
    for region in sorted(regions):
        at = 1 if region.target is _GRAD_MODE else 4  # The settings come before the body.
        holder, *operands = region.args[at:]
        body: Any = module.get_submodule(holder.target)
        inline_regions(body, stop_gradients=stop_gradients)
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands))
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = _copy(node, region, copies)
                if region.target is _AUTOCAST and region.args[2] and not node.meta.get(_SETTLED):
                    _cast_as_autocast_did(copies[node], region.args[0])
                if region.target is _AUTOCAST:
                    copies[node].meta[_SETTLED] = True
        results = tree_leaves(body.graph.output_node().args)
        for item in list(region.users):
            result = copies[results[item.args[1]]]
            if stop_gradients and region.target is _GRAD_MODE and not region.args[0] and is_tensor(result):
                result = Builder(item)(torch.ops.aten.detach.default, result)
            item.replace_all_uses_with(result)
            module.graph.erase_node(item)
            if result.op == "call_function" and result.name.startswith(f"{item.name}_"):
                result.name = item.name  # The one that users and the program's signature know.
        module.graph.erase_node(region)
        module.graph.erase_node(holder)
        module.delete_submodule(holder.target)
    if regions:
        module.recompile()
    return bool(regions)


_SETTLED = "etnpu_in_inner_autocast"  # The innermost region decides.


def _copy(node: Node, region: Node, copies: dict[Node, Node]) -> Node:
    if node.op != "get_attr":
        return Builder(region).copy(node, copies)
    value = getattr(node.graph.owning_module, str(node.target))  # The branch of a cond, or a constant.
    copy = Builder(region).attribute(f"{region.name}_{node.name}", value)
    copy.meta = dict(node.meta)
    return copy


def _cast_as_autocast_did(node: Node, device: str) -> None:
    """Each of autocast's policies runs an op in one type, which the recorded result shows."""
    op = Op(node)
    if op.aten is None or not isinstance(op.value, torch.Tensor) or op.dtype not in _AUTOCAST_TYPES:
        return
    others = [n for n in node.all_input_nodes if is_tensor(n) and dtype_of(n) in _AUTOCAST_TYPES]
    others = [n for n in others if dtype_of(n) != op.dtype]
    has_policy = dispatch_has_kernel_for_dispatch_key(op.aten.name(), f"Autocast{device.upper()}")
    if others and (has_policy or not _gives(node, op.dtype)):
        build = Builder(node)
        for operand in others:
            node.replace_input_with(operand, build.cast(operand, op.dtype))


def _gives(node: Node, dtype: torch.dtype) -> bool:
    """Whether the op gives this type without autocast. A composite op may call others that have a policy."""
    try:
        return tree_leaves(recompute(node))[0].dtype == dtype
    except RuntimeError:
        return False
