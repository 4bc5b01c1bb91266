"""Lowers around a division by zero in HTP's compiler, which takes the process down.

It happens for some sizes when two slices are joined along the height, and two slices of the result along the
width, as for the 2 x 2 windows of halo attention. Three slices do not set it off, and nor does a `roll`.
"""

from __future__ import annotations

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.rewrite.emitter import Emitter, arguments

_CAT = exir_ops.edge.aten.cat.default
_SLICE = exir_ops.edge.aten.slice_copy.Tensor


class LengthenPairedSlices(PassBase):
    """Runs once encodings are settled. Any two dims count, since a layout may make them HTP's two."""

    def call(self, graph_module: GraphModule) -> PassResult:
        modified = False
        for second in graph_module.graph.find_nodes(op="call_function", target=_CAT):
            first = _source_of_pair(second)
            if first and _source_of_pair(first) and not (_is_roll(first) and _is_roll(second)):
                _lengthen(second)
                modified = True
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)


def _source_of_pair(node: Node) -> Node | None:
    """The tensor of which `node` joins two slices."""
    parts = arguments(node)["tensors"] if node.target == _CAT else []
    if len(parts) != 2 or any(part.target != _SLICE for part in parts) or parts[0].args[0] is not parts[1].args[0]:
        return None
    whole = parts[0].args[0]
    return whole if all(isinstance(size, int) for size in whole.meta["val"].shape) else None


def _chosen(part: Node) -> tuple[int, range]:
    given = arguments(part)
    shape = given["self"].meta["val"].shape
    return given["dim"] % len(shape), range(shape[given["dim"]])[given["start"] : given["end"] : given["step"]]


def _is_roll(cat: Node) -> bool:
    (dim, tail), (_, head) = map(_chosen, arguments(cat)["tensors"])
    return [*head, *tail] == list(range(_source_of_pair(cat).meta["val"].shape[dim]))  # type: ignore[union-attr]


def _lengthen(cat: Node) -> None:
    """Joins a third part, and cuts it off again."""
    parts, emit, result = arguments(cat)["tensors"], Emitter(cat), cat.meta["val"]
    dim = arguments(cat)["dim"] % result.dim()
    longer = emit(_CAT, [*parts, min(parts, key=lambda part: part.meta["val"].numel())], dim)
    longer.meta = {**cat.meta, "val": longer.meta["val"]}  # with its encoding
    cut = emit(_SLICE, longer, dim, 0, result.shape[dim])
    cut.meta = cat.meta
    emit.replace_with(cut)
