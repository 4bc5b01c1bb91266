"""Rank reduction to HTP's limits: five dims, and four for many ops."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etnpu.backends.transforms.ops.statistics import reduced_dims
from etnpu.backends.transforms.reduce_rank import ReduceRank
from etnpu.exir.graph.kinds import Kind, is_dequantize, is_op
from etnpu.exir.graph.op import Op

_REFUSED_IN_FIVE = (  # by HTP's check, in fp16 or in 8a8w
    "tanh gelu log sqrt sin cos neg floor ceil round sign atan elu hardswish hardsigmoid maximum minimum bitwise_or"
    " log_softmax _log_softmax cumsum argmax topk layer_norm native_layer_norm rms_norm pixel_shuffle"
)
_LOWERED_TO_THE_LIKE = (
    "__or__ bitwise_and __and__ bitwise_xor __xor__ argmin pixel_unshuffle softplus mish selu celu log_sigmoid log2"
    " log10 log1p tan asin acos atan2 trunc remainder fmod floor_divide"
)
_ADDS_A_DIM = "repeat_interleave"
_WRONG_IN_FIVE = "where masked_fill expand expand_as broadcast_to index index_put embedding"  # in some shapes
_AT_MOST_FOUR = frozenset(f"{_REFUSED_IN_FIVE} {_WRONG_IN_FIVE} {_LOWERED_TO_THE_LIKE} {_ADDS_A_DIM}".split())


class ReduceHtpRank(ReduceRank):
    def max_rank_of(self, node: Node) -> int:
        tests = _is_listed, _computes_integers, _is_scaled_then_reshaped, _reduces_the_batch
        return 4 if any(test(node) for test in tests) else super().max_rank_of(node)


def _is_listed(node: Node) -> bool:
    return Op(node).base_name in _AT_MOST_FOUR


def _computes_integers(node: Node) -> bool:
    """In five dims, HTP's integer sums are wrong and its casts crash. Quantized codes are another matter."""
    if node.op != "call_function" or is_op(node, Kind.RESHAPE | Kind.CONVERSION):
        return False
    holds_codes = any(map(is_dequantize, node.users))
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64) and not holds_codes


def _is_scaled_then_reshaped(node: Node) -> bool:
    """HTP accepts a product with one number in five dims, and then can fail to compile a reshape of it."""
    if Op(node).base_name not in ("mul", "div"):
        return False
    values = [x.meta.get("val") if isinstance(x, Node) else x for x in node.args]
    scaled = any(not isinstance(x, torch.Tensor) or statically_known_true(x.numel() == 1) for x in values)
    return scaled and any(is_op(user, Kind.RESHAPE) or _is_listed(user) for user in node.users)


def _reduces_the_batch(node: Node) -> bool:
    """In five dims, a quantized sum over the first and another is wrong."""
    if Op(node).base_name not in ("sum", "mean", "amax", "amin") or not node.all_input_nodes:
        return False
    op = Op(node)
    return op.source.rank == 5 and any(dim % 5 == 0 for dim in reduced_dims(op))
