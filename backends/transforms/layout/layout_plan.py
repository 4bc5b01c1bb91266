"""Chooses a layout for every op that permutes and views can cross, on plain values.

Permutes and views are not ops here. Each use of a tensor carries the rearrangement that its reader needs, and
a tensor pays once for each distinct one. From a tensor that pays, one of its forms is flooded outwards: each op
that it reaches is offered the move that would spare it any transposition. A minimum cut then picks the ops that
take the offer, so forks, joins and residuals are decided together (an expansion move, as in image labelling).
Memory orders are chosen first and shapes second. Floods over any one tensor are limited, so time is near linear.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from etnpu.backends.transforms.layout.dim_maps import Shape
from etnpu.backends.transforms.layout.min_cut import MOVES, STAYS, Choice
from etnpu.backends.transforms.layout.op_frame import Frame, Move, transposed_to, viewed_to
from etnpu.backends.transforms.layout.rearrangement import Rearrangement, Transposition

_ROUNDS = 3
_FLOODS_PER_TENSOR = 12
_FREE_REACH = 32  # A flood may always take this many tensors, so that a late seed still gets a local try.

# Costs are compared in this order: refused transposes, bytes or price, transposes, views, and then position.
_VIEW, _TRANSPOSE, _BYTE, _REFUSED = 1 << 48, 1 << 80, 1 << 112, 1 << 176


@dataclass(eq=False)
class Op:
    frame: Frame
    shapes: tuple[Shape, ...]  # Of its ports, unpadded.
    accepts: Callable[[Frame], bool]
    operands: list[Use] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    has_moved: bool = False


@dataclass(eq=False)
class Tensor:
    """`moved` leads from the tensor as it was first written to the tensor as it is now."""

    moved: Rearrangement
    element_bytes: int
    max_rank: int  # Of a transpose that the backend takes on this tensor: 0 if it takes none.
    position: int  # Of two equally cheap places for a permute or a view, the lower position wins.
    price: Callable[[Transposition], int] | None = None  # Of a transpose. Without it, the bytes.
    is_constant: bool = False
    writer: Op | None = None
    port: int = 0
    uses: list[Use] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return math.prod(self.moved.source) * self.element_bytes


@dataclass(eq=False)
class Use:
    tensor: Tensor
    path: Rearrangement
    reader: Op | None = None
    port: int = 0
    free: Transposition | None = None  # The reader does this one by itself, if it comes last.


class _Bill(NamedTuple):
    cost: int
    bytes: int


Offer = dict[Op, Move]
Mover = Callable[[Frame, tuple[Shape, ...], int, Rearrangement], Move | None]


class LayoutPlan:
    """Edits the ops, tensors and uses in place. The bytes transposed never go above `byte_limit`."""

    def __init__(self, tensors: Iterable[Tensor], byte_limit: int) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_constant]
        self._spare_bytes = byte_limit - _bill(self._tensors, {}).bytes

    def choose_memory_orders(self) -> None:
        self._improve(transposed_to)

    def choose_shapes(self) -> None:
        self._improve(viewed_to)

    def _improve(self, mover: Mover) -> None:
        for _ in range(_ROUNDS):
            tried: dict[Tensor, set[Hashable]] = collections.defaultdict(set)
            floods: collections.Counter[Tensor] = collections.Counter()
            improved = False
            for tensor, wanted in self._seeds(mover):
                if _label(tensor, wanted, mover) not in tried[tensor]:
                    improved |= self._take_best(_flood(tensor, wanted, mover, tried, floods))
            if not improved:
                return

    def _seeds(self, mover: Mover) -> Iterator[tuple[Tensor, Rearrangement]]:
        """The forms in which a paying tensor exists. Each is read only when its turn comes, as moves change them."""
        for tensor in self._tensors:
            for use in tensor.uses:
                for length in range(len(use.path.steps(tensor.max_rank)) + 1):
                    if use.path.is_identity or (mover is transposed_to and not use.path.stages):
                        break
                    yield tensor, _prefix(use.path, length, tensor.max_rank)

    def _take_best(self, offer: Offer) -> bool:
        movers = _cut(offer) if offer else ()
        taken = {op: move for op, move in offer.items() if op in movers}
        tensors = _touched(taken)
        before, after = _bill(tensors, {}), _bill(tensors, taken)
        if after.cost >= before.cost or after.bytes - before.bytes > self._spare_bytes:
            return False
        self._spare_bytes -= after.bytes - before.bytes
        _apply(taken)
        return True


def _bill(tensors: Iterable[Tensor], taken: Offer) -> _Bill:
    cost = moved_bytes = 0
    for tensor in tensors:
        charges: dict[Hashable, int] = {}
        for use in tensor.uses:
            path = _path(use, taken.get(tensor.writer), taken.get(use.reader))  # type: ignore[arg-type]
            charges.update(_charges(use, path))
        cost += sum(charges.values())
        moved_bytes += tensor.bytes * sum(charge >= _TRANSPOSE for charge in charges.values())
    return _Bill(cost, moved_bytes)


def _cut(offer: Offer) -> set[Hashable]:
    choice = Choice()
    for tensor in _touched(offer):
        move = offer.get(tensor.writer)  # type: ignore[arg-type]
        if_stays = _demands(tensor, None, offer)
        if_moves = _demands(tensor, move, offer) if move else if_stays
        for charge, demand in if_stays.items():
            _add_demand(choice, demand, tensor.writer, None if if_moves.get(charge) == demand else STAYS)
        for charge, demand in if_moves.items():
            if if_stays.get(charge) != demand:
                _add_demand(choice, demand, tensor.writer, MOVES)
    return choice.cheapest()


@dataclass
class _Demand:
    """Who needs one permute or view of a tensor: these readers if they stay, and those if they move."""

    cost: int
    staying: dict[Op | None, None] = field(default_factory=dict)  # None is a reader with no offer.
    moving: dict[Op | None, None] = field(default_factory=dict)


def _demands(tensor: Tensor, written: Move | None, offer: Offer) -> dict[Hashable, _Demand]:
    demands: dict[Hashable, _Demand] = {}
    for use in tensor.uses:
        move = offer.get(use.reader)  # type: ignore[arg-type]
        for charge, cost in _charges(use, _path(use, written, None)):
            demands.setdefault(charge, _Demand(cost)).staying[use.reader if move else None] = None
        for charge, cost in _charges(use, _path(use, written, move)) if move else ():
            demands.setdefault(charge, _Demand(cost)).moving[use.reader] = None
    return demands


def _add_demand(choice: Choice, demand: _Demand, writer: Op | None, when: str | None) -> None:
    """Where a cut cannot hold the cost exactly it gets an upper bound, which is exact if nothing moves."""
    is_certain = None in demand.staying or any(op in demand.moving for op in demand.staying)
    if when == STAYS:
        choice.pay_if_any_leaves(writer, [MOVES] if demand.staying else demand.moving, demand.cost)
    elif when == MOVES:
        choice.pay_if_any_lags(writer, [STAYS] if is_certain or demand.moving else demand.staying, demand.cost)
    elif not is_certain:
        if demand.staying:
            choice.pay_if_any_lags(MOVES, demand.staying, demand.cost)
        if demand.moving:
            choice.pay_if_any_leaves(STAYS, demand.moving, demand.cost)


def _charges(use: Use, path: Rearrangement) -> list[tuple[Hashable, int]]:
    """What one use costs, under names that are equal where two uses can share a node."""
    if path.is_identity:
        return []
    tensor, charges = use.tensor, list[tuple[Hashable, int]]()
    for count, stage in enumerate(path.stages[:-1] if path.stages[-1:] == (use.free,) else path.stages, 1):
        cost = (tensor.price(stage) if tensor.price else tensor.bytes) * _BYTE + _TRANSPOSE + tensor.position
        charges.append((path.stages[:count], cost + _REFUSED * (len(stage.sizes) > tensor.max_rank)))
    if views := len(path.steps(tensor.max_rank)) - len(path.stages):
        # A view of a wide type usually stands between ops that the vendor's compiler would fuse.
        charges.append((path, views * tensor.element_bytes * _VIEW + tensor.position))
    return charges


def _path(use: Use, written: Move | None, read: Move | None) -> Rearrangement:
    path, tensor = use.path, use.tensor
    if written:
        path = written.ports[tensor.port].inverse().then(path, tensor.max_rank)
    return path.then(read.ports[use.port], tensor.max_rank) if read else path


def _prefix(path: Rearrangement, length: int, max_rank: int) -> Rearrangement:
    steps = path.steps(max_rank)[:length]
    stages = path.stages[: sum(step.order is not None for step in steps)]
    return Rearrangement(path.source, stages, steps[-1].shape if steps else path.source)


def _label(tensor: Tensor, wanted: Rearrangement, mover: Mover) -> Hashable:
    form = tensor.moved.then(wanted)
    return form.stages if mover is transposed_to else form


def _flood(
    seed: Tensor, wanted: Rearrangement, mover: Mover, tried: dict[Tensor, set], floods: collections.Counter
) -> Offer:
    """The largest tensor goes first: a small one has unit dims, which say less about the order wanted."""
    moves: Offer = {}
    reached: set[Tensor] = set()
    arrival = itertools.count()
    queue = [(0, next(arrival), seed, wanted)]
    while queue:
        _, _, tensor, form = heapq.heappop(queue)
        is_spent = floods[tensor] >= _FLOODS_PER_TENSOR and len(reached) >= _FREE_REACH
        if tensor in reached or tensor.is_constant or is_spent:
            continue
        reached.add(tensor)
        floods[tensor] += 1
        tried[tensor].add(_label(tensor, form, mover))
        ports = [(use.reader, use.port, use.path.inverse().then(form)) for use in tensor.uses if use.reader]
        for op, port, change in [(tensor.writer, tensor.port, form), *ports]:
            if op is None or op in moves:
                continue
            move = mover(op.frame, op.shapes, port, change)
            if move is None or not (move.frame == op.frame or op.accepts(move.frame)):
                continue
            moves[op] = move
            onward = [(use.tensor, use.path.then(move.ports[use.port])) for use in op.operands]
            for other, its_form in onward + [(result, move.ports[result.port]) for result in op.results]:
                heapq.heappush(queue, (-math.prod(its_form.source), next(arrival), other, its_form))
    return {op: move for op, move in moves.items() if not all(port.is_identity for port in move.ports)}


def _touched(offer: Offer) -> list[Tensor]:
    tensors = (tensor for op in offer for tensor in (*(use.tensor for use in op.operands), *op.results))
    return [tensor for tensor in dict.fromkeys(tensors) if not tensor.is_constant]


def _apply(taken: Offer) -> None:
    uses = (use for op in taken for use in (*op.operands, *(use for result in op.results for use in result.uses)))
    for use in dict.fromkeys(uses):
        use.path = _path(use, taken.get(use.tensor.writer), taken.get(use.reader))  # type: ignore[arg-type]
    for op, move in taken.items():
        op.frame, op.shapes, op.has_moved = move.frame, tuple(port.target for port in move.ports), True
        for result in op.results:
            result.moved = result.moved.then(move.ports[result.port])
