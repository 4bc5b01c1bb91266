"""Shows a prepared module its samples, at little more than the cost of running it.

torchao's observers copy each tensor, and see every weight again in each call. Here a plain observer only has each
sample's extremes noted, and sees those at the end.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, ObserverBase

from etnpu._compat.private.torch import buffers_of
from etnpu._runner import Inputs, Runner, is_real
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.stored import Stored

_WITHIN_ONE = Kind.SOFTMAX, torch.ops.aten.sin, torch.ops.aten.cos
_MASSIVE, _MASSIVE_SPREAD = 16, 0.01
_NUMBERS = Tensor, int, float, set, torch.dtype
_FEWEST_STEPS = 2**15
_SPREADS = 4  # A spread is the way from the median sample's extreme to the farthest.
_SPREADS_OF_8_BITS = 2


def calibrate(prepared: GraphModule, samples: Iterable[Inputs]) -> None:
    calibration = _Calibration(prepared)
    for _ in calibration.outputs(samples):
        calibration.end_sample()
    for observer, seen in calibration.extremes.items():
        ends = torch.tensor(seen)
        if _is_plain(observer):
            observer(ends)
        is_fine = observer.quant_max - observer.quant_min >= _FEWEST_STEPS
        if len(seen) > 1 and (is_fine or observer in calibration.of_outputs):
            spreads = _SPREADS if is_fine else _SPREADS_OF_8_BITS
            _make_headroom(observer, ends, spreads, calibration.limits.get(observer, math.inf))


def _make_headroom(observer: Any, ends: Tensor, spreads: int, limit: float) -> None:
    """Widens a range for inputs that calibration did not see.

    A bit of precision costs less than clipping in 16 bits, and at an output, where no later layer dilutes a clip.
    A tensor gets room in proportion to how much its extremes vary between samples. Massive activations, which a
    few tokens have and always alike, get next to none, since the ordinary values are short of codes already.
    """
    sizes = (ends * torch.tensor([-1, 1])).clamp(min=0)
    usual, most = sizes.median(0).values, sizes.amax(0)
    spread = torch.where(most > _MASSIVE * usual.max(), _MASSIVE_SPREAD * most, most - usual)
    wider = (most + spreads * spread).clamp(max=limit) * torch.tensor([-1, 1])
    if wider.isfinite().all() and spread.any():
        observer(wider)


def _is_plain(observer: Any) -> bool:
    return type(observer).forward is MinMaxObserver.forward


class _Calibration(Runner):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extremes: dict[Any, list[tuple[float, float]]] = collections.defaultdict(list)
        self._current: dict[Any, tuple[float, float]] = {}
        called = {n: self.fetch_attr(str(n.target)) for n in module.graph.nodes if n.op == "call_module"}
        self._observers: dict[Node, Any] = {n: each for n, each in called.items() if isinstance(each, ObserverBase)}
        stored = Stored(module, is_written=self.aliases.writes)
        self._of_weights: dict[Node, Tensor | None] = {
            n: None for n in self._observers if stored.is_weight(n.all_input_nodes[0])
        }
        self._repeats = {node for node in self._observers if self._sees_the_same_again(node)}
        outputs = module.graph.output_node().all_input_nodes
        self.of_outputs = {self._observers[node] for node in outputs if node in self._observers}
        self.limits: dict[Any, float] = {}
        for node, observer in self._observers.items():
            is_bounded = node in self._repeats or is_op(node.args[0], *_WITHIN_ONE)
            self.limits[observer] = max(self.limits.get(observer, 1.0), 1.0 if is_bounded else math.inf)

    def end_sample(self) -> None:
        while self._current:
            observer, ends = self._current.popitem()
            self.extremes[observer].append(ends)

    def run_node(self, n: Node) -> Any:
        if (observer := self._observers.get(n)) is None:
            return super().run_node(n)
        value = self.env[n.all_input_nodes[0]]
        if n in self._of_weights:
            if self._of_weights[n] is None:
                self._of_weights[n] = observer(value)
            return self._of_weights[n]
        if n in self._repeats or not is_real(value):
            return value
        if isinstance(observer, MinMaxObserver):
            self._note(observer, value)
        return value if _is_plain(observer) else observer(value)

    def _note(self, observer: Any, value: Tensor) -> None:
        ends = observer.ordinary_extremes(value) if hasattr(observer, "ordinary_extremes") else value.aminmax()
        (low, high), (lowest, highest) = map(float, ends), self._current.get(observer, (math.inf, -math.inf))
        self._current[observer] = min(low, lowest), max(high, highest)

    def _sees_the_same_again(self, node: Node) -> bool:
        """A plain observer that is shared across an op which only moves values."""
        moved = node.all_input_nodes[0]
        before = moved.all_input_nodes[0] if is_op(moved, Kind.MOVE | Kind.COPY) else moved
        return self._observers.get(before) is self._observers[node] and _is_plain(self._observers[node])


def observer_states(prepared: GraphModule) -> dict[str, dict[str, Any]]:
    """All the numbers that each observer holds."""
    held = {
        name: vars(each) | buffers_of(each)
        for name, each in prepared.named_children()
        if hasattr(each, "calculate_qparams")
    }
    return {
        name: {k: v for k, v in own.items() if isinstance(v, _NUMBERS) and k[0] != "_"} for name, own in held.items()
    }


def set_observer_states(prepared: GraphModule, states: Mapping[str, Mapping[str, Any]]) -> None:
    for name, state in states.items():
        for key, value in state.items():
            setattr(prepared.get_submodule(name), key, value)
