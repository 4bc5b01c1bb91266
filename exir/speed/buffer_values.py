"""Follows the values that in-place ops give to whole buffers, while a functional graph is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from etnpu._compat.private.torch import schema_of
from etnpu.exir.speed.op_templates import NotCovered


@dataclass(eq=False)
class _Buffer:
    latest: Node


@dataclass
class _View:
    buffer: _Buffer
    steps: tuple[Node, ...]  # From the buffer to the view.
    latest: Node
    made_from: Node | None = None


class BufferValues:
    """As in torch's trace, a view of a buffer that has been written is made anew where it is next used."""

    def __init__(self) -> None:
        self._buffers: dict[Any, _Buffer] = {}  # By each value that they have had.
        self._views: dict[Any, _View] = {}

    def track(self, placeholders: Iterable[Node]) -> None:
        self._buffers.update({node: _Buffer(node) for node in placeholders})

    def current(self, value: Any) -> Any:
        """What the tensor that was `value` is now."""
        known = isinstance(value, Node) and (self._buffers.get(value) or self._views.get(value))
        return known.latest if known else value

    def refresh(self, value: Any, repeat: Callable[[Sequence[Node], Node], Node]) -> None:
        view = self._views.get(value) if isinstance(value, Node) else None
        if view is None or view.buffer.latest is view.made_from or view.buffer.latest.op == "placeholder":
            return
        if not all(isinstance(step.meta["val"], torch.Tensor) for step in view.steps):
            raise NotCovered(f"{value.name} is one of several views of a written buffer")
        view.made_from = view.buffer.latest
        view.latest = repeat(view.steps, view.made_from)
        self._views[view.latest] = view

    def is_written_by(self, op: Any, first: Any) -> bool:
        """Whether `op`, which writes to its first argument, returns a buffer with new elements."""
        returns_it = [bool(each.alias_info and each.alias_info.is_write) for each in schema_of(op).returns] == [True]
        return first in self._buffers and returns_it and torch.Tag.inplace_view not in op.tags

    def write(self, old: Node, new: Node) -> None:
        if new in self._buffers or new.meta["val"].stride() != old.meta["val"].stride():
            raise NotCovered(f"{new.name} cannot stand for the buffer that it is written to")
        self._buffers[new] = self._buffers[old]
        self._buffers[new].latest = new

    def note_views(self, steps: Sequence[Node]) -> None:
        """`steps` are those of one call, whose result shares memory with an operand."""
        for step in steps:
            base = next(iter(step.all_input_nodes), None)
            parent = self._views.get(base)
            if buffer := parent.buffer if parent else self._buffers.get(base):
                self._views[step] = _View(buffer, (*(parent.steps if parent else ()), step), step)

    def new_values(self, outputs: Iterable[Node]) -> dict[Node, Node]:
        """For the placeholder of each written buffer."""
        written = {n: b.latest for n, b in self._buffers.items() if n.op == "placeholder" and b.latest is not n}
        owners = (self._views[n].buffer if n in self._views else self._buffers.get(n) for n in outputs)
        if any(buffer and buffer.latest.op != "placeholder" for buffer in owners):
            raise NotCovered("an output shares memory with a written buffer")
        return written
