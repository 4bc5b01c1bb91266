"""Forms that HTP computes rightly, but on slow kernels. Most are known only once layouts are chosen."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.builders import qnn_constants as qnn_ops
from executorch.backends.qualcomm.utils.constants import QCOM_AXIS_ORDER
from torch import Tensor, nn
from torch.fx import Node

from etnpu.backends.qualcomm._passes.ops.registry import rule, unfixable
from etnpu.backends.qualcomm.builders.op_sequence import OpSequence
from etnpu.backends.qualcomm.utils.target import TILE_SIDE
from etnpu.backends.transforms.ops.frames import reshaped
from etnpu.backends.transforms.rewrite.rule import Need, Stage, cpu, static_shapes
from etnpu.backends.transforms.rewrite.samples import masks, positions, sample
from etnpu.backends.transforms.rewrite.why import SPEED
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.encoding import FOLDED, is_quantized
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import CASTS, Op, dtype_of, is_static, is_tensor, per_dim, shape_of
from etnpu.exir.graph.reasons import Cause

aten = torch.ops.aten

_LEAST_ELEMENTS = 8192
_LEAST_ROWS = 32
_LEAST_PRODUCTS = 20_000_000
_LEAST_LENGTH = 96
_MOST_PADDING = 8  # Each padded element is a constant in the compiled graph.
_SCORE_ROWS, _BANDS = range(48, 257), (4, 5, 7, 6, 3, 2)  # Where it was seen to pay, and the best counts first.
_FOLDED = "etnpu_folded_into_rows"
_GELU_OPS = (aten.mul.Tensor, aten.add.Tensor, aten.pow, aten.tanh)
_MOST_GELU_OPS = 12
_SHAPE = (1, 24, 24, 32)


def _is_large(op: Op) -> bool:
    is_plain = QCOM_AXIS_ORDER not in op.node.meta and (not op.is_quantized or op.encoding is not None)
    return is_plain and op.dtype.is_floating_point and op.source.value.numel() >= _LEAST_ELEMENTS


_NEEDS = (static_shapes, Need(f"{_LEAST_ELEMENTS:,} floats or more", _is_large))


def _gathered(op: Op, build: Builder, source: Node, dim: int, indices: Node) -> Node:
    shape = shape_of(source)
    if dim < len(shape) - 1 or math.prod(shape[:-1]) < _LEAST_ROWS:
        return build(aten.index_select.default, source, dim, indices)
    with build.encoded(op.source.encoding):
        columns = build(aten.permute.default, build.reshape(source, [math.prod(shape[:-1]), shape[-1]]), [1, 0])
    gathered = build(aten.index_select.default, columns, 0, indices)
    return build.reshape(build(aten.permute.default, gathered, [1, 0]), op.shape)


def _gathers_many_columns(op: Op) -> bool:
    """The compiler transposes a matrix by itself, and a few columns are not worth it."""
    is_last = op.rank > 2 and op["dim"] % op.rank == op.rank - 1
    return is_last and math.prod(op.shape[:-1]) >= _LEAST_ROWS and 4 * op.shape[-1] >= op.source.shape[-1]


@rule(
    aten.index_select,
    when=_gathers_many_columns,
    needs=_NEEDS,
    at=Stage.LAID_OUT,
    keeps_encoding=True,
    why=SPEED,
    samples=[sample(lambda x, i: x.index_select(3, i), _SHAPE, positions(32, below=32))],
)
def gather_along_the_last_dim(op: Op, build: Builder) -> Node:
    """It gathers the rows of the transposed matrix."""
    return _gathered(op, build, op["self"], op.rank - 1, op["index"])


@rule(
    aten.flip,
    when=lambda op: op.is_float and len(op["dims"]) > 0,
    needs=_NEEDS,
    at=Stage.LAID_OUT,
    why=SPEED,
    samples=[sample(lambda x: x.flip(3, 1), _SHAPE, modes="fp16")],
)
def large_flip(op: Op, build: Builder) -> Node:
    """In fp16, it is a gather along each dim."""
    result = op["self"]
    for dim in sorted(dim % op.rank for dim in op["dims"]):
        backwards = torch.arange(op.shape[dim] - 1, -1, -1, dtype=torch.int32)
        result = _gathered(op, build, result, dim, build.constant(backwards, "backwards"))
    return result


def _steps_through_rows(op: Op) -> bool:
    """Where the dim before it is stepped through too, the compiler has a fast kernel for both."""
    neighbours = map(Op, (op["self"], *op.node.users))
    is_alone = not any(each.is_(aten.slice_copy) and each["step"] > 1 for each in neighbours)
    return op["step"] > 1 and op.rank > 1 and op["dim"] % op.rank == op.rank - 2 and op.shape[-2] > 4 and is_alone


@rule(
    aten.slice_copy,
    when=_steps_through_rows,
    needs=_NEEDS,
    at=Stage.LAID_OUT,
    keeps_encoding=True,
    why=SPEED,
    samples=[
        sample(lambda x: x[:, 1::2], (1, 128, 128)),
        sample(lambda x: (x[:, :, 5:21:3], x[:, :, ::5]), _SHAPE),
    ],
)
def stepped_slice(op: Op, build: Builder) -> Node:
    """Along the dim before the last, each step's rows are joined into one, of which a plain slice takes a part."""
    (*outer, rows, width), step, count = op.source.shape, op["step"], op.shape[-2]
    chosen = range(rows)[op["start"] : op["end"] : step]
    if count * step > rows:
        return _gathered(op, build, op["self"], op.rank - 2, build.constant(torch.tensor(chosen, dtype=torch.int32)))
    first = min(chosen[0], rows - count * step)
    joined = build.reshape(
        build.cut(op["self"], op.rank - 2, first, first + count * step), [*outer, count, step * width]
    )
    return build.cut(joined, op.rank - 1, (chosen[0] - first) * width, (chosen[0] - first + 1) * width)


def _pads_the_end_a_little(op: Op) -> bool:
    widths = op["pad"]
    is_plain = op.is_float and op.rank <= 4 and len(widths) > 0 and min(widths) >= 0
    return is_plain and widths[1] > 0 and widths[0] + widths[1] <= _MOST_PADDING


@rule(
    aten.constant_pad_nd,
    when=_pads_the_end_a_little,
    needs=_NEEDS,
    at=Stage.LAID_OUT,
    why=SPEED,
    samples=[
        sample(lambda x: F.pad(x, (1, 1)), (1, 40, 40, 64), modes="fp16"),
        sample(lambda x: F.pad(x.tanh(), (0, 2, 1, 0), value=-3.0), _SHAPE, modes="fp16"),
    ],
)
def large_pad_of_the_last_dim(op: Op, build: Builder) -> Node:
    """In fp16, constants are joined to it, which is right as it is and needs no select."""
    (before, after, *others), inner = op["pad"], op["self"]
    if any(others):
        inner = build.again(pad=[0, 0, *others])
    start, end = (torch.full([*op.shape[:-1], width], op["value"], dtype=op.dtype) for width in (before, after))
    parts = [*([build.constant(start, "start")] if before else []), inner, build.constant(end, "end")]
    return build(aten.cat.default, parts, op.rank - 1)


def _bands(op: Op) -> int | None:
    """Into how many equal parts the rows of one head's 8-bit scores are cut."""
    is_of_one_matrix = op.rank >= 2 and math.prod(op.shape[:-2]) == 1 and op["dim"] in (-1, op.rank - 1)
    is_narrow = op.encoding is not None and op.encoding.bits == 8 and op.source.encoding is not None
    if is_of_one_matrix and is_narrow and op.shape[-2] in _SCORE_ROWS and QCOM_AXIS_ORDER not in op.node.meta:
        return next((count for count in _BANDS if op.shape[-2] % count == 0), None)
    return None


def _attends_thrice(x: Tensor, y: Tensor) -> Tensor:
    for _ in range(3):
        x = x + (x @ y.mT / 8).softmax(-1) @ y
    return x


@rule(
    *(aten._softmax, aten._safe_softmax),
    when=lambda op: is_static(op.value) and _bands(op),
    at=Stage.LAID_OUT,
    why=SPEED,
    samples=[sample(_attends_thrice, (1, 100, 64), (1, 100, 64), modes="8a8w")],
)
def softmax_of_one_head(op: Op, build: Builder) -> Node:
    """In 8 bits, between matrix products, it costs more than they do. Its rows are folded into a few bands."""
    count, (rows, columns) = _bands(op) or 1, op.shape[-2:]
    return reshaped(op, build, self=[1, count, rows // count, columns], dim=3)


def _is_one_long_row(op: Op) -> bool:
    if op["transposed"] or op.rank != 4 or op.source.shape[2] != 1 or op.shape[2] != 1:
        return False
    kernel = op.operand("weight").shape
    products = math.prod(kernel) * op.shape[3]
    is_wide = kernel[2] == 1 < kernel[3] and kernel[1] >= _LEAST_ROWS
    return op.is_float and is_wide and op.shape[3] >= _LEAST_LENGTH and products >= _LEAST_PRODUCTS


@rule(
    aten.convolution,
    when=_is_one_long_row,
    needs=[static_shapes],
    at=Stage.DELEGATE,
    why=SPEED,
    samples=[
        sample(
            lambda conv, x: conv(x),
            (1, 192, 300),
            layer=lambda: nn.Conv1d(192, 192, 3, 1, 1),
            modes="fp16",
        ),
        sample(lambda conv, x: conv(x), (2, 256, 311), layer=lambda: nn.Conv1d(256, 512, 4, 3, 2, 2, 2), modes="fp16"),
    ],
)
def long_convolution(op: Op, build: Builder) -> Node:
    """In fp16, a 1-D one fills one of each tile's 8 rows. The sequence is cut into 8 rows that overlap."""
    stride, padding, dilation = (per_dim(op[name], 2)[1] for name in ("stride", "padding", "dilation"))
    (*outer, _, length), span = op.shape, dilation * (op.operand("weight").shape[3] - 1) + 1
    each = -(-length // TILE_SIDE**2) * TILE_SIDE  # Whole tiles across too.
    after = max((TILE_SIDE * each - 1) * stride + span - padding - op.source.shape[3], 0)
    padded = (
        build(aten.constant_pad_nd.default, op["input"], [padding, after], 0.0) if padding or after else op["input"]
    )
    starts = range(0, TILE_SIDE * each * stride, each * stride)
    rows = build(aten.cat.default, [build.cut(padded, 3, at, at + (each - 1) * stride + span) for at in starts], 2)
    folded = build.again(input=rows, stride=[1, stride], padding=[0, 0], dilation=[1, dilation])
    folded.meta[_FOLDED] = True
    return build.cut(build.reshape(folded, [*outer, 1, TILE_SIDE * each]), 3, 0, length)


def _moves_from_folded(op: Op) -> list[Node]:
    """The moves that lead to the op, latest first, if they start at a folded convolution that nothing else reads."""
    moves, node = list[Node](), op.source.node
    while len(node.users) == 1 and is_op(node, aten.view_copy, aten.squeeze_copy, aten.slice_copy):
        moves.append(node)
        node = node.all_input_nodes[0]
    return moves if len(node.users) == 1 and node.meta.get(_FOLDED) and len(op.node.all_input_nodes) == 1 else []


@rule(
    *(aten.gelu, aten.relu, aten.leaky_relu, aten.elu, aten.hardswish, aten.hardtanh, aten.sigmoid, aten.tanh),
    when=lambda op: op.is_float and _moves_from_folded(op),
    at=Stage.DELEGATE,
    why=SPEED,
    samples=[
        sample(
            lambda conv, x: F.gelu(conv(x)).mT,
            (1, 192, 300),
            layer=lambda: nn.Conv1d(192, 192, 3, 1, 1),
            modes="fp16",
        )
    ],
)
def activation_of_long_convolution(op: Op, build: Builder) -> Node:
    """It runs before the rows are joined again, so that the compiler fuses the two."""
    moves = _moves_from_folded(op)
    result = build.again(self=moves[-1].all_input_nodes[0])
    for move in reversed(moves):
        result = build(move.target, result, *move.args[1:], **move.kwargs)
    return result


def _gelu_input(last: Op) -> Node | None:
    """The tensor of which the op is tanh's approximation of GELU, however that is spelled: it is tried on numbers."""
    steps, frontier = list[Op](), {last.node}
    while len(frontier) > 1 or not any(step.is_(aten.tanh) for step in steps):
        step = Op(max(frontier), last.stored)
        if len(steps) == _MOST_GELU_OPS or not step.is_(*_GELU_OPS) or not step.is_float or step.shape != last.shape:
            return None
        steps.append(step)
        frontier.remove(step.node)
        frontier.update(value for name, value in step.arguments.items() if _varies(step, name, value))
        if not frontier:
            return None
    (source,), points = frontier, torch.cat([torch.linspace(-6, 6, 97), torch.tensor([-50.0, 50.0])]).double()
    values = {source: points}
    for step in reversed(steps):
        given = {name: values[v] if _varies(step, name, v) else step.number(name) for name, v in step.arguments.items()}
        first = torch.as_tensor(given.pop("self"), dtype=points.dtype)
        values[step.node] = getattr(first, step.name)(**given)
    is_same = shape_of(source) == last.shape and dtype_of(source) == last.dtype and not is_quantized(source)
    return (
        source if is_same and torch.allclose(values[last.node], F.gelu(points, approximate="tanh"), 0, 2e-4) else None
    )


def _varies(op: Op, name: str, value: object) -> bool:
    return isinstance(value, Node) and op.number(name) is None


def _gelu_by_a_cube(x: Tensor, weight: float = 0.044715) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + weight * x**3)))


def _gelus(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), _gelu_by_a_cube(x, weight=0.5)


@rule(
    aten.mul.Tensor,
    when=lambda op: op.rank <= 4 and _gelu_input(op),
    needs=[static_shapes],
    at=Stage.DELEGATE,
    why=SPEED,
    samples=[
        sample(
            lambda fc, x: _gelu_by_a_cube(fc(x)) @ fc.weight,
            (1, 128, 64),
            layer=lambda: nn.Linear(64, 512),
            modes="fp16",
        ),
        sample(_gelus, (4, 64), modes="fp16", tolerance=0.003),
    ],
)
def written_out_gelu(op: Op, build: Builder) -> Node:
    """In fp16, GELU that is written out with `tanh`, as in GPT-2 and BLOOM, becomes the one op."""
    return build(aten.gelu.default, _gelu_input(op), approximate="tanh")


_TILE_ROWS, _LEAST_WIDTH = 64, 512


def _has_few_long_rows(op: Op) -> bool:
    operands = [Op(each).value.numel() for each in op.node.all_input_nodes]
    is_flat = op.rank > 0 and QCOM_AXIS_ORDER not in op.node.meta and set(operands) <= {1, op.value.numel()}
    is_long = is_flat and op.shape[-1] >= _LEAST_WIDTH and op.value.numel() % TILE_SIDE == 0
    return is_long and op.value.numel() // op.shape[-1] < _TILE_ROWS


def _in_short_rows(op: Op) -> list[int]:
    size = op.value.numel()
    rows = math.gcd(size, _TILE_ROWS if size >= _TILE_ROWS * _LEAST_ROWS else TILE_SIDE)
    return [1, 1, rows, size // rows]


@rule(
    *(aten.where.self, aten.eq.Tensor, aten.ne.Tensor, aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor),
    when=_has_few_long_rows,
    needs=[static_shapes],
    at=Stage.LAID_OUT,
    why=SPEED,
    samples=[sample(lambda m, x: (x + torch.where(m, 0.0, -9.0)).softmax(-1) * 99, masks(1, 8, 4096), (1, 8, 4096))],
)
def choice_in_long_rows(op: Op, build: Builder) -> Node:
    """A select or a comparison costs by the length of its rows, as a decoder's mask has them. They are cut up."""
    shapes = {1: [1, 1, 1, 1], op.value.numel(): _in_short_rows(op)}
    operands = (name for name, value in op.arguments.items() if is_tensor(value))
    return reshaped(op, build, **{name: shapes[op.operand(name).value.numel()] for name in operands})


@rule(
    torch.ops.quantized_decomposed.dequantize_per_tensor,
    when=lambda op: (
        _has_few_long_rows(op) and [user.op for user in op.node.users] == ["output"] and FOLDED in op.source.node.meta
    ),
    needs=[static_shapes],
    at=Stage.BUILD,
    why=SPEED,
    samples=[sample(operator.call, (1, 512), layer=lambda: nn.Linear(512, 4096), modes="16a8w")],
)
def output_in_long_rows(op: Op, qnn: OpSequence) -> Any:
    """Dequantizing an output in long rows, such as the logits for a vocabulary, is slow. It is done in short rows."""
    rows = op.value.new_empty(_in_short_rows(op))
    codes = qnn.add(qnn_ops.OpReshape, [qnn.tensor(op.source.node)], qnn.extra(rows, encoded_like=op.source.node))
    return qnn.add(qnn_ops.OpDequantize, [codes], qnn.tensor(op.node, rows))


_LARGE_TABLE = 2**20  # Values, which take 32,000 cycles to read. Less is not worth a kernel in the app.


def _picks_from_a_large_table(ids: Node) -> bool:
    for op in map(Op, ids.users):
        if op.is_(aten.embedding, aten.index_select) and op.source.value.numel() >= _LARGE_TABLE:
            return True
        if op.is_(Kind.MOVE | Kind.CAST) and _picks_from_a_large_table(op.node):
            return True
    return False


@unfixable(
    *CASTS,
    otherwise=cpu("it narrows the ids for a large table, which HTP reads whole if they enter as int64", Cause.BOUNDARY),
    why=SPEED,
    samples=[
        sample(operator.call, positions(1, 8, below=2048), layer=lambda: torch.nn.Embedding(2048, 512), whole=False)
    ],
)
def ids_for_a_large_table(op: Op) -> bool:
    """By the estimate, a lookup reads all of its table if the ids enter the delegate as int64. The CPU narrows them."""
    is_input = op.source.node.op == "placeholder" and not op.source.is_weight
    return is_input and (op.source.dtype, op.dtype) == (torch.int64, torch.int32) and _picks_from_a_large_table(op.node)
