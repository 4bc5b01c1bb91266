"""Gives the tensors that can carry a mask observers that ignore it, once a backend's quantizer has annotated them.

Qualcomm's turns `finfo.min` and `-inf` into the width of the integer range, and Arm's into -256. That makes one
quantization step of the attention scores about 1.0.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from networkx.utils import UnionFind
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver, HistogramObserver
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu.backends.transforms.precision.annotations import observer_class, observer_options, set_spec, specs_of
from etnpu.backends.transforms.precision.mask_observer import MASK_OBSERVERS, MaskedScores, MaskMinMaxObserver
from etnpu.backends.transforms.precision.masks import (
    KEEP_ORDER,
    MOVES,
    after_mask_values,
    carriers,
    mask_gains,
    softmax_inputs,
)
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op, same_shape, shape_of
from etnpu.exir.graph.provenance import get_note
from etnpu.exir.graph.stored import Stored

FINITE_MASK = 6e4  # Just under the values that stock replaces.
_ARMS_NOTE, _ARMS_INFINITY = "_arm_annotation_info", -256.0
_ARMS_OBSERVERS = {**MASK_OBSERVERS, HistogramObserver: MaskMinMaxObserver}  # A histogram is its default.


def prepare_masks(module: GraphModule) -> None:
    """Also gives the module its own copy of each tensor with huge values, into which Qualcomm's quantizer writes."""
    observed, stored = observe_masks(module), Stored(module)
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = stored.tensor(node)
        if tensor is not None and tensor.is_floating_point() and (tensor.abs() >= FP16_MAX).any():
            own = tensor.detach().clamp(-FINITE_MASK, FINITE_MASK) if node in observed else tensor.detach().clone()
            stored.replace(node, own)


def with_arms_masks(prepare: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends torchao's `prepare`, which makes the observers, for a graph that Arm's quantizer has annotated."""

    @functools.wraps(prepare)
    def masks_first(model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        if any(get_note(node, _ARMS_NOTE) for node in model.graph.nodes):
            stored = Stored(model)
            for node in observe_masks(model, _ARMS_OBSERVERS):
                _make_huge(Op(node, stored))
        return prepare(model, *args, **kwargs)

    return masks_first


def _make_huge(op: Op) -> None:
    """Gives each mask in a constant one finite value, which an observer can tell from data."""
    if op.node.op == "get_attr" and (tensor := op.constant) is not None:
        values = tensor.detach().masked_fill(tensor == _ARMS_INFINITY, -FINITE_MASK)
        op.stored.replace(op.node, values.clamp_(-FINITE_MASK, FINITE_MASK))
    elif op.name in ("full", "full_like", "scalar_tensor"):
        op.node.args = tuple(-FINITE_MASK if arg == _ARMS_INFINITY else arg for arg in op.node.args)


def observe_masks(module: GraphModule, observers: Mapping[type, Any] = MASK_OBSERVERS) -> set[Node]:
    """Changes the annotations of the tensors that can carry a mask, and returns those tensors."""
    inputs = {node: dim for node, dim in softmax_inputs(module).items() if _is_read_quantized(node)}
    gains, related = mask_gains(module), UnionFind(inputs)
    for node in gains:
        related.union(node, *(operand for operand, _ in carriers(Op(node))))

    observed, hiding = set[Node](), after_mask_values(gains, Stored(module))
    for group in related.to_sets():
        # A fixed range, such as that of the tanh in soft-capped scores, is not set by what it observes.
        places = [
            (n, owner, spec)
            for n in group
            for owner, spec in specs_of(n)
            if observer_class(spec) is not FixedQParamsObserver
        ]
        lengths = [shape_of(node)[inputs[node]] for node in group if node in inputs]
        if not lengths or not places or not all(observer_class(spec) in observers for *_, spec in places):
            continue  # Training, or an observer that the user chose.
        scores = MaskedScores(max(n if isinstance(n, int) else n.node.hint or 1 for n in lengths))
        for node, owner, spec in places:
            options = observer_options(spec)
            role = {"feeds_softmax": bool(_input_behind(node, inputs, MOVES)), "sees_rows": _has_rows(node, inputs)}
            observer = observers[observer_class(spec)].with_args(
                **options, **role, may_hide=node in hiding, scores=scores, gain=gains[node]
            )
            set_spec(node, owner, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer))
        observed |= group
    return observed


def _is_read_quantized(node: Node) -> bool:
    return any(Q_ANNOTATION_KEY in user.meta for user in node.users)


def _input_behind(node: Node, inputs: Collection[Node], through: Collection[Any]) -> Node | None:
    """The softmax's input that `node` becomes with nothing more added to it."""
    while node not in inputs:
        if len(node.users) != 1 or not is_op(user := next(iter(node.users)), *through):
            return None
        node = user
    return node


def _has_rows(node: Node, inputs: Mapping[Node, int]) -> bool:
    """Whether only a softmax reads `node`, along its last dim."""
    scores = _input_behind(node, inputs, KEEP_ORDER)
    if scores is None or inputs[scores] not in (-1, len(shape_of(scores)) - 1):
        return False
    is_private = len(scores.users) == 1 + any(user in inputs for user in scores.users)
    return is_private and same_shape(shape_of(node)[-1:], shape_of(scores)[-1:])
