"""Gives the tensors that can carry a mask observers that ignore it, once a backend's quantizer has annotated them.

Qualcomm's turns `finfo.min` and `-inf` into the width of the integer range, and Arm's into -256. That makes one
quantization step of the attention scores about 1.0.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import torch
from networkx.utils import UnionFind
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu.backends.transforms.precision.annotations import observer_class, observer_options, set_spec, specs_of
from etnpu.backends.transforms.precision.mask_observer import MASK_OBSERVERS, MaskedScores
from etnpu.backends.transforms.precision.masks import MOVES, RESHAPES, carriers, mask_gains, softmax_inputs
from etnpu.backends.transforms.rewrite.op import Op, same_shape, shape_of
from etnpu.exir.program.weights import Stored

FINITE_MASK = 6e4  # Just under the values that stock replaces.
_FP16_MAX = torch.finfo(torch.float16).max


def prepare_masks(module: GraphModule) -> None:
    """Also gives the module its own copy of each tensor with huge values, into which Qualcomm's quantizer writes."""
    observed, stored = observe_masks(module), Stored(module)
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = stored.tensor(node)
        if tensor is not None and tensor.is_floating_point() and (tensor.abs() >= _FP16_MAX).any():
            own = tensor.detach().clamp(-FINITE_MASK, FINITE_MASK) if node in observed else tensor.detach().clone()
            stored.replace(node, own)


def observe_masks(module: GraphModule) -> set[Node]:
    """Changes the annotations of the tensors that can carry a mask, and returns those tensors."""
    inputs = {node: dim for node, dim in softmax_inputs(module).items() if _is_read_quantized(node)}
    gains, related = mask_gains(module), UnionFind(inputs)
    for node in gains:
        related.union(node, *(operand for operand, _ in carriers(Op(node))))

    observed: set[Node] = set()
    for group in related.to_sets():
        # A fixed range, such as that of the tanh in soft-capped scores, is not set by what it observes.
        places = [
            (n, owner, spec)
            for n in group
            for owner, spec in specs_of(n)
            if observer_class(spec) is not FixedQParamsObserver
        ]
        lengths = [shape_of(node)[inputs[node]] for node in group if node in inputs]
        if not lengths or not places or not all(observer_class(spec) in MASK_OBSERVERS for *_, spec in places):
            continue  # Training, or an observer that the user chose.
        scores = MaskedScores(max(n if isinstance(n, int) else n.node.hint or 1 for n in lengths))
        for node, owner, spec in places:
            options = observer_options(spec)
            role = {"feeds_softmax": bool(_input_behind(node, inputs, MOVES)), "sees_rows": _has_rows(node, inputs)}
            observer = MASK_OBSERVERS[observer_class(spec)].with_args(
                **options, **role, scores=scores, gain=gains[node]
            )
            set_spec(node, owner, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer))
        observed |= group
    return observed


def _is_read_quantized(node: Node) -> bool:
    return any(Q_ANNOTATION_KEY in user.meta for user in node.users)


def _input_behind(node: Node, inputs: Collection[Node], through: Collection[str]) -> Node | None:
    """The softmax's input that `node` becomes with nothing more added to it."""
    while node not in inputs:
        if len(node.users) != 1 or Op(user := next(iter(node.users))).name not in through:
            return None
        node = user
    return node


def _has_rows(node: Node, inputs: Mapping[Node, int]) -> bool:
    """Whether only a softmax reads `node`, along its last dim."""
    scores = _input_behind(node, inputs, RESHAPES)
    if scores is None or inputs[scores] not in (-1, len(shape_of(scores)) - 1):
        return False
    is_private = len(scores.users) == 1 + any(user in inputs for user in scores.users)
    return is_private and same_shape(shape_of(node)[-1:], shape_of(scores)[-1:])
