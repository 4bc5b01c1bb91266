"""Runs a plain torch function on a graph's values, so that each op that it calls is built as a node.

What the function computes from numbers and real tensors alone is evaluated, and becomes a constant.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from etnpu._compat.private.torch import (
    AutoDispatchBelowADInplaceOrView,
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    overload_name,
    schema_of,
    tree_leaves,
    tree_map_only,
    unset_fake_temporarily,
)
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, base_name, kind_of
from etnpu.exir.graph.op import Op, is_tensor
from etnpu.exir.graph.reasons import Cause, Reason

aten = torch.ops.aten

LARGEST_PIECE = 1 << 22  # Elements up to which a piece may be of any size.
MOST_GROWTH = 32  # Beyond those, by how much it may be larger than the op's largest tensor.

_FILLS = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}
_SPELLED_OUT = {aten.movedim, aten.mT, aten.numpy_T, aten.narrow, aten.expand_as, aten.broadcast_to, aten.argsort}
_SPELLED_OUT |= {aten.broadcast_tensors, aten.__and__, aten.__or__, aten.__xor__}
_WITH_TENSORS = {
    **{packet: packet.Tensor for packet in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)},
    **{packet: packet.Tensor for packet in (aten.add, aten.sub, aten.mul)},
    aten.where: aten.where.self,
}


class Untraceable(Exception):
    """The function does what no graph of static, functional ops can."""


def formula(function: Callable[..., Any]) -> Callable[[Op, Builder], Any]:
    """Makes a rule's fix of a torch function, which gets the op's arguments by their names in its schema.

    The first is passed by position, `op` gets the `Op`, and `**others` gets all the rest. The function returns what a
    fix does, with tensors for nodes, and they get the op's shapes and types.
    """
    _, *names = inspect.signature(function).parameters
    takes_all = inspect.getfullargspec(function).varkw is not None

    @functools.wraps(function)
    def fix(op: Op, build: Builder) -> Any:
        (_, first), *rest = *op.arguments.items(), ("op", op)
        return traced(op, build, function, first, **{name: value for name, value in rest if takes_all or name in names})

    return fix


def traced(op: Op, build: Builder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What replaces `op` if it is `function`, which gets a tensor for each node among the arguments."""
    return Tracer(op, build).run(function, args, kwargs)


def is_known(tensor: Tensor) -> bool:
    """In a traced function, whether the tensor's values can be read. Stored integers and masks can."""
    return not isinstance(tensor, FakeTensor)


class Tracer(TorchDispatchMode):
    """It runs below autograd, where ops such as `linear` are still whole."""

    def __init__(self, op: Op, build: Builder) -> None:
        super().__init__()
        self.op, self.build = op, build
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # By the id of a tensor, which is kept alive.
        self._unwritable: set[int] = set()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with unset_fake_temporarily(), AutoDispatchBelowADInplaceOrView(), torch.no_grad():
            args, kwargs = tree_map_only(Node, self._operand, (args, kwargs))
            with self:
                result = function(*args, **kwargs)
            if result is None or isinstance(result, Reason):
                return result
            nodes = self._in_place_of_op(result)
        self.build.keep_only(tree_leaves(nodes))
        return self._too_large() or nodes

    def decomposition(self, piece: Node) -> Callable[..., Any] | None:
        """For a subclass: what to trace in place of a piece that was just built."""
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or all(map(is_known, _tensors((args, kwargs)))):
            if schema_of(func).is_mutable and id(args[0]) in self._nodes:
                raise Untraceable(f"{func} writes to a constant that is in use")
            return func(*args, **kwargs)
        packet, kind = func.overloadpacket, kind_of(func)
        if schema_of(func).is_mutable:
            return self._write(func, args, kwargs)
        if kind & Kind.COPY:
            return self._tensor(self._node(args[0]))
        if kind & Kind.CAST:
            return self._tensor(self.build.cast(self._node(args[0]), func(*args, **kwargs).dtype))
        if packet in _FILLS:
            like = func(*args, **kwargs)
            return self._tensor(self.build(aten.full.default, list(like.shape), _FILLS[packet], dtype=like.dtype))
        if packet in _SPELLED_OUT:
            return self._again(func.decompose, args, kwargs)
        if packet is aten.rsub:
            return self._again(lambda a, b, alpha=1: aten.sub.Tensor(b, a if alpha == 1 else a * alpha), args, kwargs)
        if kind & Kind.RESHAPE and base_name(func) not in ("reshape", "unsqueeze"):
            func, args, kwargs = aten.reshape.default, (args[0], list(func(args[0].contiguous(), *args[1:]).shape)), {}
        result = self._built(func, args, kwargs)
        if func.is_view:
            self._unwritable.update(map(id, _tensors((args[0], result))))
        return result

    def _built(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        node_args, node_kwargs = tree_map_only(Tensor, self._node, (args, kwargs))
        if func is aten.reshape.default:
            return self._tensor(self.build.reshape(node_args[0], args[0].reshape(args[1]).shape))
        if overload_name(func).startswith("Scalar") and func.overloadpacket in _WITH_TENSORS:
            func = _WITH_TENSORS[func.overloadpacket]
        piece = self.build(func, *node_args, **node_kwargs)
        if decomposition := self.decomposition(piece):
            return self._again(decomposition, args, kwargs)
        if not _tensors(piece.meta["val"]):
            raise Untraceable(f"{func} reads a value")
        return self._tensor(piece) if is_tensor(piece) else [self._tensor(each) for each in self.build.results(piece)]

    def _again(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _write(self, func: OpOverload, args: Any, kwargs: Any) -> Tensor:
        """From here on, the tensor stands for the result of the op's functional form."""
        packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        functional = getattr(packet, overload_name(func), func)
        if schema_of(functional).is_mutable or is_known(args[0]) or id(args[0]) in self._unwritable:
            raise Untraceable(f"{func} writes to memory that is shared")
        result = self._again(functional, args, kwargs)
        if result.shape != args[0].shape:
            raise Untraceable(f"{func} changes a shape")
        self._nodes[id(args[0])] = args[0], self.build.cast(self._node(result), args[0].dtype)
        return args[0]

    def _operand(self, node: Node) -> Tensor:
        operand = Op(node, self.op.stored)
        is_whole = not (operand.dtype.is_floating_point or operand.dtype.is_complex)
        stored = operand.constant if is_whole else None
        tensor = stored if type(stored) is Tensor else self._tensor(node)
        self._nodes[id(tensor)] = tensor, node
        self._unwritable.add(id(tensor))
        return tensor

    def _tensor(self, node: Node) -> Tensor:
        value = node.meta["val"]
        tensor = (value if isinstance(value, FakeTensor) else self.build.fake(value)).detach()
        self._nodes[id(tensor)] = tensor, node
        return tensor

    def _node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            if not is_known(tensor):
                raise Untraceable("a tensor has neither values nor a node")
            dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
            self._nodes[id(tensor)] = tensor, self.build.constant(torch.empty(tensor.shape, dtype=dtype).copy_(tensor))
        return self._nodes[id(tensor)][1]

    def _in_place_of_op(self, result: Any) -> Node | list[Node | None]:
        wanted = self.op.node.meta["val"]
        if isinstance(wanted, Tensor) and wanted.is_complex():  # The function gives its two parts.
            parts = (self.build.reshape(self._node(part), wanted.shape) for part in result)
            return self.build(aten.complex.default, *parts)
        if isinstance(wanted, Tensor):
            return self._like(wanted, result)
        pairs = enumerate(zip(wanted, result))
        return [self._like(value, each) if self.op.uses(index) else None for index, (value, each) in pairs]

    def _like(self, wanted: Tensor, result: Tensor) -> Node:
        node = self.build.reshape(self.build.cast(self._node(result), wanted.dtype), wanted.shape)
        operands = {_memory(each.meta["val"]) for each in self.op.node.all_input_nodes}
        if _memory(node.meta["val"]) in operands and _memory(wanted) not in operands:
            return self.build(aten.clone.default, node)  # A later write to one must not reach the other.
        return node

    def _too_large(self) -> Reason | None:
        limit = max(LARGEST_PIECE, MOST_GROWTH * max(tensor.numel() for tensor in self.op.tensors))
        sizes = (each.numel() for piece in self.build.made for each in _tensors(piece.meta["val"]))
        if (largest := max(sizes, default=0)) <= limit:
            return None
        return Reason(Cause.SIZE_LIMIT, f"its rewrite needs {largest:,} elements, over the limit of {limit:,}")


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
