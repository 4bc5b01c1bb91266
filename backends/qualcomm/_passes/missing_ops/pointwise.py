"""Elementwise ops and small products that QNN has no builder for, cannot quantize, or computes wrongly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etnpu.backends.transforms.folding.constant_analysis import is_static, viewed_by
from etnpu.backends.transforms.rewrite.emitter import arguments
from etnpu.backends.transforms.rewrite.rules import DialectEmitter, Rule, base_name, dtype_of, on_floats

aten = torch.ops.aten

# A fit of erf(x) by tanh(x * (a + b * x**2 + c * x**4)). Its error, 4e-5, is a tenth of fp16's.
_ERF = (1.12814336, 0.10408119, -0.00178650)
_ERF_SATURATES = 3.2
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_SOFTPLUS_IS_LINEAR = 15  # From here on, softplus(x) and x are the same in fp32.
LARGEST_TRIANGLE = 1 << 20  # Elements of the mask that `tril` stores.


def _times(emit: DialectEmitter, node: Node, factor: float) -> Node:
    return node if factor == 1 else emit(aten.mul.Tensor, node, factor)


def _erf(node: Node, emit: DialectEmitter) -> Node:
    x = emit(aten.clamp.default, node.args[0], -_ERF_SATURATES, _ERF_SATURATES)
    square, (a, b, c) = emit(aten.mul.Tensor, x, x), _ERF
    slope = emit(aten.add.Tensor, _times(emit, square, c), b)
    slope = emit(aten.add.Tensor, emit(aten.mul.Tensor, square, slope), a)
    return emit(aten.tanh.default, emit(aten.mul.Tensor, x, slope))


def _scaled_elu(node: Node, emit: DialectEmitter) -> Node | None:
    """Stock's builder reads only alpha, so SELU and CELU come out wrong."""
    named, is_in_place = arguments(node), base_name(node).endswith("_")
    if base_name(node).startswith("selu"):
        alpha, scale, input_scale = _SELU_ALPHA, _SELU_SCALE, 1
    else:
        alpha, scale = named["alpha"], named.get("scale", 1)
        input_scale = named["input_scale"] if "input_scale" in named else 1 / alpha
    if scale == input_scale == 1:
        return None
    x = named["self"]
    below = emit(aten.exp.default, _times(emit, emit(aten.clamp.default, x, None, 0), input_scale))
    below = _times(emit, emit(aten.sub.Tensor, below, 1), alpha)
    result = _times(emit, emit(aten.add.Tensor, emit(aten.relu.default, x), below), scale)
    return emit(aten.copy_.default, x, result) if is_in_place else result


def _smooth_relu(emit: DialectEmitter, x: Any) -> Node:
    """log(1 + exp(x)), with no large intermediate to overflow or to coarsen a quantized range."""
    tail = emit(aten.exp.default, emit(aten.neg.default, emit(aten.abs.default, x)))
    return emit(aten.add.Tensor, emit(aten.relu.default, x), emit(aten.log.default, emit(aten.add.Tensor, tail, 1)))


def _softplus(node: Node, emit: DialectEmitter) -> Node | None:
    named = arguments(node)
    if named["threshold"] < _SOFTPLUS_IS_LINEAR or not named["beta"]:
        return None
    return _times(emit, _smooth_relu(emit, _times(emit, named["self"], named["beta"])), 1 / named["beta"])


def _mish(node: Node, emit: DialectEmitter) -> Node:
    return emit(aten.mul.Tensor, node.args[0], emit(aten.tanh.default, _smooth_relu(emit, node.args[0])))


def _log_sigmoid(node: Node, emit: DialectEmitter) -> Node:
    return emit(aten.neg.default, _smooth_relu(emit, emit(aten.neg.default, node.args[0])))


def _clamp_by_tensors(node: Node, emit: DialectEmitter) -> Node | None:
    if len(node.all_input_nodes) < 2:
        return None
    named = arguments(node)
    result = named["self"]
    for bound, op in (("min", aten.maximum.default), ("max", aten.minimum.default)):
        result = result if named.get(bound) is None else emit(op, result, named[bound])
    return result


def _add_product(node: Node, emit: DialectEmitter) -> Node:
    named = arguments(node)
    op = aten.mul.Tensor if base_name(node) == "addcmul" else aten.div.Tensor
    return emit(aten.add.Tensor, named["self"], _times(emit, emit(op, *node.args[1:3]), named["value"]))


def _lerp(node: Node, emit: DialectEmitter) -> Node:
    start, end, weight = arguments(node).values()
    return emit(aten.add.Tensor, start, emit(aten.mul.Tensor, emit(aten.sub.Tensor, end, start), weight))


def _baddbmm(node: Node, emit: DialectEmitter) -> Node:
    named = arguments(node)
    product = _times(emit, emit(aten.bmm.default, named["batch1"], named["batch2"]), named["alpha"])
    return emit(aten.add.Tensor, product, _times(emit, named["self"], named["beta"])) if named["beta"] else product


def _outer(node: Node, emit: DialectEmitter) -> Node:
    column, row = (emit(aten.unsqueeze.default, vector, dim) for vector, dim in zip(node.args, (1, 0)))
    return emit(aten.mul.Tensor, column, row)


def _lower_triangle(node: Node, emit: DialectEmitter) -> Node | None:
    named, value = arguments(node), node.meta["val"]
    if not is_static(value) or not 0 < value.shape[-2:].numel() <= LARGEST_TRIANGLE:
        return None
    kept = emit.constant(torch.ones(value.shape[-2:], dtype=torch.bool).tril(named["diagonal"]))
    return emit(aten.where.self, kept, named["self"], 0)


def _shift(node: Node, emit: DialectEmitter) -> Node | None:
    number, bits = node.args
    if dtype_of(node) not in (torch.int32, torch.int64) or not isinstance(bits, int) or not 0 <= bits < 31:
        return None
    is_left = base_name(node) in ("__lshift__", "bitwise_left_shift")
    return emit(aten.mul.Tensor if is_left else aten.floor_divide.default, number, 1 << bits)


def _one_hot(node: Node, emit: DialectEmitter) -> Node | None:
    named = arguments(node)
    if not isinstance(named["num_classes"], int) or named["num_classes"] < 1:
        return None
    classes = emit.constant(torch.arange(named["num_classes"]))
    return emit.cast(emit(aten.eq.Tensor, emit(aten.unsqueeze.default, named["self"], -1), classes), torch.int64)


def _out_of_place(node: Node, emit: DialectEmitter) -> Node | None:
    """The quantizer knows few in-place ops. Where nothing else can see the write, it need not be one."""
    target: Any = node.args[0]
    op = getattr(getattr(aten, base_name(node)[:-1]), node.target._overloadname, None)  # type: ignore[union-attr]
    is_fresh = isinstance(target.target, torch._ops.OpOverload) and not viewed_by(target) and len(target.users) == 1
    return emit(op, *node.args, **node.kwargs) if op is not None and is_fresh else None


_IN_PLACE = ("sub", "div", "pow", "neg", "abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "gelu")
_IN_PLACE_TOO = ("clamp", "clamp_min", "clamp_max", "clip", "elu", "selu", "celu", "mish", "addcmul", "lerp", "tril")
OUT_OF_PLACE: dict[str, Rule] = on_floats({f"{name}_": _out_of_place for name in (*_IN_PLACE, *_IN_PLACE_TOO)})

RULES: dict[str, Rule] = {
    **dict.fromkeys(("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift"), _shift),
    "one_hot": _one_hot,
    **on_floats(
        {
            **dict.fromkeys(("erf", "special_erf"), _erf),
            **dict.fromkeys(("elu", "selu", "celu", "elu_", "selu_", "celu_"), _scaled_elu),
            **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), _clamp_by_tensors),
            **dict.fromkeys(("addcmul", "addcdiv"), _add_product),
            "exp2": lambda node, emit: emit(aten.exp.default, emit(aten.mul.Tensor, node.args[0], math.log(2))),
            "softplus": _softplus,
            "mish": _mish,
            "log_sigmoid": _log_sigmoid,
            "lerp": _lerp,
            "baddbmm": _baddbmm,
            "outer": _outer,
            "tril": _lower_triangle,
        }
    ),
}
