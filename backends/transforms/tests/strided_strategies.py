"""Random strided views, and plans run on real tensors."""

import math

import torch
from hypothesis import strategies as st

from etnpu.backends.transforms.strided.emit_movement import run_step
from etnpu.backends.transforms.strided_plan.movement import steps
from etnpu.backends.transforms.strided_plan.strided_view import View


def evaluate(plan):
    """Sources hold their tensors. Every step must have the shape that it claims."""
    values = {}
    value = lambda step: step.args[0] if step.op == "source" else values[step]
    for step in steps(plan):
        values[step] = run_step(step, [value(x) for x in step.inputs], lambda op, *args: op(*args), lambda x: x)
        assert values[step].shape == step.shape
    return value(plan)


def take(tensor, view):
    return tensor.as_strided(view.size, view.stride, view.offset)


@st.composite
def views(draw, storage_size, max_rank=7, max_size=12):
    """Any view that is not empty and fits: spaced, overlapping, interleaved or expanded."""
    dims, room = [], storage_size - 1
    for _ in range(draw(st.integers(0, max_rank))):
        size = draw(st.integers(1, max(1, min(max_size, 4096 // math.prod(n for n, _ in dims)))))
        widest = room // (size - 1) if size > 1 else 99
        natural = [step for step in (1, *(n * step for n, step in dims), *(step for _, step in dims)) if step <= widest]
        stride = draw(st.integers(0, widest) | st.sampled_from(natural or [0]))
        dims.append((size, stride))
        room -= (size - 1) * stride
    return View.of_dims(draw(st.permutations(dims)), draw(st.integers(0, room)))


def shapes(min_rank=1, max_rank=4, max_size=6):
    return st.lists(st.integers(1, max_size), min_size=min_rank, max_size=max_rank).map(tuple)


@st.composite
def ordinary_views(draw, shape):
    """A function that slices, permutes, selects from and expands a tensor of this shape."""
    cuts = []
    for size in shape:
        start = draw(st.integers(0, size - 1))
        part = slice(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 3)))
        cuts.append(draw(st.sampled_from([slice(None), part, start])))
    order = draw(st.permutations(range(sum(isinstance(cut, slice) for cut in cuts))))
    copies = draw(st.sampled_from([0, 0, 2]))

    def view(x):
        x = x[tuple(cuts)].permute(tuple(order))
        return x.expand(copies, *x.shape) if copies else x

    return view


def numbered(shape, start=0):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)
