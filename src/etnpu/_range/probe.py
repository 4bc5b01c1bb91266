"""Finds the tensors whose range fp16 cannot hold, and of those the ones for which that changes the result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from etnpu._compat.private.torch import tree_map_only
from etnpu._judge.demand import FLOAT_TOLERANCE
from etnpu._judge.scores import largest_error, sqnr
from etnpu._judge.survey import Survey
from etnpu._runner import FromState, Inputs, Runner, is_real
from etnpu.backends.transforms.precision.masks import HUGE, mask_gains
from etnpu.backends.transforms.precision.retype import SENTINEL, finite_peak, keeps_its_types
from etnpu.backends.transforms.precision.scale_rules import implied_value
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.op import Op

FP16_STEP = 2.0**-24  # Between the smallest numbers.
_BIAS_STEP = 2.0**-14  # The smallest normal number. HTP garbles a bias below it.
_SMALL_WEIGHT = 2.0**-8  # A weight that peaks above this loses next to nothing to FP16_STEP.
_MOST_WITNESSES = 3


class Probe:
    """The module may be rewritten between calls, as long as its result stays."""

    def __init__(self, module: GraphModule, samples: Iterable[Inputs], judged: Collection[int] | None = None) -> None:
        self.module, self._masks, self._stored = module, mask_gains(module), stored_values(module)
        self.unharmed = 50.0  # dB. Rounding to fp16's 11 bits leaves a model about this much.
        self.peaks: dict[Node, float] = {}
        self.score_peaks: dict[Node, float] = {}  # Inside each fused attention.
        self._witnesses: list[Inputs] = []
        self._reference: list[Sequence[Any]] = []
        self._survey = Survey.of(module)
        self._measure(samples)
        self._scales = self._survey.scales(judged)

    def overflowing(self, margin: float) -> list[Node]:
        return [node for node in self.tensors() if self.peaks[node] * self._margin(node, margin) > FP16_MAX]

    def tensors(self) -> list[Node]:
        """All but the weights that plainly fit."""
        nodes = (node for node in self.module.graph.nodes if self.peaks.get(node))
        return [n for n in nodes if not (self._stored.is_weight(n) and _SMALL_WEIGHT < self.peaks[n] <= FP16_MAX)]

    def harmful(self, nodes: Sequence[Node], margin: float, is_open: Callable[[Node], bool]) -> Iterator[Node]:
        """Those that spoil the result if they have fp16's range less a margin. `is_open` is asked as late as can be."""
        nodes = [node for node in nodes if node.users and is_open(node)]
        if nodes and self._harms(nodes, margin):
            if len(nodes) == 1:
                yield nodes[0]
            else:
                yield from self.harmful(nodes[: len(nodes) // 2], margin, is_open)
                yield from self.harmful(nodes[len(nodes) // 2 :], margin, is_open)

    def note_new_nodes(self) -> None:
        """Measures what a rewrite has added, on the samples that were kept."""
        known = set(self.peaks)
        _Widened(self.module, lambda node, value: None if node in known else self._note(node, value)).run_all(
            self._witnesses
        )

    def _measure(self, samples: Iterable[Inputs]) -> None:
        """Keeps the first sample, and those with the highest peaks. A model with state needs its calls in order."""
        runner = _Widened(
            self.module, lambda n, x: self._note(n, self._survey.watch(n, x)), on_attention=self._note_scores
        )
        kept: list[tuple[Inputs, Sequence[Any]]] = []
        inputs: list[Inputs] = []
        highest = FP16_MAX / 16

        def remembered() -> Iterator[Inputs]:
            for sample in samples:
                inputs[:] = [sample]
                yield sample

        def until_state_is_full() -> Iterator[list[Any]]:
            try:
                yield from runner.outputs(remembered())
            except (IndexError, RuntimeError):
                if not (kept and runner.state):
                    raise

        for outputs in map(self._survey.add, until_state_is_full()):
            peak = max((size for node, size in self.peaks.items() if node.op != "get_attr"), default=0)
            is_in_turn = runner.state and not isinstance(inputs[0], FromState)
            if not kept or peak > highest or is_in_turn:
                kept.append((inputs[0], outputs))
                kept = kept if is_in_turn else [kept[0], *kept[1:][1 - _MOST_WITNESSES :]]
            highest = max(highest, peak)
        self._witnesses, self._reference = [each for each, _ in kept], [each for _, each in kept]

    def _note(self, node: Node, value: Tensor) -> None:
        if node not in self.peaks or not self._stored.is_weight(node):
            data = value.masked_fill(self._is_mask(node, value), 0) if node in self._masks else value
            self.peaks[node] = max(self.peaks.get(node, 0.0), finite_peak(data))

    def _note_scores(self, op: Op, query: Tensor, key: Tensor) -> None:
        scale = implied_value(op, "scale") if op["scale"] is None else op["scale"]
        bound = float(query.norm(dim=-1).max() * key.norm(dim=-1).max()) * float(scale or 1)
        if bound > FP16_MAX / 16:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3) if op.get("enable_gqa") else key
            peak = finite_peak(query @ key.mT) * float(scale or 1)
            self.score_peaks[op.node] = max(self.score_peaks.get(op.node, 0.0), peak)

    def _is_mask(self, node: Node, value: Tensor) -> Tensor:
        """Huge negative scores only need to stay so, and so do the constants that make them."""
        return (value.abs() if node.op == "get_attr" else -value) * self._masks[node] >= HUGE

    def _margin(self, node: Node, margin: float) -> float:
        return 1 if self._stored.is_weight(node) else margin

    def _harms(self, nodes: Collection[Node], margin: float) -> bool:
        limited = set(nodes)

        def limit(node: Node, value: Tensor) -> Tensor:
            if node not in limited or value.dtype == torch.float16:
                return value
            top = FP16_MAX / self._margin(node, margin)
            step = _BIAS_STEP if any(op.aten and op.get("bias") is node for op in map(Op, node.users)) else FP16_STEP
            held = value.float().clamp(-top, top)
            held = torch.where(held.abs() < _BIAS_STEP, (held / step).round_() * step, held)
            stays = self._is_mask(node, value) if node in self._masks else value.abs() >= SENTINEL
            return torch.where(stays, value, held)

        got = list(_Widened(self.module, change=limit).outputs(self._witnesses))
        triples = (each for sides in zip(got, self._reference) for each in zip(self._scales, *sides))
        if any(scale and isinstance(b, Tensor) and not is_real(b) and not torch.equal(a, b) for scale, a, b in triples):
            return True
        is_noisy = sqnr(got, self._reference, self._scales) < self.unharmed
        return is_noisy or largest_error(got, self._reference, self._scales) > FLOAT_TOLERANCE / 2


class _Widened(Runner):
    """Computes in fp32 what the graph computes in bfloat16, whose own rounding would hide the harm."""

    def __init__(
        self,
        module: GraphModule,
        watch: Callable[[Node, Tensor], object] | None = None,
        change: Callable[[Node, Tensor], Tensor] | None = None,
        on_attention: Callable[[Op, Tensor, Tensor], None] | None = None,
    ) -> None:
        super().__init__(module, watch)
        self._change, self._on_attention = change, on_attention

    @property
    def state(self) -> dict[Any, Tensor]:
        return _widened(super().state)

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n.op != "get_attr":  # A weight is widened for one op at a time.
            value = _widened(value)
        if self._change and is_real(value) and not self.aliases.is_written_from(n, n.next):
            return self._change(n, value)
        return value

    def compute(self, node: Node, operands: dict[Node, Any]) -> Any:
        op = Op(node)
        if keeps_its_types(op):
            were_narrow = (each for each in operands if getattr(each.meta.get("val"), "dtype", None) == torch.bfloat16)
            return super().compute(node, operands | {each: operands[each].bfloat16() for each in were_narrow})
        if node.op == "output":
            return super().compute(node, operands)
        operands = _widened(operands)
        if self._on_attention and op.name == "scaled_dot_product_attention":
            self._on_attention(op, operands[op["query"]], operands[op["key"]])
        arguments = map_aggregate(
            (node.args, node.kwargs), lambda each: torch.float32 if each is torch.bfloat16 else each
        )
        args, kwargs = map_arg(arguments, operands.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]


def _widened(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, tree)
