"""Rewrites `as_strided`, `as_strided_scatter` and `unfold` as ops that an NPU has."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.transforms.regions import inline_regions
from etnpu.backends.transforms.strided.emit_movement import PlanEmitter, source_of
from etnpu.backends.transforms.strided.functionalize_views import FILLS_WITH_ONE_VALUE, functionalize
from etnpu.backends.transforms.strided.refresh_strides import copy_with_strides_of, refresh_strides
from etnpu.backends.transforms.strided.storage import DYNAMIC, DynamicStorage, Storage, example_view, is_static, view_of
from etnpu.backends.transforms.strided_plan import Limits
from etnpu.backends.transforms.strided_plan.movement import Step, reshape
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.exir.graph.aliases import Aliases
from etnpu.exir.graph.arguments import arguments
from etnpu.exir.graph.builder import Builder, erase_unused
from etnpu.exir.graph.kinds import is_quantize
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

_UNFOLDS = (aten.unfold.default, aten.unfold_copy.default)
_SCATTER = aten.as_strided_scatter.default
_COPIES = (aten.as_strided_copy.default, aten.unfold_copy.default, _SCATTER)
_TARGETS = {aten.as_strided.default, aten.as_strided_.default, *_UNFOLDS, *_COPIES}


class DecomposeAsStrided(PassBase):
    """Edits an ATen graph in place. It reads eager's strides from the graph, so it goes before other rewrites.

    `edge_program` is the program that the graph belongs to, if its buffers are placeholders.
    """

    def __init__(self, edge_program: ExportedProgram | None = None, limits: Limits | None = None) -> None:
        self.program = edge_program
        self.limits = limits or Limits()

    def call(self, graph_module: GraphModule) -> PassResult:
        if not any(_strided_nodes(module.graph) for module in _graph_modules(graph_module)):
            return PassResult(graph_module, False)
        inline_regions(graph_module)  # A region hides what its values are views of.
        for module in _graph_modules(graph_module):
            if _strided_nodes(module.graph):
                # A branch or a loop body cannot hold a constant.
                limits = self.limits if module is graph_module else dataclasses.replace(self.limits, max_table=0)
                _Rewriter(module, self.program if module is graph_module else None, limits).run()
                module.recompile()
        return PassResult(graph_module, True)


@dataclass(frozen=True)
class _Access:
    """A strided op in eager's terms: `view` addresses the memory in which `owner` lies at `layout`."""

    owner: Node
    layout: View
    view: View
    base: View  # The op's own input.


class _Rewriter:
    def __init__(self, module: GraphModule, program: ExportedProgram | None, limits: Limits) -> None:
        self.graph, self.stored, self.limits = module.graph, Stored(module, program), limits
        self.aliases = Aliases(self.graph)
        self.plans = PlanEmitter()
        self.replacements: dict[Node, Node] = {}
        self.storages: dict[tuple[Node, View], Storage] = {}
        self.scattered: dict[Node, tuple[Storage | DynamicStorage, View]] = {}

    def run(self) -> None:
        nodes = _strided_nodes(self.graph)
        # `unfold` reads its input as any op does, so only later writes concern it.
        inputs = [(node, arguments(node)["self"]) for node in nodes]
        exposed = [x for node, x in inputs if node.target not in _UNFOLDS or self.aliases.is_written_from(x, node)]
        if functionalize(self.graph, exposed, self.aliases):
            self.aliases, nodes = Aliases(self.graph), _strided_nodes(self.graph)
        # Replacing a node loses its strides, so all are read first.
        accesses = {node: self._access(node) for node in nodes if not _is_inner_unfold(node)}
        for node, access in accesses.items():
            if node.target in _UNFOLDS and not (is_static(access.view) and is_static(access.layout)):
                pin_to_cpu(node, DYNAMIC)
                continue
            build = Builder(node)
            plan = self._scatter(node, access, build) if node.target is _SCATTER else self._read(node, access, build)
            result = self.plans(plan, build, requantize=not all(map(is_quantize, node.users)))
            if node.target in _COPIES and any(map(self.aliases.writes, (node, *node.all_input_nodes))):
                result = copy_with_strides_of(node.meta["val"], result, build)
            self.replacements[node] = result
        for node in self.replacements:
            node.replace_all_uses_with(self._current(node))
        erase_unused(self.graph, [*self.replacements, *self.replacements.values()])
        refresh_strides(self.graph, map(self._current, self.replacements), self.aliases)

    def _current(self, node: Node) -> Node:
        return self.replacements.get(node, node)

    def _access(self, node: Node) -> _Access:
        given = arguments(node)
        x = given["self"]
        if node.target in _UNFOLDS:
            return _unfold_access(node)
        size, stride, offset = map_arg((given["size"], given["stride"], given["storage_offset"]), _value)
        base, owner = view_of(_value(x)), self._owner(x)
        if node.target is _SCATTER and any(n > 1 and not step for n, step in example_view(base).dims):
            # Eager copies an expanded tensor element by element, and any other with its whole storage.
            owner, base = x, View.contiguous(base.size) if is_static(base) else view_of(_value(x).clone())
            return _Access(owner, base, View(tuple(size), tuple(stride), offset or 0), base)
        view = View(tuple(size), tuple(stride), base.offset if offset is None else offset)
        return _Access(owner, view_of(_value(owner)), view, base)

    def _owner(self, node: Node) -> Node:
        """The furthest base of `node` whose addresses count the same elements."""
        dtype, owner = _value(node).dtype, self.aliases.owner(node)
        if isinstance(_value(owner), torch.Tensor) and _value(owner).dtype == dtype:
            return owner
        owner = node
        while node := self.aliases.bases.get(node):  # type: ignore[assignment]
            if isinstance(_value(node), torch.Tensor):
                if _value(node).dtype != dtype:
                    break
                owner = node
        return owner

    def _read(self, node: Node, access: _Access, build: Builder) -> Step:
        if is_static(access.view) and not access.view.numel:
            size = list(access.view.size)
            empty = build(aten.as_strided_copy.default, self._current(access.owner), size, [0] * len(size), 0)
            pin_to_cpu(empty, Reason(Cause.SHAPE, "an empty tensor"))
            return source_of(empty)
        storage, _ = self._storage(node, access, build)
        return storage.read(access.view, build)

    def _scatter(self, node: Node, access: _Access, build: Builder) -> Step:
        example = example_view(access.view)
        if example.repeats_an_address() and not node.meta.get(FILLS_WITH_ONE_VALUE):
            raise ValueError(
                f"{describe(node)} writes through a view ({example}) in which several elements share one address, "
                "so the result depends on the order of the writes. Write to a clone() of the view, or use index_add."
            )
        storage, layout = self._storage(node, access, build)
        if example.numel:
            storage = storage.write(access.view, self._current(arguments(node)["src"]), build)
        self.scattered[node] = storage, layout
        if isinstance(storage, Storage) and not access.base.numel:
            return source_of(self._current(arguments(node)["self"]))
        return storage.read(access.base, build)

    def _storage(self, node: Node, access: _Access, build: Builder) -> tuple[Storage | DynamicStorage, View]:
        """What `node` addresses, and which of its addresses hold values."""
        owner, layout, view = self._current(access.owner), access.layout, access.view
        storage = None
        if node.target not in _UNFOLDS and access.owner in self.scattered:
            storage, layout = self.scattered[access.owner]
        static = is_static(view) and is_static(layout)
        if not free_unbacked_symbols([*view.size, *view.stride, view.offset, *layout.size]):
            example, present = example_view(view), example_view(layout)
            inside = min(example.stride, default=0) >= 0 and example.is_within(present)
            if not inside or not (static or present.is_dense):
                owner, layout = self._whole_constant(node, access, present, build)
                storage = None
        if not static or isinstance(storage, DynamicStorage):
            if isinstance(storage, Storage):
                owner, layout = self.plans(reshape(storage.elements, storage.layout.size), build), storage.layout
            return storage if isinstance(storage, DynamicStorage) else DynamicStorage.of(owner, layout, build), layout
        fresh = Storage(source_of(owner), layout, _value(node).dtype, self.limits, self.plans)
        return storage or self.storages.setdefault((owner, layout), fresh), layout

    def _whole_constant(self, node: Node, access: _Access, present: View, build: Builder) -> tuple[Node, View]:
        """The memory around a buffer that is a view of a larger tensor. For any other owner, the error."""
        owner, view = access.owner, example_view(access.view)
        tensor = self.stored.tensor(owner) if self.stored.is_weight(owner) else None
        if tensor is not None and not self.aliases.writes(owner):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            if view.fits(size):
                needed = is_static(access.view) and node.target is not _SCATTER
                span = View((view.extent,), (1,), view.offset) if needed else View((size,), (1,))
                values = tensor.detach().as_strided(span.size, span.stride, span.offset).clone()
                return build.constant(values, "storage"), span
        if min(view.stride, default=0) >= 0 and view.is_within(present):
            problem = f"has dynamic sizes, and '{owner.name}' ({present}) has gaps or repeats in memory"
            way_out = "Call contiguous() on it first"
        elif owner.op == "placeholder" and tensor is None:
            problem = f"reads memory outside the input '{owner.name}' ({present}), which the caller will not pass"
            way_out = "Pass the whole tensor and take the view inside the model, or correct the view"
        else:
            problem = f"is outside the storage of '{owner.name}' ({present})"
            way_out = "Correct the view: strides and offset count elements of the storage, and none may be negative"
        raise ValueError(f"{describe(node)}: the view ({view}) {problem}. {way_out}.")


def _is_inner_unfold(node: Node) -> bool:
    chain = [node, *node.users]
    return len(chain) == 2 and all(x.target is aten.unfold.default and is_static(view_of(_value(x))) for x in chain)


def _unfold_access(node: Node) -> _Access:
    """`unfold` means the same whatever its input's strides. A chain of them is one view."""
    given = arguments(node)
    x = given["self"]
    if _is_inner_unfold(x):
        inner = _unfold_access(x)
    else:
        whole = View.contiguous(tuple(_value(x).shape))
        inner = _Access(x, whole, whole, whole)
    size, step = map_arg((given["size"], given["step"]), _value)
    return dataclasses.replace(inner, view=inner.view.unfold(given["dimension"], size, step))


def _value(node: Node) -> Any:
    return node.meta["val"]


def _strided_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in _TARGETS and not is_pinned(node)]


def _graph_modules(root: GraphModule) -> list[GraphModule]:
    return [module for module in root.modules() if isinstance(module, GraphModule)]
