"""Lets an error in the user's model out of the pass manager as what it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

Transform = Callable[[Any, GraphModule], GraphModule]


def raising_value_errors(stock: Transform) -> Transform:
    """Extends `QnnPassManager._transform`, which hides whatever a pass raises behind a bare `Exception`."""

    def transform(manager: Any, graph_module: GraphModule) -> GraphModule:
        try:
            return stock(manager, graph_module)
        except Exception as error:
            if type(error) is Exception and isinstance(error.__cause__, ValueError):
                raise error.__cause__ from None
            raise

    return transform
