"""Finds a residual stream in which a few tokens have values so large that 16 bits leave the others a few codes each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from etnpu._runner import Inputs, Runner
from etnpu._samples.choice import telling
from etnpu.backends.transforms.precision.masks import mask_gains
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind, is_op

aten = torch.ops.aten

_SAMPLES, _SAMPLES_WITH_STATE = 2, 16  # With a cache, only the call at position 0 has the first token.
_LEAST_RATIO = 1000  # Of the peak to a usual token's values, which 16 bits then hold to about 40 dB.
_ROOM = 2 / 3  # The share of fp16's range that the peak may take.


def massive_sums(module: GraphModule, samples: Sequence[Inputs]) -> set[Node]:
    """Those sums that fp16 holds better, with the norms and the views that read them."""
    masked, peaks = mask_gains(module), dict[Node, float]()
    sizes = {node: list[Tensor]() for node in module.graph.nodes if is_op(node, aten.add) and node not in masked}

    def watch(node: Node, value: Tensor) -> None:
        if node in sizes and value.dim() > 1:
            peaks[node] = max(peaks.get(node, 0), float(value.abs().max()))
            sizes[node].append(value.square().mean(-1).flatten())

    if not any(is_op(node, aten.rms_norm, aten.layer_norm) for node in module.graph.nodes):
        return set()
    runner = Runner(module, watch)
    runner.run_all(samples[at] for at in telling(samples, _SAMPLES_WITH_STATE if runner.state else _SAMPLES))
    found = {node for node, peak in peaks.items() if peak > _LEAST_RATIO * torch.cat(sizes[node]).median().sqrt() > 0}
    if any(peaks[node] > _ROOM * FP16_MAX for node in found):
        return set()
    for node in module.graph.nodes:
        reads_one = not found.isdisjoint(node.all_input_nodes[:1]) and not is_op(
            node.args[0], aten.rms_norm, aten.layer_norm
        )
        if reads_one and is_op(node, aten.rms_norm, aten.layer_norm, Kind.SLICE | Kind.RESHAPE | Kind.COPY):
            found.add(node)
    return found
