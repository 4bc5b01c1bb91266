"""Names the ops for which a delegate costs far more than its arithmetic and its bytes explain."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable

from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.backends.qualcomm.builders.tensor_encoding import element_bytes
from etnpu.backends.qualcomm.cost.model import boundary_cycles, explained_cycles
from etnpu.backends.qualcomm.cost.profile import Profile
from etnpu.exir.backend.estimate import Culprit
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import call_key, is_tensor
from etnpu.exir.graph.stored import Stored
from etnpu.exir.graph.subprogram import extract
from etnpu.exir.partition import tuple_producer

_FAR_MORE = 4
_LEAST_EXCESS = 100_000  # Starting any graph costs tens of thousands of cycles.
_LEAST_SHARE = 0.1  # of the delegate's excess
_MOST_TRIALS = 48
_MOST_SPILLERS = 16
_NO_COPY = Kind.RESHAPE | Kind.CONVERSION | Kind.CAST


def culprits(
    program: ExportedProgram, whole: Profile, compile_alone: Callable[[ExportedProgram], Profile | None]
) -> tuple[Culprit, ...]:
    """Compiles each distinct call alone, the largest first."""
    is_weight = Stored.of(program).is_weight
    calls: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in program.graph.nodes:
        if node.op == "call_function" and not tuple_producer(node):
            calls[call_key(node)].append(node)
    explained = {key: explained_cycles(twins[0]) for key, twins in calls.items()}
    fair = sum(explained[key] * len(twins) for key, twins in calls.items())
    excess = whole.cycles - fair
    if whole.cycles < _FAR_MORE * fair or excess < _LEAST_EXCESS:
        return ()

    found: list[Culprit] = []
    trials = [key for key, twins in calls.items() if not all(map(is_weight, twins[0].all_input_nodes))]
    for key in sorted(trials, key=lambda key: -explained[key] * len(calls[key]))[:_MOST_TRIALS]:
        twins = calls[key]
        items = [user for user in twins[0].users if tuple_producer(user)]
        alone = compile_alone(extract(program, [twins[0], *items], items or twins[:1], is_weight))
        own = alone.cycles - boundary_cycles(twins[0], is_weight) if alone else 0
        cycles = min(own * len(twins), whole.cycles)  # Far more than the whole would be an artefact of being alone.
        if _FAR_MORE * explained[key] <= own <= 2 * whole.cycles / len(twins) and cycles >= _LEAST_SHARE * excess:
            found.append(Culprit(tuple(node.name for node in twins), cycles))
    return tuple(sorted(found, key=lambda culprit: -culprit.cycles))


def spillers(program: ExportedProgram, whole: Profile, memory: int) -> tuple[str, ...]:
    """The compiler does not say what it spills. These are the largest tensors that are computed, up to that size."""
    is_weight, found, left = Stored.of(program).is_weight, list[str](), whole.spilled_bytes
    computed = (
        node for node in program.graph.nodes if is_tensor(node) and not all(map(is_weight, node.all_input_nodes))
    )
    sizes = {node: node.meta["val"].numel() * element_bytes(node) for node in computed if not is_op(node, _NO_COPY)}
    for node in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if left <= 0 or sizes[node] * _MOST_SPILLERS < min(memory, whole.spilled_bytes) or len(found) == _MOST_SPILLERS:
            break
        found.append(node.name)
        left -= 2 * sizes[node]
    return tuple(found)
