"""Finds the tensors through which a mask can reach a softmax, and gives them observers that ignore it.

Stock turns `finfo.min` and `-inf` into the width of the integer range. That makes one quantization step of the
attention scores about 1.0, at 8 bits and at 16. It also writes that value into the caller's own buffers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from executorch.backends.qualcomm.builders.utils import get_attr_from_target, set_attr_from_target
from networkx.utils import UnionFind
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FixedQParamsObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etnpu.backends.qualcomm.quantizer.mask_observer import HUGE, MASK_OBSERVERS, MaskedScores
from etnpu.backends.transforms.rewrite.op import Op, dtype_of, is_tensor

_FP16_MAX = torch.finfo(torch.float16).max
_FINITE_MASK = 6e4  # Just under the values that stock replaces.

_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_SUMS = {"add", "sub", "rsub", "neg"}
_CHOICES = {"where", "masked_fill", "maximum", "max", "clamp", "clamp_min"}
_MOVES = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("expand", "repeat", "slice", "select", "narrow", "index", "index_select", "pad", "triu", "tril"),
    *("to", "_to_copy", "clone", "contiguous", "alias", "detach", "dropout"),
}


def prepare_masks(module: GraphModule) -> None:
    """Runs once every node is annotated, and before stock replaces huge values."""
    observed = observe_masks(module)
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = get_attr_from_target(module, node.target)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and (tensor.abs() >= _FP16_MAX).any():
            own = tensor.detach().clamp(-_FINITE_MASK, _FINITE_MASK) if node in observed else tensor.detach().clone()
            own = torch.nn.Parameter(own, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else own
            set_attr_from_target(module, node.target, own)


def observe_masks(module: GraphModule) -> set[Node]:
    """Changes the annotations of the tensors that can carry a mask, and returns those tensors."""
    inputs = {n.args[0]: n for n in module.graph.nodes if Op(n).name in _SOFTMAXES and Q_ANNOTATION_KEY in n.meta}
    gains: dict[Any, float] = dict.fromkeys(inputs, 1.0)
    related = UnionFind()
    for node in reversed(module.graph.nodes):
        for operand, factor in _carriers(module, node) if node in gains else ():
            gains[operand] = min(gains.get(operand, float("inf")), gains[node] * factor)
            related.union(node, operand)

    observed: set[Node] = set()
    for group in related.to_sets():
        # A fixed range, such as that of the tanh in soft-capped scores, is not set by what it observes.
        places = [
            (n, owner, spec) for n in group for owner, spec in _specs(n) if _observer(spec) is not FixedQParamsObserver
        ]
        if not places or not all(_observer(spec) in MASK_OBSERVERS for *_, spec in places):
            continue  # Training, or an observer that the user chose.
        lengths = (node.meta["val"].shape[inputs[node].args[1]] for node in group if node in inputs)
        scores = MaskedScores(max(n if isinstance(n, int) else n.node.hint or 1 for n in lengths))
        for node, owner, spec in places:
            options = getattr(spec.observer_or_fake_quant_ctr, "p", functools.partial(int)).keywords
            role = {"scores": scores, "gain": gains[node], "feeds_softmax": _shares_with(node, inputs)}
            observer = MASK_OBSERVERS[_observer(spec)].with_args(**options, **role)
            _set_spec(node, owner, dataclasses.replace(spec, observer_or_fake_quant_ctr=observer))
        observed |= group
    return observed


def _carriers(module: GraphModule, node: Node) -> Iterator[tuple[Node, float]]:
    """The operands whose huge values make `node` huge, each with the factor that scales it."""
    name = Op(node).name
    floats = [n for n in node.all_input_nodes if is_tensor(n) and dtype_of(n).is_floating_point]
    if name in _SUMS | _CHOICES | _MOVES:
        yield from ((operand, 1.0) for operand in floats)
    elif name in ("mul", "div") and len(floats) == 2:
        for tensor, scalar in (floats, floats[::-1]) if name == "mul" else (floats,):
            value = get_attr_from_target(module, scalar.target) if scalar.op == "get_attr" else None
            if value is not None and value.numel() == 1 and (size := abs(float(value.detach()))):
                factor = size if name == "mul" else 1 / size
                yield (scalar, 1.0) if factor >= HUGE else (tensor, factor)


def _shares_with(node: Node, softmax_inputs: Any) -> bool:
    """Whether `node` reaches a softmax with nothing more added to it."""
    while node not in softmax_inputs:
        if len(node.users) != 1 or Op(user := next(iter(node.users))).name not in _MOVES:
            return False
        node = user
    return True


def _specs(node: Node) -> Iterator[tuple[Node, QuantizationSpec]]:
    """Each spec that observes `node`, with the node whose annotation holds it. Shared specs follow these."""
    for owner in (node, *node.users):
        if (annotation := owner.meta.get(Q_ANNOTATION_KEY)) is not None:
            spec = annotation.output_qspec if owner is node else annotation.input_qspec_map.get(node)
            if isinstance(spec, QuantizationSpec):
                yield owner, spec


def _set_spec(node: Node, owner: Node, spec: QuantizationSpec) -> None:
    annotation = owner.meta[Q_ANNOTATION_KEY]
    if owner is node:
        annotation.output_qspec = spec
    else:
        annotation.input_qspec_map[node] = spec


def _observer(spec: QuantizationSpec) -> Any:
    """The class behind any number of `with_args`."""
    constructor = spec.observer_or_fake_quant_ctr
    while hasattr(constructor, "p"):
        constructor = constructor.p.func
    return constructor
