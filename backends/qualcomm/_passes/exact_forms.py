"""Rewrites the forms of pooling, resizing and ELU that HTP computes wrongly into those that it gets right."""

from __future__ import annotations

import math
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, PassResult
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from etnpu.backends.transforms.constant_analysis import is_static
from etnpu.backends.transforms.emitter import arguments
from etnpu.backends.transforms.rules import DialectEmitter, Rule, apply_rules, base_name, dtype_of, is_dequantized

aten = torch.ops.aten

_SELU = {"alpha": 1.6732632423543772, "scale": 1.0507009873554805, "input_scale": 1}


class ExactForms(ExportPass):
    def call(self, graph_module: GraphModule) -> PassResult:
        with unset_fake_temporarily():
            return PassResult(graph_module, apply_rules(graph_module, _RULES))


def has_inexact_window(node: Node) -> bool:
    """Whether an average pool has a divisor of its own, a window past the padding, or padding that HTP misplaces."""
    named, sizes = arguments(node), _pooled_sizes(node)
    kernel, padding = _per_dim(node, "kernel_size"), _per_dim(node, "padding")
    is_plain = len(kernel) == 2 and kernel[0] == kernel[1] <= min(sizes) and kernel[0] % 2 == 1
    return bool(named.get("divisor_override") or any(_overhang(node)) or (any(padding) and not is_plain))


def _average_pool(node: Node, emit: DialectEmitter) -> Node | None:
    """Pads with zeros, averages whole windows, and corrects each window's divisor."""
    if not has_inexact_window(node):
        return None
    named, kernel, stride = arguments(node), _per_dim(node, "kernel_size"), _per_dim(node, "stride")
    sides = [(pad, pad + more) for pad, more in zip(_per_dim(node, "padding"), _overhang(node))]
    widths = [width for side in reversed(sides) for width in side]
    ones = torch.ones(1, *_pooled_sizes(node), dtype=torch.float64)
    pool: Any = node.target
    correction = pool(**{**named, "self": ones}) / pool(aten.constant_pad_nd(ones, widths), kernel, stride)

    padded = emit(aten.pad.default, named["self"], widths) if any(widths) else named["self"]
    pooled = emit(pool, padded, kernel, stride) if len(kernel) == 3 else _convolve(emit, padded, kernel, stride)
    pooled = emit.reshape(pooled, list(node.meta["val"].shape))
    if torch.allclose(correction, torch.ones_like(correction)):
        return pooled
    factors = correction.to(dtype_of(node))
    return emit(
        aten.mul.Tensor, pooled, emit.constant(factors[None] if node.meta["val"].dim() > ones.dim() else factors)
    )


def _convolve(emit: DialectEmitter, source: Node, kernel: list[int], stride: list[int]) -> Node:
    """The windows' means by a depthwise convolution. HTP would fuse a pad and a pool into the form that is wrong."""
    channels, *sizes = source.meta["val"].shape[-len(kernel) - 1 :]
    batch = source.meta["val"].numel() // (channels * math.prod(sizes))
    sizes, kernel, stride = ([1, *values][-2:] for values in (sizes, kernel, stride))
    weight = emit.constant(torch.full((channels, 1, *kernel), 1 / math.prod(kernel), dtype=dtype_of(source)))
    image = emit.reshape(source, [batch, channels, *sizes])
    return emit(aten.conv2d.default, image, weight, None, stride, [0, 0], [1, 1], channels)


def _per_dim(node: Node, name: str) -> list[int]:
    named = arguments(node)
    values = named[name] or named["kernel_size"] if name == "stride" else named[name]
    values = [values] if isinstance(values, int) else list(values)
    return values * len(_pooled_sizes(node)) if len(values) == 1 else values


def _pooled_sizes(node: Node) -> list[int]:
    dims = int(base_name(node)[-2])  # as in avg_pool2d
    return list(arguments(node)["self"].meta["val"].shape[-dims:])


def _overhang(node: Node) -> list[int]:
    """How far the last window reaches past the padding, which `ceil_mode` allows."""
    sizes = _pooled_sizes(node)
    windows = zip(node.meta["val"].shape[-len(sizes) :], _per_dim(node, "kernel_size"), _per_dim(node, "stride"))
    ends = [(count - 1) * stride + kernel for count, kernel, stride in windows]
    return [max(0, end - size - 2 * pad) for end, size, pad in zip(ends, sizes, _per_dim(node, "padding"))]


def _nearest(node: Node, emit: DialectEmitter) -> Node | None:
    """QNN's builder samples at the centres of pixels and torch at their corners. Whole factors agree."""
    result: Any = node.args[0]
    height, width = result.meta["val"].shape[2:]
    resize: Any = node.target
    picks = {
        dim: resize(torch.arange(float(size)).view(shape).expand(1, 1, height, width), *node.args[1:], **node.kwargs)
        for dim, size, shape in ((2, height, (-1, 1)), (3, width, (1, -1)))
    }
    rows, columns = picks[2][0, 0, :, 0].int(), picks[3][0, 0, 0].int()
    if _repeats_evenly(rows, height) and _repeats_evenly(columns, width):
        return None
    for dim, index in ((2, rows), (3, columns)):
        result = emit(aten.index_select.default, result, dim, emit.constant(index.contiguous()))
    return result


def _repeats_evenly(index: torch.Tensor, size: int) -> bool:
    return index.tolist() == [position for position in range(size) for _ in range(len(index) // size)]


def _elu(node: Node, emit: DialectEmitter) -> Node | None:
    """QNN's Elu has an alpha and no scales. Stretching both of its axes gives the other two."""
    named = arguments(node)
    if base_name(node) != "elu":
        named |= _SELU if base_name(node) == "selu" else {"scale": 1, "input_scale": 1 / named["alpha"]}
    scale, stretch = named["scale"], named["input_scale"]
    if scale == stretch == 1 or stretch <= 0:
        return None
    source = named["self"] if stretch == 1 else emit(aten.mul.Tensor, named["self"], stretch)
    return emit(aten.mul.Tensor, emit(aten.elu.default, source, named["alpha"] * stretch), scale / stretch)


def _on_float_graphs(rule: Rule) -> Rule:
    """New ops between a DQ and a Q would have no encodings, and new constants need static sizes."""

    def guarded(node: Node, emit: DialectEmitter) -> Node | None:
        source, *sizes = node.all_input_nodes
        return None if sizes or is_dequantized(source) or not is_static(source.meta["val"]) else rule(node, emit)

    return guarded


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("avg_pool1d", "avg_pool2d", "avg_pool3d"), _on_float_graphs(_average_pool)),
    **dict.fromkeys(("elu", "selu", "celu"), _on_float_graphs(_elu)),
    "upsample_nearest2d": _on_float_graphs(_nearest),
}
