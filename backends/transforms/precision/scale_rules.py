"""What each op needs of its operands so that its result comes out scaled.

A scale is held as its base-2 logarithm: a float64 tensor that broadcasts to the tensor that it scales. It has no dims
if it is the same for every element.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etnpu.exir.graph.encoding import FOLDED
from etnpu.exir.graph.kinds import Kind, names_of
from etnpu.exir.graph.op import Op, is_static, is_tensor, shape_of

Place = tuple[str, int | None]  # An argument's name, and a position if it is a list.
Needs = dict[Place, Tensor]  # An operand that is left out must be unscaled.
ScaleOf = Callable[[Any], Tensor]

UNSCALED = torch.zeros((), dtype=torch.float64)
_FAR = 1e6

_POINTWISE = {
    **dict.fromkeys(("add", "sub", "rsub", "maximum", "minimum", "where"), ("self", "other")),
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "abs", "neg", "triu", "tril"), ("self",)),
    **dict.fromkeys(names_of(Kind.COPY | Kind.CAST), ("self",)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("self", "min", "max")),
    "hardtanh": ("self", "min_val", "max_val"),
    "masked_fill": ("self", "value"),
    "dropout": ("input",),
}
# These mix elements, so they take one scale for all. Those of `_SPATIAL` keep channels apart.
_MIXING = {"sum", "mean", "amax", "amin", "cumsum", *names_of(Kind.LOOKUP | Kind.JOIN | Kind.PAD | Kind.SPLIT)}
_MIXING -= {"embedding"}
_SPATIAL = {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)}
_SPATIAL |= {"upsample_nearest2d", "upsample_bilinear2d"}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "var": 2.0, "std": 1.0}
_PRODUCTS = {"mul", "div", *names_of(Kind.MATMUL)}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "batch_norm"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_WEIGHTED = {"linear", "convolution", *_CONVOLUTIONS, "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_READ_NO_VALUES = {
    "_assert_tensor_metadata",
    "sym_size",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
}


def is_layer(op: Op) -> bool:
    """Whether `op` is a linear layer or a plain convolution, with stored weights."""
    if op.name != "linear" and op.name not in _CONVOLUTIONS:
        return False
    return op.operand("weight").rank >= 2 and _are_stored(op, "weight", "bias")


def channel_dim(layer: Op) -> int:
    """The dim of the channels in a layer's input and result, counted from the end."""
    return 1 - layer.operand("weight").rank


def along(values: Tensor, dim: int) -> Tensor:
    """A vector, shaped to broadcast along a dim that is counted from the end."""
    return values.reshape(-1, *[1] * (-dim - 1))


def is_scaled(scale: Tensor) -> bool:
    return bool(scale.abs().max() > 1e-9)


def operands(op: Op) -> Iterator[tuple[Place, Any]]:
    named = op.arguments if op.aten is not None else {str(at): arg for at, arg in enumerate(op.node.args)}
    for name, value in named.items():
        if isinstance(value, list | tuple):
            yield from (((name, at), item) for at, item in enumerate(value))
        else:
            yield (name, None), value


def natural_scale(op: Op, scale_of: ScaleOf) -> Tensor:
    """The scale that the result takes from its operands, unless the op can absorb theirs."""
    name = op.base_name
    if name in _PRODUCTS:
        left, right = op.args[:2]
        if _is_fixed(op, left) or _is_fixed(op, right):
            return UNSCALED
        return scale_of(left) + scale_of(right) * (-1 if name == "div" else 1)
    if name == "scaled_dot_product_attention":
        return scale_of(op["value"])
    if power := _power(op):
        return scale_of(op["self"]) * power
    if op.is_(Kind.MOVE):
        moved = _moved(op, scale_of(op["self"]))
        return UNSCALED if moved is None else moved
    carried = (scale_of(value) for _, value in _carried(op))
    return next(filter(is_scaled, carried), UNSCALED)


def needs(op: Op, result: Tensor, scale_of: ScaleOf) -> Needs | None:
    """The scales of the operands that give `result`, as near as can be to those that they have. None if none do."""
    name = op.base_name
    found: Needs | None
    if name in _READ_NO_VALUES:
        found = None if is_scaled(result) else {place: scale_of(value) for place, value in operands(op)}
    elif is_layer(op):
        found = _of_layer(op, result, scale_of(op["input"]))
    elif name in _WEIGHTED and not result.dim():
        given = _uniform(scale_of(op["input"]))
        found = _named(input=given, weight=result - given, bias=result)
    elif name == "embedding":
        found = _named(weight=result) if result.dim() <= 1 else None
    elif name in _NORMS:
        found = _of_norm(op, result, _uniform(scale_of(op["input"])))
    elif name in _PRODUCTS and not op.get("rounding_mode"):
        found = _of_product(op, result, scale_of)
    elif name == "scaled_dot_product_attention":
        found = _of_attention(op, result, scale_of)
    elif power := _power(op):
        found = _named(self=result / power) if not result.dim() else None
    elif op.is_(Kind.MOVE) and (before := _moved_back(op, result)) is not None:
        found = _named(self=before, other=scale_of(op.get("other")))
    elif (carried := list(_carried(op))) and _keeps_apart(op, result):
        found = {place: result for place, _ in carried}
    else:
        found = None
    if found is not None and all(_can_take(op, place, value, found.get(place)) for place, value in operands(op)):
        return found
    return None if is_scaled(result) else {}


def _named(**scales: Tensor) -> Needs:
    return {(name, None): scale for name, scale in scales.items()}


def _uniform(scale: Tensor) -> Tensor:
    return UNSCALED if scale.dim() else scale


def _is_fixed(op: Op, value: Any) -> bool:
    """Whether `value` is a number or a float weight, which takes a scale for free."""
    if isinstance(value, Node):
        return is_tensor(value) and _is_float(Op(value)) and op.stored.is_weight(value)
    return isinstance(value, int | float)


def _are_stored(op: Op, *names: str) -> bool:
    return all(op.get(name) is None or _is_fixed(op, op[name]) for name in names)


def _can_take(op: Op, place: Place, value: Any, scale: Tensor | None) -> bool:
    if scale is None or value is None or not is_scaled(scale):
        return True
    if isinstance(value, Node):
        is_a_number = place[0] == "value" and op.base_name == "masked_fill"
        return not (is_a_number and scale.dim()) and value.meta.get("val") is not None and _is_float(Op(value))
    return not scale.dim() or value == 0 or math.isinf(value)


def _is_float(op: Op) -> bool:
    """Codes count where they carry their encoding, whose scale then takes the factor."""
    return isinstance(op.value, Tensor) and (op.dtype.is_floating_point or FOLDED in op.node.meta)


def _carried(op: Op) -> Iterator[tuple[Place, Any]]:
    """The operands of an op that is linear in all of them together, or at least positively homogeneous."""
    name = op.base_name
    is_mixing = name in _MIXING or name in _SPATIAL or (name == "linalg_vector_norm" and op["ord"] != 0)
    if name == "getitem":
        names: tuple[str, ...] = ("0",) if Op(op.node.all_input_nodes[0]).name in _MIXING else ()
    else:
        names = ("self", "input", "tensors", "value") if is_mixing else _POINTWISE.get(name, ())
    if names and _is_float(op):
        yield from ((place, value) for place, value in operands(op) if place[0] in names)


def _keeps_apart(op: Op, scale: Tensor) -> bool:
    """Whether no two elements with different scales meet in the op."""
    name = op.base_name
    if name in _SPATIAL:
        return all(size == 1 for size in scale.shape[-int(name[-2]) :])
    return name in _POINTWISE or not scale.dim()


def _power(op: Op) -> float | None:
    if op.base_name != "pow":
        return _POWERS.get(op.base_name)
    exponent = op["exponent"]
    if isinstance(exponent, Node):
        exponent = op.operand("exponent").constant
        exponent = float(exponent) if exponent is not None and exponent.numel() == 1 else None
    return exponent if is_tensor(op["self"]) else None


def _channels(scale: Tensor, dim: int, count: int) -> Tensor | None:
    """One value for each channel, if the scale varies along no other dim."""
    is_per_channel = scale.dim() == -dim and scale.numel() == len(scale)
    return scale.flatten().expand(count) if is_per_channel or not scale.dim() else None


def _of_layer(op: Op, result: Tensor, given: Tensor) -> Needs | None:
    if not result.dim() and not given.dim():
        return _named(input=given, weight=result - given, bias=result)
    (count, width, *window), dim, groups = op.operand("weight").shape, channel_dim(op), op.get("groups", 1)
    rows, columns = _channels(result, dim, count), _channels(given, dim, width * groups)
    if rows is None:
        return None
    if columns is None:
        given, columns = UNSCALED, UNSCALED.expand(width * groups)
    weight = rows[:, None] - columns.reshape(groups, width).repeat_interleave(count // groups, 0)
    return _named(input=given, weight=weight.reshape(count, width, *[1] * len(window)), bias=rows)


def _of_norm(op: Op, result: Tensor, given: Tensor) -> Needs | None:
    if op.name == "batch_norm":
        if op["training"] or not _are_stored(op, "running_mean", "running_var"):
            return None
        absorbed = _named(input=given, eps=2 * given, running_mean=given, running_var=2 * given)
    else:
        absorbed = _named(input=given, eps=2 * given)
    if not is_scaled(result):
        return absorbed
    if op["weight"] is None or not _are_stored(op, "weight", "bias"):
        return None
    if op.name in ("batch_norm", "group_norm"):
        gain = _channels(result, 1 - op.rank, op.shape[1])
    else:
        gain = result if result.dim() <= op.operand("weight").rank else None
    return None if gain is None else absorbed | _named(weight=gain, bias=gain)


def _of_product(op: Op, result: Tensor, scale_of: ScaleOf) -> Needs | None:
    (first, left), (second, right) = list(operands(op))[:2]
    sign = -1 if op.base_name == "div" else 1
    has_left, has_right = scale_of(left), scale_of(right)
    if op.base_name not in ("mul", "div"):
        if not _follows_columns(result, right):
            return None
        has_left, has_right = _uniform(has_left), _uniform(has_right)
    by_left = {first: result - sign * has_right, second: has_right}
    by_right = {first: has_left, second: sign * (result - has_left)}
    if op.base_name not in ("mul", "div") and result.dim():
        return by_right
    if left is right and sign == 1:
        return {first: result / 2, second: result / 2}
    options = [(left, by_left[first], by_left), (right, by_right[second], by_right)]
    return min(options, key=lambda option: _effort(op, option[0], option[1], scale_of))[2]


def _follows_columns(scale: Tensor, right: Any) -> bool:
    """Whether the scale of a matrix product can be that of its right operand."""
    if not scale.dim():
        return True
    return len(shape_of(right)) >= max(2, scale.dim()) and all(size == 1 for size in scale.shape[-2:-1])


def _effort(op: Op, value: Any, scale: Tensor, scale_of: ScaleOf) -> float:
    """How many ops lie between a factor of a product and something that takes `scale` for free."""
    if not isinstance(value, Node):
        return math.inf if scale.dim() else 0
    if not _is_float(Op(value)):
        return math.inf
    if is_scaled(scale_of(value)):
        return 2 * _FAR
    source, steps = Op(value, op.stored), 0
    while not (source.is_weight or is_layer(source) or source.name in _NORMS):
        is_carrier = source.is_(Kind.MOVE) or source.base_name in _PRODUCTS or any(_carried(source))
        if len(source.node.users) > 1 or not is_carrier:
            return _FAR
        source, steps = source.source, steps + 1
    return steps + (not source.is_weight)


def _of_attention(op: Op, result: Tensor, scale_of: ScaleOf) -> Needs | None:
    is_grouped = op.operand("value").shape[:-2] != op.shape[:-2]
    if not _follows_columns(result, op["value"]) or (is_grouped and result.dim() > 2):
        return None
    if op["scale"] is None and not is_static(op.operand("query").value):
        return _named(value=result)
    query, key = _uniform(scale_of(op["query"])), _uniform(scale_of(op["key"]))
    return _named(query=query, key=key, scale=-query - key, value=result)


def implied_value(op: Op, name: str) -> float | None:
    """The number that an argument of None stands for."""
    if name == "eps":
        return torch.finfo(op.dtype).eps
    return op.operand("query").shape[-1] ** -0.5 if name == "scale" else None


def compact(scale: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to the same scales."""
    for dim in range(scale.dim()):
        if not is_scaled(scale - scale.narrow(dim, 0, 1)):
            scale = scale.narrow(dim, 0, 1)
    while scale.dim() and len(scale) == 1:
        scale = scale[0]
    return scale.clone()


def _rearranged(op: Op, values: Tensor) -> Tensor:
    return op.aten(values.contiguous(), *op.node.args[1:], **op.node.kwargs)


def _can_trace(op: Op) -> bool:
    return len(op.node.all_input_nodes) == 1 and all(is_static(tensor) and tensor.numel() for tensor in op.tensors)


def _moved(op: Op, scale: Tensor) -> Tensor | None:
    if not _is_float(op) or op.dtype != op.source.dtype:
        return None
    if not scale.dim():
        return scale
    return compact(_rearranged(op, scale.expand(op.source.shape))) if _can_trace(op) else None


def _moved_back(op: Op, scale: Tensor) -> Tensor | None:
    if not scale.dim() or not _can_trace(op):
        return _moved(op, scale)
    before = torch.zeros(op.source.shape, dtype=scale.dtype)
    places = _rearranged(op, torch.arange(before.numel()).view(before.shape))
    before.view(-1)[places] = scale.expand(op.shape)
    return None if is_scaled(before.view(-1)[places] - scale) else compact(before)
