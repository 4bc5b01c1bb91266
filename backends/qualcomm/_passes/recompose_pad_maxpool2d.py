"""Moves a max pool's padding into a pad of the lowest value, since QNN's pool pads with zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema import HtpArch
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm._passes.missing_ops.average_pools import per_dim
from etnpu.backends.qualcomm.builders.encoding import encoded_range
from etnpu.backends.transforms.folding.constant_analysis import is_static
from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments
from etnpu.exir.backend.reasons import Cause, Reason, pin_to_cpu

_aten = exir_ops.edge.aten
_POOL = _aten.max_pool2d_with_indices.default


class RecomposePadMaxPool2d(PassBase):
    """Keeps the output size under `ceil_mode`, and leaves a pool whose indices are used, as padding shifts them."""

    def __init__(self, compiler_specs: list[Any] | None = None) -> None:
        # V68 turns any fp16 padding of a pool into zeros, that of `ceil_mode` too.
        self._always_repeats_edges = compiler_specs is not None and _architecture(compiler_specs) == HtpArch.V68

    def call(self, graph_module: GraphModule) -> PassResult:
        pools = graph_module.graph.find_nodes(op="call_function", target=_POOL)
        for pool in pools:  # The builder reads the stride by position, and `F.max_pool2d(x, 2)` gives none.
            given = arguments(pool)
            pool.args, pool.kwargs = tuple({**given, "stride": given["stride"] or given["kernel_size"]}.values()), {}
        padded = [p for p in pools if self._is_padded(p) and all(u.args[1] == 0 for u in p.users)]
        for pool in padded:
            _pad_first(pool, self._always_repeats_edges)
        if pools:
            graph_module.recompile()
        return PassResult(graph_module, bool(pools))

    def _is_padded(self, pool: Node) -> bool:
        given = arguments(pool)
        overhangs_zeros = given["ceil_mode"] and self._always_repeats_edges and QCOM_QUANT_ATTRS not in pool.meta
        return any(given["padding"]) or overhangs_zeros


def _architecture(compiler_specs: list[Any]) -> HtpArch:
    return flatbuffer_to_option(generate_qnn_executorch_option(compiler_specs)).soc_info.htp_info.htp_arch


def taking_compiler_specs(init: Callable[..., None]) -> Callable[..., None]:
    """Extends stock's pass. The pass manager hands the specs to a pass whose signature asks for them."""

    def __init__(self: Any, compiler_specs: list[Any] | None = None) -> None:
        init(self)
        self.compiler_specs = compiler_specs

    return __init__


def for_stock_pass(stock: Any) -> RecomposePadMaxPool2d:
    return RecomposePadMaxPool2d(getattr(stock, "compiler_specs", None))


def misses_end_padding(pool: dict[str, Any], starts: Sequence[int]) -> bool:
    """Whether HTP's fp16 pool would read stale data in place of the end of a pad that starts with these amounts."""
    is_even = any(size % 2 == 0 for size in per_dim(pool["kernel_size"], 2))
    return is_even and 2 in per_dim(pool["stride"] or pool["kernel_size"], 2) and any(start % 2 for start in starts)


def _pad_first(pool: Node, always_repeats_edges: bool) -> None:
    given = arguments(pool)
    x = given["self"]
    kernel, before, dilation = (per_dim(given[name], 2) for name in ("kernel_size", "padding", "dilation"))
    stride = per_dim(given["stride"] or kernel, 2)
    after = before
    if given["ceil_mode"]:
        sizes, windows = x.meta["val"].shape[-2:], pool.meta["val"][0].shape[-2:]
        if not all(isinstance(size, int) for size in sizes):
            pin_to_cpu(pool, Reason(Cause.SHAPE, "a padded max pool with ceil_mode needs a static height and width"))
            return
        # Up to the last window, as PyTorch drops one that would start in the padding. With less padding at the end
        # than at the start, HTP returns zeros in the last column.
        reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(windows, stride, kernel, dilation)]
        after = [max(end - start - size, start) for end, start, size in zip(reach, before, sizes)]

    encoding, emit = pool.meta.get(QCOM_QUANT_ATTRS), Emitter(pool)
    is_lost = not encoding and (always_repeats_edges or misses_end_padding(given, before))
    if is_lost and dilation == [1, 1] and is_static(x.meta["val"]):
        pad = _with_repeated_edges(emit, x, before, after)
    else:
        lowest = encoded_range(encoding)[0] if encoding else -math.inf
        pad = emit(_aten.constant_pad_nd.default, x, [before[1], after[1], before[0], after[0]], lowest)
    if encoding:
        pad.meta[QCOM_QUANT_ATTRS] = encoding
    pool.args, pool.kwargs = (pad, kernel, stride, [0, 0], dilation, False), {}


def _with_repeated_edges(emit: Emitter, x: Node, before: Sequence[int], after: Sequence[int]) -> Node:
    """A window that reaches the padding holds the edge too, so copies of the edge change no maximum."""
    shape = x.meta["val"].shape
    for dim, start, end in zip(range(len(shape) - 2, len(shape)), before, after):
        first, last = ((0, 1), start), ((shape[dim] - 1, shape[dim]), end)
        head, tail = ([emit(_aten.slice_copy.Tensor, x, dim, *span)] * n if n else [] for span, n in (first, last))
        x = emit(_aten.cat.default, [*head, x, *tail], dim) if head or tail else x
    return x
