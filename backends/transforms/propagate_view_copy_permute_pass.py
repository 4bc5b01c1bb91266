"""Moves the permutes and views of an edge graph to where they cost least, and fuses and cancels them there."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu._compat.private.exir import EdgeOpOverload, exir_ops
from etnpu.backends.transforms.layout import crossings
from etnpu.backends.transforms.layout.cheapest_stages import Price, cheapest_stages
from etnpu.backends.transforms.layout.crossings import Crossing, static_shape
from etnpu.backends.transforms.layout.layout_plan import LayoutPlan, Op, Tensor, Use
from etnpu.backends.transforms.layout.op_frame import Frame
from etnpu.backends.transforms.layout.program_constants import ProgramConstants
from etnpu.backends.transforms.layout.rearrangement import ANY_RANK, CACHE_SIZE, Rearrangement, Step, Transposition
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op, mutates
from etnpu.exir.graph.op import set_value
from etnpu.exir.speed.fake_values import new_empty

_aten = exir_ops.edge.aten
PERMUTE, VIEW = _aten.permute_copy.default, _aten.view_copy.default
MATMULS = (_aten.bmm.default, _aten.matmul.default)


class PropagateViewCopyPermutePass(PassBase):
    """Edits the graph in place, without a retrace. The result never transposes more bytes than the input.

    This form moves nothing without a gain. A backend says what it can run by overriding the methods after `call`.
    With `exported_program`, permutes and views of its parameters and buffers are folded too.
    """

    direction = 0
    moves_views = True
    max_written_rank = ANY_RANK  # Above it, a permute is written in the fewest dims that it can have.

    def __init__(self, exported_program: ExportedProgram | None = None) -> None:
        self.exported_program = exported_program

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        has_work = any(node.target == PERMUTE or is_view(node) for node in graph.nodes)
        if not has_work or any(map(mutates, graph.nodes)):
            return PassResult(graph_module, False)
        constants = ProgramConstants(graph_module, self.exported_program)
        dataflow = _Dataflow(graph_module, self, constants)
        plan = LayoutPlan(dataflow.tensors.values(), dataflow.transposed_bytes)
        plan.choose_memory_orders()
        if self.moves_views:
            plan.choose_shapes()
        modified = _Writer(dataflow, self, constants).write()
        if modified:
            graph_module.recompile()
        return PassResult(graph_module, modified)

    def crossing(self, node: Node) -> Crossing | None:
        """How permutes and views cross this op, or None if they must not."""
        return crossings.crossing_of(node)

    def batching(self, node: Node) -> Crossing | None:
        """Which dims the op acts along. It can be split or merged along the others, even if no permute crosses it."""
        if node.target in MATMULS and all(each.meta["val"].dim() >= 2 for each in node.all_input_nodes):
            return crossings.MATRICES
        return self.crossing(node)

    def accepts(self, node: Node, old: Frame, new: Frame) -> bool:
        """Whether the op, which runs in the old frame, also runs in the new one."""
        return new.rank <= max(old.rank, 4)

    def is_movable(self, node: Node) -> bool:
        """Whether this permute or view does nothing but rearrange its input."""
        return True

    def only_moves(self, node: Node, source: Node) -> bool:
        """The same of a slice, an expand or one result of a split, whose input is `source`."""
        return self.is_movable(node)

    def is_foldable(self, constant: Node) -> bool:
        return True

    def position(self, tensor: Node, index: int, count: int) -> int:
        """Of two equally cheap tensors, the one with the lower position is transposed. It is never negative."""
        return (count + self.direction * index) * abs(self.direction)

    def element_bytes(self, tensor: Node) -> int:
        return tensor.meta["val"].element_size()

    def max_transpose_rank(self, tensor: Node) -> int:
        """0 if the backend cannot transpose this tensor at all."""
        return ANY_RANK

    def price(self, tensor: Node) -> Price | None:
        """What each transposition of this tensor costs. With a price, one may be written as several cheaper ones."""
        return None

    def free_transposition(self, reader: Node, operand: Node) -> Transposition | None:
        """One that costs nothing where it makes this operand, since the backend fuses it into the op."""
        return None

    def annotate(self, node: Node, source: Node) -> None:
        """Adds the backend's metadata to a new permute or view of `source`."""


class PropagateViewCopyPermuteUpPass(PropagateViewCopyPermutePass):
    """Of equally cheap places, takes the one nearest the inputs."""

    direction = 1


class PropagateViewCopyPermuteDownPass(PropagateViewCopyPermutePass):
    """Of equally cheap places, takes the one nearest the outputs."""

    direction = -1


def has_symbolic_shapes(module: GraphModule) -> bool:
    """Tensors with such shapes have no byte count, so the pass leaves them and their ops alone."""
    values = (value for node in module.graph.nodes for value in crossings.results_of(node))
    return any(type(size) is not int for value in values if isinstance(value, torch.Tensor) for size in value.shape)


def is_view(node: Node) -> bool:
    """Whether `node` is a reshape of the edge dialect."""
    return isinstance(node.target, EdgeOpOverload) and is_op(node, Kind.RESHAPE)


def step_of(node: Node) -> Step:
    """What a permute or a view does."""
    shape = tuple(node.meta["val"].shape)
    if node.target != PERMUTE:
        return Step(shape)
    order: Any = node.args[1] if len(node.args) > 1 else node.kwargs["dims"]
    return Step(shape, tuple(dim % len(shape) for dim in order))


def apply_step(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    return tensor.reshape(step.shape) if step.order is None else tensor.permute(step.order)


class _Reading(NamedTuple):
    """A node, as a rearrangement of the nearest node above it that is not a permute or a view."""

    source: Node
    path: Rearrangement


@dataclass
class _Crossed:
    op: Op
    crossing: Crossing
    first_frame: Frame


class _Dataflow:
    """A graph as the plan's plain values."""

    def __init__(self, module: GraphModule, rules: PropagateViewCopyPermutePass, constants: ProgramConstants) -> None:
        self.graph = module.graph
        self.tensors: dict[Node, Tensor] = {}
        self.chain_nodes: dict[Node, _Reading] = {}
        self.ops: dict[Node, _Crossed] = {}
        self.uses: dict[Node, dict[Node, Use]] = {}  # By reader, and then by the input that it names.
        self.sources: dict[Tensor, Node] = {}
        self.transposed_bytes = 0
        self._rules, self._constants = rules, constants
        count = len(self.graph.nodes)
        for index, node in enumerate(self.graph.nodes):
            if self._is_chain_node(node):
                self._extend_chain(node)
                continue
            self.uses[node] = {read: self._use(read, node) for read in node.all_input_nodes if self._is_known(read)}
            self._add_op(node)
            self._add_tensor(node, rules.position(node, index, count))

    def _is_known(self, node: Node) -> bool:
        return node in self.tensors or node in self.chain_nodes

    def _is_chain_node(self, node: Node) -> bool:
        return (
            (node.target == PERMUTE or is_view(node))
            and len(node.all_input_nodes) == 1
            and self._is_known(node.all_input_nodes[0])
            and static_shape(node.meta.get("val")) is not None
            and self._rules.is_movable(node)
        )

    def _reading(self, node: Node) -> _Reading:
        return self.chain_nodes.get(node) or _Reading(node, self.tensors[node].moved)

    def _extend_chain(self, node: Node) -> None:
        source, path = self._reading(node.all_input_nodes[0])
        tensor, step = self.tensors[source], step_of(node)
        if step.order is None:
            link = Rearrangement.view(path.target, step.shape)
        else:
            link = Rearrangement.permute(path.target, step.order)
        self.transposed_bytes += 0 if tensor.is_constant else tensor.bytes * len(link.stages)
        self.chain_nodes[node] = _Reading(source, path.then(link, tensor.max_rank))

    def _use(self, node: Node, reader: Node) -> Use:
        source, path = self._reading(node)
        use = Use(self.tensors[source], path, free=self._rules.free_transposition(reader, node))
        use.tensor.uses.append(use)
        return use

    def _add_op(self, node: Node) -> None:
        crossing = self._rules.crossing(node) if node.op == "call_function" else None
        frame = crossings.read_frame(node, crossing) if crossing else None
        if crossing is None or frame is None:
            return
        if isinstance(node.meta["val"], tuple | list) and any(u.target is not operator.getitem for u in node.users):
            return
        operands = [self.uses[node][operand] for operand in crossings.operands_of(node, crossing)]
        shapes = (*(use.path.target for use in operands), *(tuple(v.shape) for v in crossings.results_of(node)))
        op = Op(frame, shapes, functools.partial(self._rules.accepts, node, frame), operands)
        for port, use in enumerate(operands):
            use.reader, use.port = op, port
        self.ops[node] = _Crossed(op, crossing, frame)

    def _add_tensor(self, node: Node, position: int) -> None:
        shape = static_shape(node.meta.get("val"))
        if shape is None:
            return
        rules = self._rules
        tensor = Tensor(
            Rearrangement.view(shape, shape), rules.element_bytes(node), rules.max_transpose_rank(node), position
        )
        if price := rules.price(node):
            tensor.price = functools.partial(_total_price, price)
        tensor.is_constant = node in self._constants and rules.is_foldable(node)
        writer, index = node.args if node.target is operator.getitem else (node, 0)
        if writer in self.ops:
            op = self.ops[writer].op  # type: ignore[index]
            tensor.writer, tensor.port = op, len(op.operands) + index % (len(op.shapes) - len(op.operands))  # type: ignore[operator, assignment]
            op.results.append(tensor)
        self.tensors[node], self.sources[tensor] = tensor, node


class _Writer:
    """Makes the graph say what the plan says. A permute or view that is still right is kept."""

    def __init__(self, dataflow: _Dataflow, rules: PropagateViewCopyPermutePass, constants: ProgramConstants) -> None:
        self._flow, self._rules, self._constants = dataflow, rules, constants
        self._steps: dict[tuple[Node, Step], Node] = {}
        self._transposed: dict[tuple[Node, tuple], Node] = {}
        self._folded: dict[tuple[Node, Rearrangement], Node] = {}

    def write(self) -> bool:
        flow = self._flow
        modified = any(crossed.op.has_moved for crossed in flow.ops.values())
        for node in list(flow.graph.nodes):
            if node not in flow.chain_nodes:
                modified |= self._rewire(node)
            elif not _has_moved(flow.tensors[flow.chain_nodes[node].source]):
                self._steps.setdefault((node.all_input_nodes[0], step_of(node)), node)
        for node in reversed(flow.chain_nodes):
            if not node.users:
                flow.graph.erase_node(node)
                modified = True
        self._constants.finish()
        return modified

    def _rewire(self, node: Node) -> bool:
        flow = self._flow
        inputs = {old: self._build(use, old, node) for old, use in flow.uses[node].items()}
        if node.op == "output":
            self._keep_outputs_apart(inputs, node)
        is_changed = any(old is not new for old, new in inputs.items())
        if (crossed := flow.ops.get(node)) and crossed.op.has_moved:
            crossings.write_frame(node, crossed.crossing, crossed.first_frame, crossed.op.frame)
        elif node.target is operator.getitem and node in flow.tensors and _has_moved(flow.tensors[node]):
            set_value(node, node.all_input_nodes[0].meta["val"][node.args[1]])
        if is_changed:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda old: inputs.get(old, old))
        return is_changed

    def _keep_outputs_apart(self, outputs: dict[Node, Node], output: Node) -> None:
        """An output that was a tensor of its own stays one: a delegate cannot return an input, or one tensor twice."""
        taken = {new for old, new in outputs.items() if old is new}
        for old, new in outputs.items():
            if old is not new and (new in taken or new.op != "call_function" or new in self._constants):
                step = Step(tuple(new.meta["val"].shape))
                is_that_copy = old.target == VIEW and old.all_input_nodes == [new]
                outputs[old] = old if is_that_copy else self._add_step(new, step, old, output)
            taken.add(outputs[old])

    def _build(self, use: Use, old: Node, reader: Node) -> Node:
        source, path = self._flow.sources[use.tensor], use.path
        if path.is_identity:
            return source
        if use.tensor.is_constant:
            if (source, path) not in self._folded:
                value = functools.reduce(apply_step, path.steps(), self._constants.read(source))
                self._folded[source, path] = self._constants.add(value, source, reader)
            return self._folded[source, path]
        if price := self._rules.price(source):
            path = path._replace(stages=tuple(part for stage in path.stages for part in cheapest_stages(stage, price)))
        # Readers that want one memory order in different shapes share the transpose.
        done = next((n for n in range(len(path.stages), 0, -1) if (source, path.stages[:n]) in self._transposed), 0)
        node = self._transposed[source, path.stages[:done]] if done else source
        for step in Rearrangement(tuple(node.meta["val"].shape), path.stages[done:], path.target).steps(
            min(use.tensor.max_rank, self._rules.max_written_rank)
        ):
            if (node, step) not in self._steps:
                self._steps[node, step] = self._add_step(node, step, old, reader)
            node = self._steps[node, step]
            if step.order is not None:
                done += 1
                self._transposed[source, path.stages[:done]] = node
        return node

    def _add_step(self, source: Node, step: Step, old: Node, reader: Node) -> Node:
        op, argument = (VIEW, step.shape) if step.order is None else (PERMUTE, step.order)
        build = Builder(old if old.op == "call_function" else reader, before=reader)
        node = build.known(new_empty(source.meta["val"], step.shape), op, source, list(argument))
        self._rules.annotate(node, source)
        return node


@functools.lru_cache(CACHE_SIZE)
def _total_price(price: Price, stage: Transposition) -> int:
    return sum(map(price, cheapest_stages(stage, price)))


def _has_moved(tensor: Tensor) -> bool:
    return tensor.writer is not None and tensor.writer.has_moved
