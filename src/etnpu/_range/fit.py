"""Rescales the tensors that leave fp16's range, and leaves to the CPU what cannot be rescaled."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._judge.scores import decibels
from etnpu._quantize.graph import plain_graph
from etnpu._range.probe import Probe
from etnpu._runner import Inputs
from etnpu.backends.transforms.precision.retype import SENTINEL
from etnpu.backends.transforms.precision.scale_rules import is_layer
from etnpu.backends.transforms.precision.scaling import Scaler, Scaling
from etnpu.exir.backend.backend import Backend
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.op import Op, dtype_of
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

# How much larger than the samples' an unseen value may be. Rescaling is free, and the CPU is not.
_MARGIN, _MARGIN_FOR_CPU = 4.0, 1.5
_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny


@dataclasses.dataclass(frozen=True)
class Fitted:
    module: GraphModule
    notes: list[str]  # What was done, for the user.


def fit_float16(
    program: ExportedProgram,
    backend: Backend,
    samples: Iterable[Inputs],
    judged: Collection[int] | None = None,
    *,
    pins: bool,
) -> Fitted | None:
    """None if `program` fits as it is. It is never changed. Only with `pins` are ops left to the CPU."""
    probe = _probe(program, backend, samples, judged)
    notes = [*_rescale(probe), *(_pin(probe) if pins else ())]
    probe.module.recompile()
    return Fitted(probe.module, notes) if notes else None


def out_of_range(
    program: ExportedProgram, backend: Backend, samples: Iterable[Inputs], tolerance: float
) -> tuple[Node, str] | None:
    """The first tensor on the NPU whose range in fp16 can explain an error of `tolerance`, and a text with its peak."""
    probe = _probe(program, backend, samples)
    probe.unharmed = min(probe.unharmed, decibels(1, (tolerance / 4) ** 2))
    for node, peak in probe.score_peaks.items():
        if peak > FP16_MAX and not is_pinned(node):
            return node, _scores_fault(node, peak)
    found = (node for nodes in (probe.overflowing(1), probe.tensors()) for node in probe.harmful(nodes, 1, _meets_npu))
    return next(((min(_ends(node), default=node), _fault(node, probe.peaks[node])) for node in found), None)


def _probe(
    program: ExportedProgram, backend: Backend, samples: Iterable[Inputs], judged: Collection[int] | None = None
) -> Probe:
    module = plain_graph(program)
    backend.fuse_floats(module)
    for op in map(Op, list(module.graph.nodes)):
        # HTP holds a number in fp16 too. As a tensor it is measured like any other.
        if op.is_(aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.sub.Tensor) and op.dtype.is_floating_point:
            size = abs(op["other"]) if isinstance(op["other"], int | float) else 0
            if 0 < size < _SMALLEST_NORMAL or FP16_MAX < size < SENTINEL:
                build = Builder(op.node)
                build.update(other=build.tensor(op["other"], op.dtype if op.rank == 0 else torch.float32))
    return Probe(module, samples, judged)


def _rescale(probe: Probe) -> Iterator[str]:
    done: set[Node] = set()
    for candidates in (lambda: probe.overflowing(_MARGIN), probe.tensors):
        for node in probe.harmful(candidates(), _MARGIN, lambda node: node not in done):
            done.add(node)
            fault, scaler = _fault(node, probe.peaks[node]), Scaler(probe.module)
            if scaling := next(filter(None, (_sized(each, node, probe) for each in _plans(scaler, node, probe))), None):
                effects = _effects(scaling)
                power = effects.get(node) or next(iter(effects.values()))
                scaler.apply(scaling)
                for each in scaling.scales.keys() & probe.peaks.keys():
                    probe.peaks[each] *= 2 ** effects[each]
                done.update(scaling.scales)
                yield f"{fault}. It was rescaled by 2**{power:.0f}, with {len(scaling.scales):,} tensors in all."
            probe.note_new_nodes()


def _plans(scaler: Scaler, node: Node, probe: Probe) -> Iterator[Scaling]:
    """Ways to halve `node`, or to double it if it is too small."""
    direction = -1 if probe.peaks[node] > 1 else 1
    if scaler.stored.is_weight(node):
        reader = next(iter(node.users))
        seeds = [(each, sign) for each in (*reader.all_input_nodes, reader) for sign in (direction, -direction)]
    else:
        seeds = [(node, direction)]
    plans = (scaler.plan(seed, scale) for seed, scale in seeds)
    helpful = (plan for plan in plans if plan and _effects(plan).get(node, 0) * direction > 0)
    yield from (plan for plan in helpful if not _only_splits(scaler, plan, probe))
    # The op that makes it must stay on the CPU, and the layers that read it need not.
    layers = [user for user in node.users if is_layer(scaler.op(user)) and user.args[0] is node]
    if layers and not scaler.stored.is_weight(node) and scaler.plan(node, direction) is None:
        product = scaler.insert_factor(layers)
        probe.peaks[product] = probe.peaks[node]
        yield from filter(None, [scaler.plan(product, direction)])


def _only_splits(scaler: Scaler, scaling: Scaling, probe: Probe) -> bool:
    """Whether it leaves overflows at its ends for the CPU, and gives the NPU no more than a few cheap ops between."""
    ends = (probe.peaks.get(edit.operand, 0) for edit in scaling.multiplications)
    touched = {*scaling.scales, *(edit.reader for edit in scaling.edits)}
    return max(ends, default=0) > FP16_MAX and not any(is_layer(scaler.op(node)) for node in touched)


def _effects(scaling: Scaling) -> dict[Node, float]:
    """The logarithm of the factor of each tensor, weights too."""
    weights = {e.operand: e.scale for e in scaling.edits if e.is_free and isinstance(e.operand, Node)}
    return {node: float(scale) for node, scale in (scaling.scales | weights).items()}


def _sized(scaling: Scaling, node: Node, probe: Probe) -> Scaling | None:
    """The power of the plan that makes `node` fit, and all else that it shrinks. None if that overflows another."""
    effects = _effects(scaling)
    peaks = {each: probe.peaks.get(each, 0) for each in effects}
    room = {each: math.log2(FP16_MAX / _MARGIN / peak) for each, peak in peaks.items() if peak}
    least = max((room[each] / effects[each] for each in room if effects[each] < 0), default=0)
    most = min((max(room[each], 0) / effects[each] for each in room if effects[each] > 0), default=math.inf)
    step = 1 if all(effect.is_integer() for effect in effects.values()) else 2
    if probe.peaks[node] > 1:
        power = math.ceil(least / step) * step
    else:
        power = math.floor(min(-math.log2(probe.peaks[node]) / effects.get(node, 1), most) / step) * step
    return scaling.times(power) if 0 < power <= most else None


def _pin(probe: Probe) -> Iterator[str]:
    for node, peak in probe.score_peaks.items():
        if peak * _MARGIN_FOR_CPU > FP16_MAX:
            pin_to_cpu(node, Reason(Cause.RANGE, _scores_fault(node, peak)))
            yield f"{_scores_fault(node, peak)}. It runs on the CPU."
    faults = []
    for node in probe.harmful(probe.tensors(), _MARGIN_FOR_CPU, _meets_npu):
        faults.append(_fault(node, probe.peaks[node]))
        for end in _ends(node):
            if not is_pinned(end):
                pin_to_cpu(end, Reason(Cause.RANGE, faults[-1]))
    if faults:
        more = f", and so do {len(faults) - 1:,} more" if faults[1:] else ""
        yield f"{faults[0]}{more}. That cannot be rescaled, so the ops around it run on the CPU."


def _ends(node: Node) -> list[Node]:
    return [end for end in (node, *node.users) if end.op == "call_function"]


def _meets_npu(node: Node) -> bool:
    return dtype_of(node) != torch.float16 and not all(map(is_pinned, _ends(node)))


def _fault(node: Node, peak: float) -> str:
    name = Stored(node.graph.owning_module).name(node)  # type: ignore[arg-type]
    what = f"The constant '{name}'" if name else f"The input '{node.name}'" if node.op == "placeholder" else None
    what = f"{what} of {describe(min(node.users))}" if what else f"The result of {describe(node)}"
    if peak * _MARGIN > FP16_MAX:
        return f"{what} {'overflows' if peak > FP16_MAX else 'nearly overflows'} fp16, with a peak of {peak:,.0f}"
    return f"{what} underflows fp16, with a peak of {peak:.3g}"


def _scores_fault(node: Node, peak: float) -> str:
    return f"The scores inside {describe(node)} overflow fp16, with a peak of {peak:,.0f}"
