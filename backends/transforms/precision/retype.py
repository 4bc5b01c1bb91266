"""Makes a graph compute in another float type where it computed in a 16-bit one. Its inputs and outputs keep theirs."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from etnpu._compat.private.torch import detect_fake_mode, schema_of, tree_leaves
from etnpu.backends.transforms.precision.masks import mask_gains
from etnpu.exir.graph.aliases import Aliases, recompute, stored_values, written_by
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import FP16_MAX
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, dtype_of, is_tensor
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.reasons import Cause, Reason, is_pinned, pin_to_cpu
from etnpu.exir.options import Options
from etnpu.exir.state.buffers import note_conversion

aten = torch.ops.aten

SENTINEL = 1e30  # Such as `finfo.min`. It stands for an infinity, and any huge value serves.
_FEW_BITS_LEFT = 2.0**-20
_VALUE_TYPES = ("Tensor", "number", "Optional[number]", "float", "Optional[float]")


def retype(module: GraphModule, old: torch.dtype, dtype: torch.dtype, program: ExportedProgram | None = None) -> bool:
    """Regions must have been inlined. No tensor is written to. An op that is pinned to the CPU computes in fp32."""
    had = {node for node in module.graph.nodes if _has_type(node, old)}
    if not had or any(keeps_its_types(Op(node)) and had.intersection(written_by(node)) for node in module.graph.nodes):
        return False
    _Retyping(module, old, dtype, program, had).run()
    module.recompile()
    return True


def widen_for_quantizer(module: GraphModule, options: Options) -> bool:
    """A quantizer takes only fp32. A model that merely casts some values to fp16 keeps those casts."""
    sources = (node for node in module.graph.nodes if node.op in ("placeholder", "get_attr") and node.users)
    narrow = [torch.float16] * any(_has_type(node, torch.float16) for node in sources)
    changes = [retype(module, old, torch.float32) for old in narrow + [torch.bfloat16] * options.bfloat16_as_float16]
    return any(changes)


class _Retyping:
    def __init__(
        self, module: GraphModule, old: torch.dtype, dtype: torch.dtype, program: ExportedProgram | None, had: set[Node]
    ):
        self.old = old
        self.graph, self.dtype, self.program, self.had = module.graph, dtype, program, had
        self.stored, self.aliases = stored_values(module, program), Aliases(module.graph)
        self.masks = mask_gains(module, self.stored)
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}

    def run(self) -> None:
        ops = [node for node in self.graph.nodes if node.op == "call_function"]
        ops = [node for node in ops if node in self.had or self.had.intersection(node.all_input_nodes)]
        for node in ops if self.dtype == torch.float16 else ():
            self._pin_if_out_of_range(Op(node, self.stored))
        for node in self.graph.nodes:
            if node in self.had and self.stored.name(node) is not None:
                self._retype_stored(node)
        for node in ops:
            self._retype_op(Op(node, self.stored))
        self._restore_outputs()
        for node in filter(self._converts_at_an_end, self.graph.nodes):
            pin_to_cpu(
                node,
                Reason(
                    Cause.BOUNDARY,
                    f"converts the method's input or output, which stays {str(self.old).removeprefix('torch.')}",
                ),
            )

    def _converts_at_an_end(self, node: Node) -> bool:
        if not is_op(node, Kind.CAST) or _has_type(node, self.old) == _has_type(
            source := node.all_input_nodes[0], self.old
        ):
            return False
        return (
            all(user.op == "output" for user in node.users)
            if _has_type(node, self.old)
            else self.stored.is_input(source)
        )

    def _pin_if_out_of_range(self, op: Op) -> None:
        if not is_pinned(op.node) and (culprit := next(self._unfit_operands(op), None)):
            pin_to_cpu(op.node, Reason(Cause.RANGE, f"fp16 cannot hold {culprit}"))
            warnings.warn(
                f"fp16 cannot hold {culprit}, so {describe(op.node)} runs on the CPU. With samples, etnpu.lower can "
                "rescale it.",
                stacklevel=1,
            )

    def _unfit_operands(self, op: Op) -> Iterator[str]:
        for node in op.node.all_input_nodes:
            weight = self._weight_behind(node)
            tensor = None if weight is None or weight in self.masks else self.stored.tensor(weight)
            if weight is not None and tensor is not None and tensor.is_floating_point():
                is_factor = op.base_name in ("mul", "div", "matmul") or (op.aten and op.get("weight") is node)
                peak = finite_peak(tensor)
                if peak > FP16_MAX or (is_factor and 0 < peak < _FEW_BITS_LEFT):
                    yield f"the weight '{self.stored.name(weight)}', which peaks at {peak:.3g}"
        for value in _numbers(op) if op.node in self.had and op.node not in self.masks else ():
            if FP16_MAX < abs(value) < SENTINEL:
                yield f"the constant {value:.3g}"

    def _weight_behind(self, node: Node) -> Node | None:
        if is_op(node, Kind.CAST):
            return self._weight_behind(node.all_input_nodes[0])
        return node if self.stored.is_weight(node) else None

    def _retype_stored(self, node: Node) -> None:
        """A weight that an op on the CPU reads stays as it is, with its range."""
        tensor = self.stored.tensor(node)
        if tensor is None or (self.stored.is_weight(node) and any(self._wanted(u) != self.dtype for u in node.users)):
            return
        if tensor.dtype != self.dtype:  # Two nodes can read one attribute.
            converted = tensor.detach().to(self.dtype)
            limits = torch.finfo(self.dtype)
            if self.stored.is_state(node):
                note_conversion(tensor, converted)
            self.stored.replace(node, converted.clamp_(limits.min, limits.max))
        with detect_fake_mode([node.meta["val"]]) or torch.no_grad():
            node.meta["val"] = node.meta["val"].detach().to(self.dtype)
        node.meta.pop("tensor_meta", None)

    def _wanted(self, node: Node) -> torch.dtype:
        """The type that an op computes in, where it had the old one."""
        op = Op(node)
        is_last_cast = op.is_(Kind.CAST) and all(user.op == "output" for user in node.users)
        if keeps_its_types(op) or (is_last_cast and node in self.had and op.source.node not in self.had):
            return self.old
        return torch.float32 if is_pinned(node) and not written_by(node) else self.dtype

    def _retype_op(self, op: Op) -> None:
        node, wanted = op.node, self._wanted(op.node)
        if op.is_(aten._assert_tensor_metadata):
            self.graph.erase_node(node)
            return
        as_they_are = node.all_input_nodes[:1] if op.is_(Kind.CAST) or op.base_name == "getitem" else ()
        for operand in node.all_input_nodes:
            if operand in self.had and operand not in as_they_are:
                self._give(node, operand, wanted)
        if wanted != self.old:
            huge = [n for n in _numbers(op) if wanted == torch.float16 and node in self.had and abs(n) > FP16_MAX]
            change = functools.partial(_changed, old=self.old, dtype=wanted, huge=huge)
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), change)
            if op.base_name in ("to", "type_as") and self.aliases.writes(node) + self.aliases.writes(op.source.node):
                self._keep_copying(op)
            node.meta["val"] = recompute(node)
            node.meta.pop("tensor_meta", None)

    def _keep_copying(self, cast: Op) -> None:
        """A cast between equal types returns its operand, which a write to either would then change."""
        if cast.node not in self.aliases.bases:
            copy = Builder(cast.node)(aten.clone.default, cast.source.node)
            cast.node.update_arg(0, copy)

    def _give(self, reader: Node, operand: Node, dtype: torch.dtype) -> None:
        if not is_tensor(operand) or dtype_of(operand) == dtype:
            return
        if (cast := self.casts.get((operand, dtype))) is None:
            cast = Builder(reader)(aten._to_copy.default, operand, dtype=dtype)
            if self.stored.is_input(operand) or not self.aliases.writes(operand):
                self.casts[operand, dtype] = cast
        reader.replace_input_with(operand, cast)

    def _restore_outputs(self) -> None:
        output = self.graph.output_node()
        for (node, dtype), cast in self.casts.items():
            if dtype == self.dtype and self.aliases.writes(node):
                Builder(cast, before=output)(aten.copy_.default, node, cast)
        specs: list[Any] = self.program.graph_signature.output_specs if self.program else []
        returned: Any = output.args[0]
        results = list(returned)
        for at, node in enumerate(results):
            is_state = bool(specs) and specs[at].kind == OutputKind.BUFFER_MUTATION
            dtype = self.dtype if is_state else self.old
            if node in self.had and dtype_of(node) != dtype:
                results[at] = Builder(node, before=output)(aten._to_copy.default, node, dtype=dtype)
                if specs:
                    specs[at].arg = type(specs[at].arg)(results[at].name)
        output.args = (type(returned)(results),)


def finite_peak(tensor: torch.Tensor) -> float:
    """The largest size in it, apart from infinities and what stands for them."""
    if not tensor.numel():
        return 0.0
    low, high = tensor.detach().aminmax()
    peak = max(-float(low), float(high))
    return peak if peak < SENTINEL else float(torch.where(tensor.abs() < SENTINEL, tensor.detach(), 0).abs().max())


def _has_type(node: Node, dtype: torch.dtype) -> bool:
    return any(getattr(value, "dtype", None) == dtype for value in tree_leaves(node.meta.get("val")))


def keeps_its_types(op: Op) -> bool:
    """An op that reads bits, or whose code is not ours to retype: a custom op, or control flow."""
    is_foreign = op.node.op == "call_function" and not op.base_name
    return is_foreign or op.is_(aten.view.dtype, Kind.CONVERSION)


def _numbers(op: Op) -> list[float]:
    """Those that the op computes with, as opposed to sizes and positions."""
    schema = schema_of(op.aten).arguments if op.aten else ()
    values = (op[each.name] for each in schema if str(each.type) in _VALUE_TYPES)
    return [value for value in values if isinstance(value, int | float)]


def _changed(value: Any, old: torch.dtype, dtype: torch.dtype, huge: list[float]) -> Any:
    if isinstance(value, int | float) and value in huge and math.isfinite(value):
        return math.copysign(FP16_MAX, value)
    return dtype if value is old else value
