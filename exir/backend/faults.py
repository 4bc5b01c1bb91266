"""How every fault is handled, be it a refusal, a crash or a wrong result: find the op, leave it on the CPU, retry."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

from torch.export import ExportedProgram
from torch.fx import Node

from etnpu.exir.graph.provenance import node_id
from etnpu.exir.graph.reasons import Reason, pin_to_cpu

Unit = TypeVar("Unit", bound=Hashable)
Failure = TypeVar("Failure")
Result = TypeVar("Result")

MAX_FAULTS = 8  # that are looked for in one graph
MAX_ROUNDS = 8


@dataclasses.dataclass(frozen=True)
class Culprit(Generic[Unit, Failure]):
    units: list[Unit]  # The one that was found, and its twins.
    failure: Failure
    is_alone: bool  # Whether it fails by itself, and not only after those before it.


def culprits(
    units: Sequence[Unit], trial: Callable[[tuple[Unit, ...]], Failure | None], kind: Callable[[Unit], Hashable]
) -> Iterator[Culprit[Unit, Failure]]:
    """Bisects for the last unit of the shortest start that fails its `trial`, and goes on with those after it.

    One that fails alone fails in every layer, so the others of its `kind` need no search of their own.
    """
    failure, rest = functools.cache(trial), tuple(units)
    for _ in range(MAX_FAULTS):
        if not rest or failure(rest) is None:
            return
        at = bisect.bisect_left(range(len(rest) - 1), True, key=lambda i: failure(rest[: i + 1]) is not None)
        is_alone = failure(rest[at : at + 1]) is not None
        twins = [unit for unit in rest[at:] if kind(unit) == kind(rest[at])] if is_alone else [rest[at]]
        yield Culprit(twins, cast(Failure, failure(rest[: at + 1])), is_alone)
        rest = tuple(unit for unit in rest[at:] if unit not in twins)


class Exile(NamedTuple):
    nodes: Sequence[Node]
    reason: Reason
    note: str  # for the user
    program: ExportedProgram | None = None  # The edge program of `nodes`, where the compiler failed on them.


@dataclasses.dataclass
class Exiles:
    """The ops that faults have sent to the CPU. They go by their edge names, which each round repeats."""

    by_method: dict[str, list[Exile]] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Exile]:
        return (exile for exiles in self.by_method.values() for exile in exiles)

    def add(self, method: str, exile: Exile) -> bool:
        """Whether the next round will differ."""
        is_new = not self._reasons(method).keys() >= set(map(node_id, exile.nodes))
        if is_new:
            self.by_method.setdefault(method, []).append(exile)
            warnings.warn(exile.note, stacklevel=1)
        return is_new

    @contextlib.contextmanager
    def pinned(self, programs: Mapping[str, ExportedProgram]) -> Iterator[None]:
        """For a block only, since `to_backend` leaves its caller's programs as they were."""
        with contextlib.ExitStack() as stack:
            for method in programs.keys() & self.by_method.keys():
                reasons = self._reasons(method)
                for node in programs[method].graph.nodes:
                    if node.name in reasons:
                        stack.callback(setattr, node, "meta", dict(node.meta))
                        pin_to_cpu(node, reasons[node.name])
            yield

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Has the lowerings in a block start from these, and add their own."""
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def _reasons(self, method: str) -> dict[str, Reason]:
        return {node_id(node): each.reason for each in self.by_method.get(method, ()) for node in each.nodes}


_in_force: contextvars.ContextVar[Exiles | None] = contextvars.ContextVar("exiles", default=None)


def current_exiles() -> Exiles:
    return _in_force.get() or Exiles()


def retrying(attempt: Callable[[], Result], fault: type[Exception], mend: Callable[[Any, bool], bool]) -> Result:
    """`mend` gets each `fault` and whether this is its last chance, and says whether the next attempt will differ."""
    for rounds_left in reversed(range(1, MAX_ROUNDS)):
        try:
            return attempt()
        except fault as error:
            if not mend(error, rounds_left == 1):
                raise
    return attempt()
