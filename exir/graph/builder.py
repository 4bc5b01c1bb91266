"""Builds the nodes that replace one node, without retracing the graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from etnpu._compat.private.exir import exir_ops
from etnpu._compat.private.torch import FakeTensor, OpOverload, detect_fake_mode, is_erased, schema_of
from etnpu.exir.graph.arguments import with_arguments
from etnpu.exir.graph.encoding import FOLDED, Encoding
from etnpu.exir.graph.kinds import is_dequantize, is_quantize
from etnpu.exir.graph.op import Op, dtype_of, is_static, is_tensor, same_shape, shape_of
from etnpu.exir.graph.provenance import inherit

aten, _quantized = torch.ops.aten, torch.ops.quantized_decomposed

# The edge dialect has no views.
_EDGE_FORMS = {
    aten.expand.default: aten.expand_copy.default,
    aten.permute.default: aten.permute_copy.default,
    aten.reshape.default: aten.view_copy.default,
    aten.select.int: aten.select_copy.int,
    aten.slice.Tensor: aten.slice_copy.Tensor,
    aten.unsqueeze.default: aten.unsqueeze_copy.default,
}


class Builder:
    """`build(op, *args)` adds a node before `original`, or `before`, with a fake value and the original's provenance.

    An ATen op comes out in the original's dialect, and a number that stands for a tensor becomes a constant.
    """

    def __init__(self, original: Node, *, before: Node | None = None) -> None:
        self.original, self._before = original, before or original
        self.graph = original.graph
        self.is_edge = Op(original).is_edge
        self.made: list[Node] = []
        self._encoding: Encoding | None = None
        self._arguments = original.args, original.kwargs
        # The first that has one: Arm's passes can leave values of several modes in a graph.
        modes = (detect_fake_mode(n.meta.get("val")) for n in (*original.all_input_nodes, original))
        self._fake_mode = next(filter(None, modes), None)

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        if isinstance(op, OpOverload) and op is not self.original.target:
            args = self._with_tensors(op, args)
        return self.encode(self.verbatim(op, args, kwargs), self._encoding)

    def constant(self, tensor: torch.Tensor, hint: str = "constant") -> Node:
        """A buffer read by `get_attr`. In an ExportedProgram, `lift_constants` must follow."""
        module = self.graph.owning_module
        if module is None:
            raise ValueError("a constant needs a graph that belongs to a GraphModule")
        name = f"{self.original.name}_{hint}"
        while hasattr(module, name):
            name += "_"
        return self.attribute(name, tensor)

    def attribute(self, name: str, value: torch.Tensor | torch.nn.Module) -> Node:
        """As `constant`, under a name that is free. A module is the body of a branch."""
        module: Any = self.graph.owning_module
        (module.register_buffer if isinstance(value, torch.Tensor) else module.add_module)(name, value)
        with self.graph.inserting_before(self._before):
            node = self.graph.get_attr(name)
        return self._keep(node, self.fake(value)) if isinstance(value, torch.Tensor) else node

    def tensor(self, value: Any, dtype: torch.dtype) -> Node:
        return value if isinstance(value, Node) else self.constant(torch.tensor(value, dtype=dtype))

    def full(self, like: Node, value: Any, dtype: torch.dtype) -> Node:
        if is_static(like.meta["val"]):
            return self(aten.full.default, shape_of(like), value, dtype=dtype)
        return self(aten.full_like.default, like, value, dtype=dtype)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if dtype_of(node) == dtype:
            return node
        if self.is_edge:
            return self(exir_ops.edge.dim_order_ops._to_dim_order_copy.default, node, dtype=dtype)
        return self(aten.to.dtype, node, dtype)

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        return node if same_shape(shape_of(node), shape) else self(aten.reshape.default, node, list(shape))

    def cut(self, node: Node, dim: int, start: int, end: int) -> Node:
        return node if end - start == shape_of(node)[dim] else self(aten.slice.Tensor, node, dim, start, end)

    def times(self, node: Node, factor: float) -> Node:
        return node if factor == 1 else self(aten.mul.Tensor, node, factor)

    def again(self, /, **changes: Any) -> Node:
        """Another call of the original's op, with some arguments changed."""
        args, kwargs = with_arguments(self.original, changes)
        return self(self.original.target, *args, **kwargs)

    def update(self, /, **changes: Any) -> Node:
        """Changes arguments of the original itself, which keeps its name and notes. Its result must stay as it is."""
        self.original.args, self.original.kwargs = with_arguments(self.original, changes)
        return self.original

    def results(self, node: Node) -> list[Node]:
        """The several results of an op that was just built."""
        return [self(operator.getitem, node, index) for index in range(len(node.meta["val"]))]

    def as_original(self, node: Node) -> Node:
        """Gives `node` all of the original's notes, such as its folded encoding and its layout."""
        node.meta = {**self.original.meta, "val": node.meta["val"]}
        return node

    def encode(self, node: Node, encoding: Encoding | None) -> Node:
        """A float `node` in `encoding`: by a Q and a DQ, or by the same notes where those have been folded."""
        if encoding is None or not is_tensor(node) or not (dtype_of(node).is_floating_point or _moves_codes(node)):
            return node
        if encoding.folded is not None:
            node.meta[FOLDED] = encoding.folded
            return node
        codes = self.verbatim(_quantized.quantize_per_tensor.default, (node, *encoding.arguments), {})
        options = {} if dtype_of(node) == torch.float32 else {"out_dtype": dtype_of(node)}
        return self.verbatim(_quantized.dequantize_per_tensor.default, (codes, *encoding.arguments), options)

    @contextlib.contextmanager
    def encoded(self, encoding: Encoding | None) -> Iterator[None]:
        """Each float op that is built in this block gets `encoding`."""
        before, self._encoding = self._encoding, encoding
        try:
            yield
        finally:
            self._encoding = before

    def replace_with(self, result: Node | Sequence[Node | None]) -> None:
        """Puts `result` in the original's place. For an op with several results, None marks one that nothing reads."""
        if result is self.original:
            return
        if isinstance(result, Node):
            self.original.replace_all_uses_with(self._before_its_encoding(result))
        else:
            for item in list(self.original.users):
                if item.users:
                    item.replace_all_uses_with(result[item.args[1]])  # type: ignore[index, arg-type]
                self.graph.erase_node(item)
        self.graph.erase_node(self.original)

    def fuse(self, op: Any, *args: Any) -> None:
        """Replaces the original, and whatever only it used, with one op that takes over its notes."""
        self.original.replace_all_uses_with(self.as_original(self(op, *args)))
        erase_unused(self.graph, [self.original])

    def discard(self) -> None:
        """Leaves the graph as it was."""
        self.original.args, self.original.kwargs = self._arguments
        self.keep_only(())

    def keep_only(self, results: Collection[Node]) -> None:
        """Erases what was built and is not needed for `results`."""
        for node in reversed(self.made):
            if not node.users and node not in results:
                self.graph.erase_node(node)
                if node.op == "get_attr":
                    delattr(self.graph.owning_module, str(node.target))
        self.made = [node for node in self.made if not is_erased(node)]

    def _before_its_encoding(self, result: Node) -> Node:
        """The original's own Q follows, so one of ours would be a second."""
        is_ours = self.made[-1:] == [result] and is_dequantize(result) and self.made[-2:-1] == [result.args[0]]
        if not (is_ours and all(map(is_quantize, self.original.users))):
            return result
        result = self.made[-2].all_input_nodes[0]
        for _ in ("dequantize", "quantize"):
            self.graph.erase_node(self.made.pop())
        return result

    def _with_tensors(self, op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
        like = next((arg for arg in reversed(args) if is_tensor(arg)), self.original)
        return tuple(
            self.tensor(arg, torch.result_type(like.meta["val"], arg))
            if isinstance(arg, int | float) and isinstance(declared.type, torch.TensorType)
            else arg
            for arg, declared in zip(args, schema_of(op).arguments)
        )

    def verbatim(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        """A call whose numbers stay numbers, and that gets no encoding."""
        if self.is_edge and isinstance(op, OpOverload):
            op = aten_to_edge(_EDGE_FORMS.get(op, op))
        fake_args, fake_kwargs = map_arg((args, kwargs), self._value)
        with self._fake_mode or contextlib.nullcontext():
            value = op(*fake_args, **fake_kwargs)
        return self.known(value, op, *args, **kwargs)

    def known(self, value: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """A call whose fake value the caller has already, so that the op is not run."""
        with self.graph.inserting_before(self._before):
            return self._keep(self.graph.call_function(op, args, kwargs), value)

    def copy(self, node: Node, operands: Mapping[Node, Node] | None = None) -> Node:
        """A second `node`, of any graph, with its own notes and with some operands exchanged."""
        with self.graph.inserting_before(self._before):
            self.made.append(self.graph.node_copy(node, lambda operand: (operands or {}).get(operand, operand)))
        return self.made[-1]

    def input(self, name: str, value: Any) -> Node:
        """A placeholder, which the caller adds to the program's signature."""
        with self.graph.inserting_before(self._before):
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, value
        return node

    def _keep(self, node: Node, value: Any) -> Node:
        if self.original.op == "call_function":
            inherit(node, self.original)
        node.meta["val"] = value
        self.made.append(node)
        return node

    def _value(self, node: Node) -> Any:
        value = node.meta["val"]
        return self.fake(value) if isinstance(value, torch.Tensor) else value

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._fake_mode is None or isinstance(tensor, FakeTensor):
            return tensor
        return self._fake_mode.from_tensor(tensor, static_shapes=True)


def _moves_codes(node: Node) -> bool:
    """Inside a delegate, a quantized input or weight has the type of its codes."""
    source = next(iter(node.all_input_nodes), None)
    return is_tensor(source) and FOLDED in source.meta and dtype_of(source) == dtype_of(node)


def erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    """Erases those of `nodes` that nothing uses, and whatever only they used."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not (is_erased(node) or node.users or node.op != "call_function" or node.is_impure()):
            pending += node.all_input_nodes
            graph.erase_node(node)
