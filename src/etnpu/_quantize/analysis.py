"""Where a quantized model loses accuracy, for the report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from etnpu._judge.scale import WHOLE, Scale
from etnpu._judge.scores import decibels, noise_weights, sqnr
from etnpu._judge.survey import Survey
from etnpu._quantize.encodings import Encodings
from etnpu._quantize.selection import module_path
from etnpu._quantize.sensitivity import measure_sensitivity
from etnpu._quantize.simulation import Simulation
from etnpu._quantize.workbench import Realized, swap_weight
from etnpu._report.records import Quantization, QuantizedOp
from etnpu._runner import Inputs, Runner
from etnpu.backends.transforms.precision.mask_observer import GAP
from etnpu.backends.transforms.precision.masks import HUGE, mask_gains
from etnpu.exir.graph.op import is_float_tensor
from etnpu.exir.graph.provenance import op_name, source_line

_MOST_SAMPLES = 4
_MOST_PROBED = 2  # Each costs about six calls of the model.
_MASKED = Scale(torch.tensor(HUGE / GAP), torch.zeros(()), has_masks=True)


def analyse(
    realized: Realized, samples: Sequence[Inputs], chosen: Collection[int] | None, *, are_unseen: bool
) -> Quantization:
    """By the simulation of the Q/DQ model. It takes `realized.observed.annotated` over."""
    module, samples = realized.observed.annotated, samples[:_MOST_SAMPLES]
    changed = [node for node in module.graph.nodes if node.name in realized.replaced]
    rounded = {node: swap_weight(node, realized.replaced[node.name]) for node in changed}
    encodings = Encodings(realized.observed.observers)
    simulation, masked = Simulation(module, [encodings], rounded), mask_gains(module)
    exact: dict[Node, Tensor] = {}
    sums: dict[Node, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def keep(node: Node, value: Tensor) -> None:
        if node.op == "call_function":
            exact[node] = value.clone()

    def compare(node: Node, value: Tensor) -> None:
        if node in exact and (want := exact.pop(node)).shape == value.shape:
            sums[node] += (_MASKED if node in masked else WHOLE).signal_and_noise(value, want)[:, 0]

    survey = Survey.of(module)
    floats = Runner(module, lambda node, value: keep(node, survey.watch(node, value))).outputs(samples)
    want, got = zip(*zip(map(survey.add, floats), simulation.outputs({}, samples, compare)))
    weights = noise_weights(want, scales := survey.scales(chosen))
    probed = samples if simulation.runner.state else samples[:_MOST_PROBED]  # A cache matters only in later calls.
    of_tensors, of_weights = measure_sensitivity(simulation, probed, weights).shares({})
    total = sum(of_tensors.values()) + sum(of_weights.values()) or 1

    def record(node: Node) -> QuantizedOp:
        weights = [each for each in node.all_input_nodes if simulation.stored.is_weight(each) and is_float_tensor(each)]
        largest = max(weights, key=lambda each: each.meta["val"].numel(), default=None)
        signal, noise = sums[node].tolist()
        return QuantizedOp(
            name=node.name,
            op=op_name(node.target) if node.op == "call_function" else "input",
            module=module_path(node),
            source=_source(node),
            activation_bits=encodings.bits(node),
            weight_bits=None if largest is None else encodings.bits(largest, node),
            sqnr=round(decibels(signal, noise), 2) if signal else None,
            noise=round(of_tensors.get(node, 0) / total, 6),
            weight_noise=round(of_weights.get(node, 0) / total, 6),
        )

    nodes = (
        node for node in module.graph.nodes if node.op in ("call_function", "placeholder") and is_float_tensor(node)
    )
    reached = round(sqnr(got, want, scales), 2) if any(weights) else None
    return Quantization(reached, len(samples), are_unseen, tuple(map(record, nodes)))


def _source(node: Node) -> str | None:
    """On Arm, the pieces of an attention have no line. They get the next that their module has."""
    module, line = module_path(node), source_line(node)
    while line is None and node.users and module_path(node := min(node.users)) == module:
        line = source_line(node)
    return line
