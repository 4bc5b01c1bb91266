"""Forms on which a kernel of ExecuTorch's runtime is wrong, returns an error or aborts. Here `cpu(...)` refuses."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  (defines `dim_order_ops`)
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from etnpu.backends.transforms.rewrite.rule import Registry, Stage, cpu
from etnpu.backends.transforms.rewrite.samples import integers, masks, positions, sample
from etnpu.backends.transforms.rewrite.why import MISSING_FORM, STOCK_BUG
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op, dtype_of, is_integer, is_static, is_tensor, same_shape

aten = torch.ops.aten

CPU = "the CPU"
RULES = Registry(default_trait=CPU)
_COPY = torch.ops.dim_order_ops._to_dim_order_copy.default
_CHANNELS_LAST = (0, 2, 3, 1)
rule = functools.partial(RULES.rule, at=Stage.EDGE)


def _is_empty(value: Any) -> bool:
    return is_static(value) and not value.numel()


@rule(
    when=lambda op: _is_empty(op.node.meta["val"]) and not op.is_(aten.full) and op.name,
    why=STOCK_BUG.crash,
    samples=[sample(lambda x: (x[:0].amax(1), x[:, :0].gather(1, x[:, :0].byte()), x + 1), (3, 4))],
)
def cpu_empty_result(op: Op, build: Builder) -> Node:
    """Some kernels abort when they have nothing to compute. An empty tensor takes the op's place."""
    return build(aten.full.default, op.shape, 0, dtype=op.dtype)


@rule(
    aten.mm,
    aten.bmm,
    when=lambda op: _is_empty(op.source.value) and is_static(op.value),
    # The sum leaves used memory behind.
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda x: (x.exp().sin().cos().sum(), x[:, :0] @ x[:0] + x[None, :, :0] @ x[None, :0]), (3, 4))],
)
def cpu_product_of_nothing(op: Op, build: Builder) -> Node:
    """A matrix product over an empty dim is left unwritten. It is zeros."""
    return build(aten.full.default, op.shape, 0, dtype=op.dtype)


@rule(
    aten.sum,
    aten.cumsum,
    when=lambda op: not op.source.rank,
    why=STOCK_BUG.crash,
    samples=[sample(lambda x, m: (x.sum(0), m.cumsum(-1)), (), masks())],
)
def cpu_sum_of_one_number(op: Op, build: Builder) -> Node:
    """A sum along a dim of a rank-0 tensor aborts. It is a copy."""
    return build(_COPY, op["self"], dtype=op.dtype)


@rule(
    aten.remainder,
    when=lambda op: is_integer(op.dtype),
    why=STOCK_BUG.wrong_values,
    samples=[sample(lambda i, j: (i % 3, i % -4, i.int() % j), integers(16), integers(16, low=2, high=5))],
)
def cpu_integer_remainder(op: Op, build: Builder) -> Node:
    """The kernel gives the sign of the dividend, as C does. It is computed from the floored quotient."""
    a, b = (build.cast(build.tensor(op[name], op.dtype), op.dtype) for name in ("self", "other"))
    quotient = build(aten.div.Tensor_mode, a, b, rounding_mode="floor")
    return build(aten.sub.Tensor, a, build(aten.mul.Tensor, quotient, b))


def _other_types(op: Op) -> dict[str, Node]:
    names = ("self", "other") if op.is_(aten.where) else ("self",)
    return {name: op[name] for name in names if is_tensor(op[name]) and dtype_of(op[name]) != op.dtype}


@rule(
    aten.where.self,
    aten.add.Scalar,
    aten.sub.Scalar,
    when=_other_types,
    why=STOCK_BUG.crash,
    samples=[
        sample(lambda m, i, j: torch.where(m, i.int(), j), masks(8), integers(8), integers()),
        sample(lambda i: aten.add.Scalar(i, 0.5), integers(8)),
    ],
)
def cpu_promoted_operand(op: Op, build: Builder) -> Node:
    """These kernels promote types by other rules than PyTorch's, and fail. The operands are cast."""
    return build.update(**{name: build.cast(node, op.dtype) for name, node in _other_types(op).items()})


@rule(
    aten.gather,
    aten.scatter,
    aten.scatter_add,
    when=lambda op: dtype_of(op["index"]) != torch.int64,
    why=STOCK_BUG.crash,
    samples=[sample(lambda x, i: (x.gather(0, i.int()), x.scatter_add(0, i.int(), x)), (4,), positions(4, below=4))],
)
def cpu_narrow_index(op: Op, build: Builder) -> Node:
    """The kernels take only an int64 index. It is cast."""
    return build.update(index=build.cast(op["index"], torch.int64))


@rule(
    _COPY,
    aten._to_copy,
    aten.copy,
    when=lambda op: op["non_blocking"],
    why=STOCK_BUG.crash,
    samples=[sample(lambda x: x.to(torch.float16, non_blocking=True), (4,))],
)
def cpu_non_blocking_copy(op: Op, build: Builder) -> Node:
    """The kernel refuses `non_blocking`, which means nothing on one device. It is dropped."""
    return build.update(non_blocking=False)


@rule(
    aten.nonzero,
    when=lambda op: op.source.rank and is_static(op.source.value),
    why=STOCK_BUG.crash,
    samples=[sample(lambda m: (m.nonzero(), m[0].nonzero() + 1, *torch.where(m)), masks(3, 4))],
)
def cpu_nonzero_by_rows(op: Op, build: Builder) -> Node:
    """The kernel writes rows where the program says columns. It finds flat positions, which are then taken apart."""
    shape, shape_env = op.source.shape, op.value.fake_mode.shape_env
    with shape_env.ignore_fresh_unbacked_symbols():
        flat = build.again(self=build.reshape(op["self"], [math.prod(shape)]))
    with op.value.fake_mode:
        flat.meta["val"] = op.value.new_empty_strided([op.shape[0], 1], [1, op.shape[0]])
    flat.meta["unbacked_bindings"] = op.node.meta.get("unbacked_bindings")
    flat = build(_COPY, flat, dim_order=[0, 1])
    steps = build.constant(torch.tensor([math.prod(shape[dim + 1 :]) for dim in range(len(shape))]))
    quotients = build(aten.div.Tensor_mode, flat, steps, rounding_mode="floor")
    return build(aten.fmod.Tensor, quotients, build.constant(torch.tensor(shape)))


@RULES.unfixable(
    aten.masked_select,
    otherwise=cpu("torch.export leaves too little room for its result. Expand the tensor to the mask's shape first"),
    why=STOCK_BUG.crash,
    samples=[sample(lambda x, m: x.masked_select(m), (4,), masks(8, 4))],
)
def cpu_selection_that_broadcasts(op: Op) -> bool:
    """torch.export takes the result to be no longer than the tensor, even if the mask is larger."""
    return not same_shape(op.source.shape, torch.broadcast_shapes(op.source.shape, op.operand("mask").shape))


@RULES.unfixable(
    otherwise=cpu("its size depends on the data and has no bound. Give it `output_size`, or `torch._check` a limit"),
    why=MISSING_FORM.exception,
    samples=[sample(lambda x, n: x.repeat_interleave(n, 0), (3, 4), positions(3, below=3))],
)
def cpu_unbounded_size(op: Op) -> bool:
    """ExecuTorch plans all memory ahead."""
    sizes = op.shape if is_tensor(op.node) else ()
    unknown = (size.node for size in sizes if isinstance(size, torch.SymInt) and free_unbacked_symbols(size))
    return any(each.shape_env and each.shape_env.bound_sympy(each.expr).upper >= sys.maxsize - 1 for each in unknown)


def is_permuted(value: Any) -> bool:
    """Whether a tensor's elements lie in memory in another order than a contiguous one's."""
    if not isinstance(value, torch.Tensor) or value.is_contiguous():
        return False
    order = [dim for dim in value.dim_order() if not statically_known_true(value.shape[dim] == 1)]
    return order != sorted(order)


def _mixes_orders(op: Op) -> bool:
    if torch.Tag.pointwise not in op.aten.tags or op.is_(aten.clone) or not all(map(is_static, op.tensors)):
        return False
    return op.rank == 4 and len({is_permuted(tensor) for tensor in op.tensors}) > 1


@rule(
    when=_mixes_orders,
    why=STOCK_BUG.crash,
    samples=[
        sample(lambda x, y: (x.contiguous(memory_format=torch.channels_last) + y).flatten(1), *[(2, 3, 4, 5)] * 2)
    ],
)
def cpu_mixed_dim_orders(op: Op, build: Builder) -> Node:
    """A pointwise kernel fails unless all of its tensors are channels-last or none is. It gets contiguous copies."""
    permuted = {name: n for name, n in op.arguments.items() if is_tensor(n) and is_permuted(n.meta["val"])}
    result = build.again(**{name: build(_COPY, n, dim_order=[0, 1, 2, 3]) for name, n in permuted.items()})
    return build(_COPY, result, dim_order=list(_CHANNELS_LAST)) if is_permuted(op.value) else result
