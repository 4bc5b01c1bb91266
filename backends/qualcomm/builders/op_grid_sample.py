"""GridSample reads its grid as PyTorch lays it out, so the grid needs no transpose."""

from __future__ import annotations

from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
from torch.fx import Node

HAS_PLAIN_GRID = "etnpu_has_plain_grid"


def taking_plain_grid(stock: Any) -> type:
    """Extends the builder of `grid_sampler`, which expects the grid transposed like the image and undoes that."""

    class GridSample(stock):
        def define_node(self, node: Node, nodes_to_wrappers: Any) -> Any:
            if not node.meta.get(HAS_PLAIN_GRID):
                return super().define_node(node, nodes_to_wrappers)
            grid, native = self.get_node(node.args[1]), qnn.Qnn_TensorType_t.QNN_TENSOR_TYPE_NATIVE
            tensor = self.define_tensor(grid, node, self.get_tensor(grid, grid), native, nodes_to_wrappers)
            nodes_to_wrappers[f"{node.name}_transpose"] = {0: tensor}  # Where stock looks for the undone grid.
            _transpose, sample = super().define_node(node, nodes_to_wrappers)
            return sample

    return GridSample
