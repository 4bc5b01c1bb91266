"""The sizes for which the memory of dynamic tensors is planned.

ExecuTorch bounds each operand of a size on its own. For a size such as `n // (n // 8)`, which a split into windows
gives, that is many times too large, and the product of a few such sizes cannot be allocated. Where it finds no bound,
it takes the example's size, and larger inputs fail.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.sym_util import eval_upper_bound
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.exir import programs_of
from etnpu._compat.private.torch import tree_leaves
from etnpu.exir.state.placement import is_for_an_npu

_MOST_COMBINATIONS = 2**22
_FUNCTIONS = {"FloorDiv": np.floor_divide, "CleanDiv": np.floor_divide, "PythonMod": np.mod}
_KNOWN_TO_SYMPY = {"Mod", "Max", "Min"}


def largest_size(size: Any) -> int:
    """The most that `size` is for any allowed input, or a bound on that where there are too many inputs to try."""
    ranges = _ranges_to_try(size) if isinstance(size, torch.SymInt) else None
    return _largest_value(size.node.expr, ranges) if ranges else eval_upper_bound(size)


def _ranges_to_try(size: Any) -> tuple[tuple[sympy.Symbol, int, int], ...] | None:
    expression, allowed = size.node.expr, size.node.shape_env.var_to_range
    functions = {type(call).__name__ for call in expression.atoms(sympy.Function)}
    ranges = tuple((symbol, allowed[symbol].lower, allowed[symbol].upper) for symbol in expression.free_symbols)
    if not functions or functions - {*_FUNCTIONS, *_KNOWN_TO_SYMPY}:
        return None
    if not all(isinstance(end, sympy.Integer) for _, *ends in ranges for end in ends):
        return None
    return ranges if math.prod(int(high - low) + 1 for _, low, high in ranges) <= _MOST_COMBINATIONS else None


@functools.lru_cache(maxsize=1024)
def _largest_value(expression: sympy.Expr, ranges: tuple[tuple[sympy.Symbol, int, int], ...]) -> int:
    # Export raises a least size of 0 or 1 to 2, but the runtime takes those too.
    values = [np.arange(0 if low <= 2 else int(low), int(high) + 1, dtype=np.float64) for _, low, high in ranges]
    function = sympy.lambdify([symbol for symbol, _, _ in ranges], expression, [_FUNCTIONS, "numpy"])
    with np.errstate(all="ignore"):
        sizes = np.asarray(function(*np.meshgrid(*values, sparse=True)))
    return int(sizes[np.isfinite(sizes)].max())  # An input for which a size divides by zero cannot run.


class LargestSizes(ConstraintBasedSymShapeEvalPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        for module in graph_module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                for spec in tree_leaves(node.meta.get("spec")):
                    if isinstance(spec, TensorSpec) and not all(isinstance(size, int) for size in spec.shape):
                        spec.shape = list(map(largest_size, spec.shape))
        return super().call(graph_module)


def with_largest_sizes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `EdgeProgramManager.to_executorch`, unless the user brings a pass of their own for the sizes."""

    @functools.wraps(stock)
    def to_executorch(self: EdgeProgramManager, config: ExecutorchBackendConfig | None = None) -> Any:
        config = config or ExecutorchBackendConfig()
        is_default = type(config.sym_shape_eval_pass) is ConstraintBasedSymShapeEvalPass
        if is_default and any(map(is_for_an_npu, programs_of(self).values())):
            config = dataclasses.replace(config, sym_shape_eval_pass=LargestSizes())
        return stock(self, config)

    return to_executorch
