"""Edits to a list of pass classes, as plain values."""

from __future__ import annotations

from collections.abc import Callable, Iterable

Edit = Callable[[list[type]], list[type]]


def first(*ours: type) -> Edit:
    return lambda passes: [*ours, *passes]


def last(*ours: type) -> Edit:
    return lambda passes: [*passes, *ours]


def replace(stock: type, *ours: type) -> Edit:
    def edit(passes: list[type]) -> list[type]:
        at = passes.index(stock)
        return [*passes[:at], *ours, *passes[at + 1 :]]

    return edit


def before(anchor: type, *ours: type) -> Edit:
    return replace(anchor, *ours, anchor)


def after(anchor: type, *ours: type) -> Edit:
    return replace(anchor, anchor, *ours)


def edited(edits: Iterable[Edit]) -> Callable[[Callable[..., list[type]]], Callable[..., list[type]]]:
    """Extends one of the pass manager's `get_*_passes` methods."""

    def extend(stock: Callable[..., list[type]]) -> Callable[..., list[type]]:
        def get_passes(*args: object, **kwargs: object) -> list[type]:
            passes = stock(*args, **kwargs)
            for edit in edits:
                passes = edit(passes)
            return passes

        return get_passes

    return extend
