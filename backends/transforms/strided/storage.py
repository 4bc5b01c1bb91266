"""The memory behind a tensor as a value in the graph, through which strided views are read and written."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from etnpu.backends.transforms.strided.emit_movement import PlanEmitter, source_of
from etnpu.backends.transforms.strided.functionalize_views import with_size_nodes
from etnpu.backends.transforms.strided_plan import Limits, TableTooLarge, plan_read, plan_write
from etnpu.backends.transforms.strided_plan.movement import Step, pick, reshape, transpose
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.reasons import Cause, Reason, pin_to_cpu

aten = torch.ops.aten

DYNAMIC = Reason(Cause.SHAPE, "a strided view with dynamic sizes")


def view_of(tensor: torch.Tensor) -> View:
    """Its numbers are symbolic where the tensor's are."""
    return View(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


def is_static(view: View) -> bool:
    return all(isinstance(number, int) for number in (*view.size, *view.stride, view.offset))


def example_view(view: View | torch.Tensor) -> View:
    """The view as it is for the inputs that the graph was traced with."""
    view = view if isinstance(view, View) else view_of(view)
    size, stride = (tuple(map(optimization_hint, numbers)) for numbers in (view.size, view.stride))
    return View(size, stride, optimization_hint(view.offset))


@dataclass(frozen=True)
class Storage:
    """`elements`, in row-major order, are what lies at the addresses of `layout`. Views must be within those."""

    elements: Step
    layout: View
    dtype: torch.dtype
    limits: Limits
    plans: PlanEmitter

    def read(self, view: View, build: Builder) -> Step:
        storage, view = self._addressing(view, build)
        try:
            return plan_read(storage.elements, view, self.limits)
        except TableTooLarge as refusal:
            return source_of(_read_on_cpu(storage._flat(build), view, _pinning(build, _over_limit(refusal))))

    def write(self, view: View, values: Node, build: Builder) -> Storage:
        storage, view = (self if self.layout.is_nested else self._spread(build))._addressing(view, build)
        try:
            elements = plan_write(storage.elements, view, source_of(values), self.limits)
        except TableTooLarge as refusal:
            elements = source_of(
                _write_on_cpu(storage._flat(build), view, values, _pinning(build, _over_limit(refusal)))
            )
        return storage._holding(elements, storage.layout)

    def _addressing(self, view: View, build: Builder) -> tuple[Storage, View]:
        """This storage in the cheapest arrangement over whose elements strides describe `view`, and those strides."""
        if relative := view.relative_to(self.layout):
            return self, relative
        if relative := view.relative_to(self.layout.packed):
            return self._packed(), relative
        return self._spread(build), view.shifted(-self.layout.offset)

    def _packed(self) -> Storage:
        x, size, max_rank = self.elements, list(self.layout.size), self.limits.max_rank
        for dim, (length, stride) in enumerate(self.layout.dims):
            if length > 1 and not stride:
                x = pick(x, math.prod(size[:dim]), math.prod(size[dim + 1 :]), range(1), max_rank)
                size[dim] = 1
        return self._holding(transpose(x, size, self.layout.memory_order, max_rank), self.layout.packed)

    def _spread(self, build: Builder) -> Storage:
        """With every address of its extent present. The gaps hold zeros."""
        packed, whole = self._packed(), View((self.layout.extent,), (1,), self.layout.offset)
        if packed.layout.is_dense:
            return packed
        zeros = source_of(build(aten.full.default, list(whole.size), 0, dtype=self.dtype))
        values = self.plans(reshape(packed.elements, packed.layout.size), build)
        return self._holding(zeros, whole).write(packed.layout, values, build)

    def _holding(self, elements: Step, layout: View) -> Storage:
        return Storage(elements, layout, self.dtype, self.limits, self.plans)

    def _flat(self, build: Builder) -> Node:
        return self.plans(reshape(self.elements, [self.elements.numel]), build)


@dataclass(frozen=True)
class DynamicStorage:
    """A dense storage whose size, or the sizes of whose views, are known only at run time. It stays on the CPU."""

    flat: Node
    offset: Any

    @classmethod
    def of(cls, owner: Node, layout: View, build: Builder) -> DynamicStorage:
        pinned, order = _pinning(build, DYNAMIC), example_view(layout).memory_order
        packed = owner if order == sorted(order) else pinned(aten.permute.default, owner, order)
        return cls(pinned(aten.reshape.default, packed, [-1]), layout.offset)

    def read(self, view: View, build: Builder) -> Step:
        return source_of(_read_on_cpu(self.flat, view.shifted(-self.offset), _pinning(build, DYNAMIC)))

    def write(self, view: View, values: Node, build: Builder) -> DynamicStorage:
        flat = _write_on_cpu(self.flat, view.shifted(-self.offset), values, _pinning(build, DYNAMIC))
        return DynamicStorage(flat, self.offset)


def _over_limit(refusal: TableTooLarge) -> Reason:
    return Reason(Cause.SIZE_LIMIT, f"no slices describe this strided view: {refusal}")


def _pinning(build: Builder, reason: Reason) -> Callable[..., Node]:
    def pinned(op: Any, *args: Any, **kwargs: Any) -> Node:
        def argument(x: Any) -> Any:
            if isinstance(x, tuple):
                return with_size_nodes(x, build.original)
            return with_size_nodes([x], build.original)[0] if isinstance(x, torch.SymInt) else x

        node = build(op, *map(argument, args), **kwargs)
        pin_to_cpu(node, reason)
        return node

    return pinned


def _read_on_cpu(flat: Node, view: View, pinned: Callable[..., Node]) -> Node:
    # After the clone, the addresses are the same in eager as in ExecuTorch, whose tensors have no offset.
    own = pinned(aten.clone.default, flat, memory_format=torch.contiguous_format)
    return pinned(aten.as_strided_copy.default, own, view.size, view.stride, view.offset)


def _write_on_cpu(flat: Node, view: View, values: Node, pinned: Callable[..., Node]) -> Node:
    """`as_strided_scatter` has no kernel in ExecuTorch, so the indices are computed at run time."""
    addresses = _read_on_cpu(pinned(aten.arange.default, flat.meta["val"].shape[0]), view, pinned)
    indices, values = (pinned(aten.reshape.default, x, [-1]) for x in (addresses, values))
    return pinned(aten.index_put.default, flat, [indices], values)
