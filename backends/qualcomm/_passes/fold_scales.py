"""Removes the products with one number that stand beside a matmul, such as the two that SDPA decomposes into.

The factor goes up through ops that `scale_rules` says commute with it, into a weight. On the way, a quantized
tensor keeps its codes and only the scale of its encoding changes.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

import torch
from executorch.backends.qualcomm.builders.node_visitor import PER_CHANNEL_ENCODING
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_QUANTIZED_IO, QCOM_SCALE, QCOM_SCALES
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from etnpu.backends.qualcomm.builders.tensor_encoding import keeps_encoding
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.layout.program_constants import ProgramConstants
from etnpu.backends.transforms.precision import scale_rules
from etnpu.backends.transforms.precision.scale_rules import UNSCALED, is_scaled
from etnpu.backends.transforms.strided.movement_views import moved_from
from etnpu.exir.graph.builder import erase_unused
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, dtype_of, is_static, shape_of
from etnpu.exir.graph.stored import Stored

aten = torch.ops.aten

_PRODUCTS = (Kind.MATMUL, aten.mul.Tensor)
_DOUBLED = UNSCALED + 1
_TAKE_ANY_ENCODING = (Kind.MATMUL, aten.add.Tensor, Kind.SOFTMAX, aten._to_copy)
_LEAST_FACTOR = 1 / 32  # A smaller one would push fp16 weights towards zero, and one above 1 values towards overflow.


class FoldScales(PassBase):
    """Runs on a delegate's graph, once every change of encoding is a node."""

    def __init__(self, edge_program: ExportedProgram, target: Target | None = None) -> None:
        self.edge_program, self.target = edge_program, target or Target()

    def call(self, graph_module: GraphModule) -> PassResult:
        matmuls = [node for node in graph_module.graph.nodes if is_op(node, Kind.MATMUL)]
        if not matmuls or self.target.dumps_tensors:
            return PassResult(graph_module, False)
        folder = _Folder(ProgramConstants(graph_module, self.edge_program), Stored.of(self.edge_program))
        for matmul in matmuls:
            for scaled in (*map(_last, _chains_into(matmul)), _after(matmul)):
                folder.fold_upwards(scaled)
            folder.merge(matmul)
        if folder.has_changed:
            folder.constants.finish()
            graph_module.recompile()
        return PassResult(graph_module, folder.has_changed)


class _Folder:
    def __init__(self, constants: ProgramConstants, stored: Stored) -> None:
        self.constants, self.stored = constants, stored
        self.has_changed = False

    def fold_upwards(self, node: Node) -> None:
        if (factor := self._factor(node)) and (edges := self._upstream(node.all_input_nodes[0], node)):
            self._scale(edges, factor)
            self._remove(node)

    def merge(self, matmul: Node) -> None:
        """Where the second operand's factor could not go up, it goes to the first operand."""
        chains = _chains_into(matmul)
        if len(chains) < 2 or not (factor := self._factor(chains[1][-1])):
            return
        if edges := self._upstream(chains[0][0], matmul):
            self._scale(edges, factor)
            for node in chains[1]:
                _rescale_encoding(node, 1 / factor)
            self._remove(chains[1][-1])

    def _factor(self, node: Node) -> float | None:
        """That of a product or a quotient with a constant number, if the node can go."""
        if not is_op(node, aten.mul.Tensor, aten.div.Tensor) or len(node.all_input_nodes) != 2:
            return None
        tensor, number = node.all_input_nodes[0], self._constant_under(node.all_input_nodes[1])
        if number is None or not _has_one_element(number) or not _is_plain(tensor) or not _is_plain(node):
            return None
        if (shape_of(tensor), dtype_of(tensor), _codes(tensor)) != (shape_of(node), dtype_of(node), _codes(node)):
            return None
        readers = (user for follower in (node, *_followers(node)) for user in follower.users if not moved_from(user))
        if not all(is_op(reader, *_TAKE_ANY_ENCODING) for reader in readers):
            return None
        value, encoding = self.constants.read(number), Encoding.of_notes(number.meta.get(QCOM_QUANT_ATTRS))
        factor = float(encoding.decode(value) if encoding and not value.is_floating_point() else value)
        factor = 1 / factor if factor and is_op(node, aten.div) else factor
        return factor if _LEAST_FACTOR <= factor <= 1.001 else None

    def _constant_under(self, node: Node) -> Node | None:
        """Stock puts a view on each constant of lower rank than the other operand."""
        while is_op(node, Kind.RESHAPE) or moved_from(node):
            node = node.all_input_nodes[0]
        return node if node in self.constants else None

    def _upstream(self, start: Node, reader: Node) -> dict[Node, list[Node]] | None:
        """The tensors to scale so that `start` is scaled, each with its readers. None if anything else would notice."""
        edges: dict[Node, list[Node]] = collections.defaultdict(list, {start: [reader]})
        pending = {start}
        while pending:
            pending.remove(node := max(pending))
            is_shared = len(edges[node]) < len(node.users) and not (node in self.constants and _has_one_element(node))
            if is_shared or not _is_plain(node) or (carriers := self._carriers(node)) is None:
                return None
            for carrier in carriers:
                edges[carrier].append(node)
            pending.update(carriers)
        return edges

    def _carriers(self, node: Node) -> list[Node] | None:
        """The inputs to scale so that `node` is scaled alike."""
        inputs = node.all_input_nodes
        if node in self.constants:
            is_real = node.op == "placeholder" and (dtype_of(node).is_floating_point or node.meta.get(QCOM_QUANT_ATTRS))
            return [] if is_real else None
        if not dtype_of(node).is_floating_point:
            return None
        if is_op(node, Kind.RESHAPE) or moved_from(node):
            return inputs
        if is_op(node, *_PRODUCTS) and len(inputs) == 2:
            return [min(inputs, key=self._reluctance)]
        op = Op(node, self.stored)
        needed = scale_rules.needs(op, _DOUBLED, lambda _: UNSCALED) or {}
        given = ((value, needed.get(place, UNSCALED)) for place, value in scale_rules.operands(op) if value is not None)
        scaled = [(value, scale) for value, scale in given if is_scaled(scale)]
        if not scaled or any(not isinstance(value, Node) or is_scaled(scale - _DOUBLED) for value, scale in scaled):
            return None
        return list(dict.fromkeys(value for value, _ in scaled))

    def _reluctance(self, operand: Node) -> int:
        """A constant of the op's own is the best to scale, and one that others read is the worst."""
        constant = self._constant_under(operand)
        return 1 if constant is None else 0 if _has_one_element(constant) or len(constant.users) == 1 else 2

    def _scale(self, edges: dict[Node, list[Node]], factor: float) -> None:
        for node, readers in edges.items():
            if node in self.constants:
                value = self.constants.read(node)
                scaled = self.constants.add(value * factor if value.is_floating_point() else value, node, readers[0])
                for reader in readers:
                    reader.replace_input_with(node, scaled)
                node = scaled
            _rescale_encoding(node, factor)

    def _remove(self, product: Node) -> None:
        source = product.all_input_nodes[0]
        if encoding := source.meta.get(QCOM_QUANT_ATTRS):
            for follower in [each for each in _followers(product) if keeps_encoding(each, product)]:
                follower.meta = {**follower.meta, QCOM_QUANT_ATTRS: encoding}
        product.replace_all_uses_with(source)
        erase_unused(product.graph, [product, *(each for each in product.all_input_nodes if is_op(each, Kind.RESHAPE))])
        self.has_changed = True


def _chains_into(matmul: Node) -> list[list[Node]]:
    """For each operand, the nodes from it upwards that nothing else reads, as far as the first that computes."""
    chains = [[operand] for operand in matmul.all_input_nodes]
    for chain in chains:
        while _passes_on(chain[-1]) and len(chain[-1].users) == len(chain[-1].all_input_nodes[0].users) == 1:
            chain.append(chain[-1].all_input_nodes[0])
    return chains if all(len(chain[0].users) == 1 for chain in chains) else []


def _last(chain: list[Node]) -> Node:
    return chain[-1]


def _after(node: Node) -> Node:
    """The first op that computes with the result of `node`, if nothing else reads that."""
    while len(node.users) == 1 and _passes_on(node := next(iter(node.users))):
        pass
    return node


def _passes_on(node: Node) -> bool:
    return (
        bool(moved_from(node) or is_op(node, aten._to_copy)) and _is_plain(node) and _is_plain(node.all_input_nodes[0])
    )


def _followers(node: Node) -> Iterator[Node]:
    """What only moves the elements of `node`."""
    for user in filter(moved_from, node.users):
        yield user
        yield from _followers(user)


def _is_plain(node: Node) -> bool:
    """Whether it is one static tensor, in an encoding that a factor can be put in and that no caller sees."""
    notes = node.meta.get(QCOM_QUANT_ATTRS)
    has_scale = not notes or Encoding.of_notes(notes) or notes.get("encoding") in PER_CHANNEL_ENCODING
    return is_static(node.meta.get("val")) and bool(has_scale) and QCOM_QUANTIZED_IO not in node.meta


def _has_one_element(node: Node) -> bool:
    return node.meta["val"].numel() == 1


def _codes(node: Node) -> tuple[int, int] | None:
    encoding = Encoding.of_notes(node.meta.get(QCOM_QUANT_ATTRS))
    return (encoding.lowest, encoding.highest) if encoding else None


def _rescale_encoding(node: Node, factor: float) -> None:
    if notes := node.meta.get(QCOM_QUANT_ATTRS):
        scales = {key: notes[key] * factor for key in (QCOM_SCALE, QCOM_SCALES) if key in notes}
        node.meta = {**node.meta, QCOM_QUANT_ATTRS: {**notes, **scales}}
