"""Gives a grouped transposed convolution a block-diagonal weight and one group, before it is quantized.

In 3-d, HTP ignores the groups. In 2-d with per-channel weights, it misreads the scales or refuses the op: PyTorch's
weight has one scale for each channel of a group, and HTP wants one for each channel of the result.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from etnpu.backends.transforms.folding.fold_constants import attributes
from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments

aten = torch.ops.aten

MOST_GROUPS = 32  # The weight and the work grow by this factor.


def ungroup_transposed_convs(module: GraphModule) -> bool:
    """Copies the weights, so it is not for a model that will be trained further."""
    stored, changed = attributes(module), False
    for op in (aten.conv_transpose2d.input, aten.conv_transpose3d.input):
        for conv in module.graph.find_nodes(op="call_function", target=op):
            named = arguments(conv)
            weight = named["weight"]
            if 1 < named["groups"] <= MOST_GROUPS and weight in stored:
                dense = Emitter(conv).constant(_block_diagonal(stored[weight].detach(), named["groups"]), "weight")
                conv.args, conv.kwargs = tuple({**named, "weight": dense, "groups": 1}.values()), {}
                if not weight.users:
                    module.graph.erase_node(weight)
                changed = True
    return changed


def _block_diagonal(weight: torch.Tensor, groups: int) -> torch.Tensor:
    blocks = weight.unflatten(0, (groups, -1))
    dense = blocks.new_zeros(groups, blocks.shape[1], groups, *blocks.shape[2:])
    dense[range(groups), :, range(groups)] = blocks
    return dense.flatten(2, 3).flatten(0, 1)
