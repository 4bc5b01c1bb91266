"""One model with its samples, on which plans are carried out."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import GraphModule, Node

from etnpu._errors import InputError, suggestion
from etnpu._mapping import mapped
from etnpu._progress import Announce, counted
from etnpu._quantize import side_branch, smoothing, tables
from etnpu._quantize.calibrating import calibrate, observer_states, set_observer_states
from etnpu._quantize.graph import Observed, copy_graph, float_graph, observe, rename
from etnpu._quantize.grids import grid_of
from etnpu._quantize.plan import Plan
from etnpu._quantize.rounding import is_dense, rounded_weights
from etnpu._quantize.selection import selected
from etnpu._quantize.statistics import Channels, layers, measure_channels, weight_of
from etnpu._runner import Inputs
from etnpu.backends.transforms.attention.caches import CACHE_BITS, find_caches
from etnpu.backends.transforms.precision.formats import FLOAT, Format, format_of, set_format
from etnpu.backends.transforms.precision.retype import widen_for_quantizer
from etnpu.backends.transforms.precision.scaling import Scaler, drop_if_unused
from etnpu.exir import options
from etnpu.exir.backend.backend import Chip
from etnpu.exir.backend.remembered import remembered
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import set_note

STAGE = "Quantizing"
WIDE = Format("16a8w")
_SUFFIXES = (*side_branch.SUFFIXES, smoothing.SUFFIX, *tables.SUFFIXES)
_UNSET = Format("")
_Site = TypeVar("_Site")


@dataclasses.dataclass
class Realized:
    """A plan, carried out up to the conversion."""

    plan: Plan
    observed: Observed
    replaced: dict[str, Tensor]  # By layer, the weights as they were before compensated rounding.


class Workbench:
    """Takes `module` over, which is a `plain_graph`."""

    def __init__(
        self,
        module: GraphModule,
        chip: Chip,
        samples: Sequence[Inputs],
        announce: Announce,
        *,
        keep_float: Sequence[str] = (),
        keep_16bit: Collection[str] = (),
        judged: Collection[int] | None = None,
    ) -> None:
        self.chip, self.samples, self.announce, self.judged = chip, samples, announce, judged
        self._channels: dict[tuple[tuple[str, int], ...], dict[str, Channels]] = {}
        self.four_bit: dict[bytes, Tensor] = {}  # By the float weight. They take minutes, and suit any plan.
        widen_for_quantizer(module, options.current())
        if keep_16bit and WIDE.scheme not in chip.schemes:
            raise InputError(f"{chip.name} has no 16-bit activations. Leave out `keep_16bit`.")
        for chosen, patterns, option in (
            (WIDE, keep_16bit, "`keep_16bit`"),
            (Format(FLOAT), keep_float, "`keep_float`"),
        ):
            for node in selected(module, patterns, option):
                set_format(node, chosen)
        self.base = float_graph(module, chip.quantizer(chip.schemes[0]))

    def kept(self, node: Node) -> Format | None:
        """The format that the user asked for."""
        return None if (chosen := format_of(node, _UNSET)) == _UNSET else chosen

    def channels(self, plan: Plan) -> dict[str, Channels]:
        """Those of each layer's input, with the plan's side branches and before any smoothing."""
        key = tuple(sorted(plan.side_branches.items()))
        if key not in self._channels:
            module = self.rewritten(Plan(plan.scheme, side_branches=plan.side_branches))
            self._channels[key] = measure_channels(module, self.counted("measuring channels"))
        return self._channels[key]

    def rewritten(self, plan: Plan) -> GraphModule:
        """A copy of the float graph with the plan's rewrites, which leave its result as it is."""
        module = copy_graph(self.base)
        scaler = Scaler(module)
        lookups = {op.node.name: op for op in tables.large_tables(scaler)}
        for name in plan.scaled_tables:
            tables.scale_rows(_site(lookups, name, "scaled_tables"))
        caches = {str(cache.state.target): cache.state for cache in find_caches(module)} if plan.caches else {}
        for name, bits in plan.caches.items():
            set_note(_site(caches, name, "caches"), CACHE_BITS, bits)
        if plan.side_branches:
            found = side_branch.side_branch_sites(scaler, self.channels(Plan(plan.scheme)))
            blocks = {site.name: site for site in found}
            for name, width in plan.side_branches.items():
                _site(blocks, name, "side_branches").apply(scaler, width)
        if plan.smoothing:
            scaler = Scaler(module)
            sites = {site.name: site for site in smoothing.smoothing_sites(scaler, self.channels(plan))}
            for name, strength in plan.smoothing.items():
                if name in sites or not name.endswith(_SUFFIXES):
                    _site(sites, name, "smoothing").apply(scaler, strength)
        module.recompile()
        return module

    def observe(self, module: GraphModule, chosen: Format) -> Observed:
        """Calibrates a copy in which every op has one format."""
        duplicate = copy_graph(module)
        for node in duplicate.graph.nodes:
            set_format(node, chosen)
        return observe(
            duplicate, self.chip.quantizer(chosen.scheme), self._calibration(f"calibrating {chosen.scheme}"), {}
        )

    def round_weights(self, module: GraphModule, formats: Mapping[Node, Format]) -> dict[Node, Tensor]:
        dense = (op.node for op in layers(module, Scaler(module).stored) if is_dense(op))
        chosen = {node: formats[node] for node in dense if node in formats}
        return rounded_weights(module, chosen, self.counted("rounding weights"), self.counting) if chosen else {}

    def realize(self, plan: Plan) -> Realized:
        module = self.rewritten(plan)
        plan = _migrated(plan, module) if plan.version == 1 else plan
        for node, chosen in self._formats(module, plan).items():
            set_format(node, chosen)
        self.chip.rewrite_for_formats(module)
        formats = {node: format_of(node, WIDE) for node in module.graph.nodes if node.op == "call_function"}
        most_bits = 8 if plan.compensated_rounding else 4
        dense = [op for op in layers(module, Scaler(module).stored) if "transpose" not in op.name]
        grids = {op.node: grid for op in dense if (grid := grid_of(weight_of(op), formats[op.node]))}
        narrow = {n: each for n, each in formats.items() if (each.weight_bits or 32) <= most_bits and n not in grids}
        digests = {} if plan.compensated_rounding else _weight_digests(module, narrow)
        rounded = {node: self.four_bit[digest] for node, digest in digests.items() if digest in self.four_bit}
        rounded |= self.round_weights(module, {node: each for node, each in narrow.items() if node not in rounded})
        self.four_bit.update({digest: rounded[node] for node, digest in digests.items() if node in rounded})
        rounded |= {node: mapped(grid.weight) for node, grid in grids.items()}
        replaced = {layer.name: swap_weight(layer, new) for layer, new in rounded.items()}
        quantizer = self.chip.quantizer(self.chip.schemes[0] if plan.scheme == FLOAT else plan.scheme)
        given: dict[Any, Any] = {(node.all_input_nodes[1].name, node.name): grid for node, grid in grids.items()}
        return Realized(plan, observe(module, quantizer, self._calibration("calibrating"), given), replaced)

    def _calibration(self, doing: str) -> Callable[[GraphModule], None]:
        def calibrated(prepared: GraphModule) -> dict[str, Any]:
            calibrate(prepared, self.counted(doing))
            return observer_states(prepared)

        def run(prepared: GraphModule) -> None:
            given = prepared, observer_states(prepared), self.samples
            set_observer_states(prepared, remembered("ranges", given, functools.partial(calibrated, prepared)))

        return run

    def counted(self, doing: str) -> Iterator[Inputs]:
        return self.counting(self.samples, f"{doing}, sample")

    def counting(self, items: Collection[Any], what: str) -> Iterator[Any]:
        return counted(items, self.announce, STAGE, what)

    def _formats(self, module: GraphModule, plan: Plan) -> dict[Node, Format]:
        ops = {node.name: node for node in module.graph.nodes if node.op == "call_function"}
        for name in plan.ops:
            if not name.endswith(_SUFFIXES):  # Such an op goes when the user takes its rewrite out of the plan.
                _site(ops, name, "ops")
        for name, scheme in (("the model", plan.scheme), *plan.ops.items()):
            if scheme not in (*self.chip.schemes, FLOAT):
                choices = ", ".join((*self.chip.schemes, FLOAT))
                raise InputError(f"The plan gives {name} the scheme '{scheme}'. {self.chip.name} has {choices}.")
        formats = {node: Format(plan.ops.get(name, plan.scheme)) for name, node in ops.items()}
        for layer in layers(module, Scaler(module).stored):
            if formats[layer.node].weight_bits == 4 and has_whole_blocks(layer, plan.block_size):
                formats[layer.node] = Format(formats[layer.node].scheme, plan.block_size)
        return formats


def _migrated(plan: Plan, module: GraphModule) -> Plan:
    """A plan of version 1 can name ops that today's rewrites remove. Its layers must all be there still."""
    names = {node.name for node in module.graph.nodes}
    ops = {name: each for name, each in plan.ops.items() if name in names or name.startswith(("linear", "conv"))}
    return dataclasses.replace(plan, ops=ops)


def _weight_digests(module: GraphModule, formats: Mapping[Node, Format]) -> dict[Node, bytes]:
    digests = {}
    for layer in layers(module, Scaler(module).stored):
        if layer.node in formats and is_dense(layer):
            weight = weight_of(layer).float().contiguous()
            digests[layer.node] = (
                hashlib.sha256(weight.numpy().data).digest() + f"{weight.shape}{formats[layer.node]}".encode()
            )
    return digests


def has_whole_blocks(layer: Op, size: int) -> bool:
    return size > 0 and is_dense(layer) and layer.operand("weight").shape[1] % size == 0


def swap_weight(layer: Node, weight: Tensor) -> Tensor:
    """Returns the one that it had."""
    old = Op(layer).operand("weight")
    before: Any = old.constant
    layer.update_arg(1, new := Builder(layer).constant(weight, "weight"))
    drop_if_unused(old.node)
    if not old.node.users:
        rename(new, old.node.name)  # Its observer goes by that.
    return before.detach()


def _site(sites: Mapping[str, _Site], name: str, key: str) -> _Site:
    if name not in sites:
        raise InputError(
            f"The plan has '{name}' under '{key}', and this model has no such place.{suggestion(name, sites)} "
            "A plan fits one exported model and one family of NPUs."
        )
    return sites[name]
