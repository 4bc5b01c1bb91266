"""Rounds a layer's weights one column at a time, and lets the later columns make up for the error, as GPTQ does.

The result lies on the grid that a min-max observer then finds, since the largest weight of each row or block is put at
the grid's end. So the backend's quantizer needs to know nothing of this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from etnpu._mapping import mapped
from etnpu._quantize.statistics import by_channel, weight_of
from etnpu._runner import Inputs, Runner
from etnpu.backends.transforms.precision.formats import BLOCK_SCALE_STEPS, Format
from etnpu.backends.transforms.precision.scale_rules import channel_dim
from etnpu.exir.backend.remembered import remembered
from etnpu.exir.graph.op import Op

_DAMPING = 0.1  # of the mean variance. Calibration sets are small, so their covariance is not to be trusted far.
_MOST_ROWS = 4096  # that are kept of a tensor
_COLUMNS_AT_ONCE = 128


def is_dense(layer: Op) -> bool:
    """Whether a layer is one matrix product: a linear layer, or a convolution of single positions."""
    return layer.get("groups", 1) == 1 and all(size == 1 for size in layer.operand("weight").shape[2:])


def rounded_weights(
    module: GraphModule,
    formats: Mapping[Node, Format],
    samples: Iterable[Inputs],
    counting: Callable[..., Iterable[Any]],
) -> dict[Node, Tensor]:
    """By layer, for those of `formats`, of which `is_dense` must hold. `counting` shows the progress through items."""
    dims = {layer.all_input_nodes[0]: channel_dim(Op(layer)) for layer in formats}
    rows: dict[Node, list[Tensor]] = {source: [] for source in dims}

    def watch(node: Node, value: Tensor) -> None:
        if node in rows and (room := _MOST_ROWS - sum(map(len, rows[node]))) > 0:
            rows[node].append(by_channel(value, dims[node])[:room].nan_to_num(0, 0, 0))

    Runner(module, watch).run_all(samples)
    found: dict[Node, Tensor] = {}
    for source in counting([each for each in rows if rows[each]], "rounding weights, layer"):
        readers = (each for each in source.users if each in formats and each.args[0] is source)
        layers = [each for each in readers if channel_dim(Op(each)) == dims[source]]
        given = torch.cat(rows.pop(source)), [(weight_of(Op(each)), formats[each]) for each in layers]
        found.update(zip(layers, map(mapped, remembered("weights", given, functools.partial(_rounded, *given)))))
    return found


def _rounded(inputs: Tensor, weights: Sequence[tuple[Tensor, Format]]) -> list[Tensor]:
    order, spread = _error_spread(inputs)
    return [_round(weight.flatten(1), chosen, order, spread).view(weight.shape) for weight, chosen in weights]


def _error_spread(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The columns, loudest first, and in that order the upper Cholesky factor of the inverse covariance."""
    # One token with massive values would otherwise be all that the rounding looks after.
    sizes = inputs.norm(dim=1, keepdim=True)
    inputs = inputs / sizes.maximum(4 * sizes.median()).clamp(min=1e-30)
    order = inputs.square().sum(0).argsort(descending=True, stable=True)
    inputs = inputs[:, order.flip(0)]
    covariance = inputs.T @ inputs
    diagonal = covariance.diagonal()
    diagonal += _DAMPING * (diagonal + diagonal.mean()) + 1e-20
    lower = torch.linalg.cholesky(covariance)
    return order, torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).flip(0, 1).contiguous()


def _round(weight: Tensor, chosen: Format, order: Tensor, spread: Tensor) -> Tensor:
    top = 2 ** ((chosen.weight_bits or 16) - 1) - 1
    blocks = weight.reshape(len(weight), -1, chosen.block_size or weight.shape[1])
    peaks, places = blocks.abs().max(2, keepdim=True)
    unit = (peaks.amax(1, keepdim=True) / BLOCK_SCALE_STEPS).clamp(min=1e-30)
    steps = (peaks / unit).round().clamp(min=1) * unit / top
    ends = blocks.gather(2, places).sign() * top
    lowest, highest = (torch.full_like(blocks, end).scatter_(2, places, ends) for end in (-top, top))

    def by_column(values: Tensor) -> Tensor:
        return values.expand_as(blocks).reshape(weight.shape).T[order].contiguous()

    columns, steps, lowest, highest = map(by_column, (blocks, steps, lowest, highest))
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        errors = torch.empty_like(columns[start:end])
        for at in range(start, end):
            column = torch.addmv(columns[at], errors[: at - start].T, spread[start:at, at], alpha=-1)
            columns[at] = (column / steps[at]).round_().clamp_(lowest[at], highest[at]).mul_(steps[at])
            errors[at - start] = column.sub_(columns[at]).div_(spread[at, at])
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return columns[order.argsort()].T.contiguous()
