"""Makes a pad of zeros part of the convolution that reads it. TOSA's can pad each side differently, at no cost."""

from __future__ import annotations

from typing import cast

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.exir import exir_ops
from etnpu.backends.transforms.ops.pads import padded_sides
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_static, shape_of

_tosa = exir_ops.backend.tosa
_KERNEL_DIMS = {_tosa.CONV2D.default: slice(1, 3), _tosa.DEPTHWISE_CONV2D.default: slice(0, 2)}
_LONGEST_STRIDE, _WIDEST_PADDING = 3, 64


def fold_pads(module: GraphModule) -> PassResult:
    folded = [node for node in module.graph.nodes if node.target in _KERNEL_DIMS and _fold(node)]
    if folded:
        module.graph.eliminate_dead_code()
        module.recompile()
    return PassResult(module, bool(folded))


def _fold(conv: Node) -> bool:
    image, weight, bias, stride, padding, dilation = cast(tuple, conv.args)
    pad = Op(image).source if is_op(image, Kind.RESHAPE) else Op(image)
    if not pad.is_(Kind.PAD) or pad.get("mode", "constant") != "constant" or pad["value"]:
        return False
    if not is_static(pad.value) or max(stride) > _LONGEST_STRIDE or not all(type(each) is int for each in padding):
        return False
    # A view between them may only add or drop dims of size 1.
    own, seen = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (pad.shape, shape_of(image)))
    if [pad.shape[dim] for dim in own] != [shape_of(image)[dim] for dim in seen]:
        return False
    shape, padding, kernel = shape_of(image), list(padding), shape_of(weight)[_KERNEL_DIMS[conv.target]]
    for dim, *sides in (each for each in padded_sides(pad) if any(each[1:])):
        if min(sides) < 0 or dim not in own or (at := seen[own.index(dim)] - 1) not in (0, 1):
            return False
        padding[2 * at : 2 * at + 2] = widths = [a + b for a, b in zip(padding[2 * at :], sides)]
        if max(widths) > min((kernel[at] - 1) * dilation[at], _WIDEST_PADDING):
            return False
        shape[at + 1] -= sum(sides)
    conv.args = (
        Builder(conv)(exir_ops.edge.aten.view_copy.default, pad["self"], shape),
        weight,
        bias,
        stride,
        padding,
        dilation,
    )
    return True
