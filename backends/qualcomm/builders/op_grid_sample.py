"""GridSample reads its grid as PyTorch lays it out, so the grid needs no transpose."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from etnpu.backends.qualcomm.builders.op_sequence import OpSequence

HAS_PLAIN_GRID = "etnpu_has_plain_grid"


def taking_plain_grid(stock: Any) -> type:
    """Extends the builder of `grid_sampler`, which expects the grid transposed like the image and undoes that."""

    class GridSample(stock):
        def define_node(self, node: Node, nodes_to_wrappers: Any) -> Any:
            if not node.meta.get(HAS_PLAIN_GRID):
                return super().define_node(node, nodes_to_wrappers)
            grid = self.get_node(node.args[1])
            tensor = OpSequence(self, node, nodes_to_wrappers).tensor(grid, self.get_tensor(grid, grid))
            nodes_to_wrappers[f"{node.name}_transpose"] = {0: tensor}  # Where stock looks for the undone grid.
            _transpose, sample = super().define_node(node, nodes_to_wrappers)
            return sample

    return GridSample
