"""The kinds of line that a generated program is made of. A line need not be valid: eager is asked afterwards."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sympy import factorint

from conformance.program import Leaf, Program, shares_memory, value_of

Test = Callable[[torch.Tensor], Any]
_KINDS = {torch.float32: "float", torch.int64: "int64", torch.int32: "int32", torch.bool: "bool"}


class Unfit(Exception):
    """The program has no value that this kind of line could read."""


@dataclass
class Draft:
    rng: random.Random
    program: Program
    values: dict[str, torch.Tensor]

    def one(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def shape(self) -> tuple[int, ...]:
        rank = self.one(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5, 5, 6)
        sizes = (1, 2, 3, 4, 5, 6, 8) if rank < 5 else (1, 1, 2, 2, 3, 4)
        return tuple(0 if self.rng.random() < 0.01 else self.one(*sizes) for _ in range(rank))

    def shape_holding(self, count: int) -> tuple[int, ...]:
        """Any of up to four dims, which are often 1 or equal."""
        sizes = [1] * self.rng.randint(1, 4)
        for prime in factorint(count, multiple=True):
            sizes[self.rng.randrange(len(sizes))] *= prime
        return tuple(sizes)

    def pick(self, test: Test = lambda x: True) -> tuple[str, torch.Tensor]:
        """Later values are likelier, which makes chains."""
        fitting = [(name, x) for name, x in self.values.items() if name[:3] not in ("m.w", "m.c") and test(x)]
        if not fitting:
            raise Unfit
        return self.rng.choices(fitting, [(i + 1) ** 2 for i in range(len(fitting))])[0]

    def dim(self, x: torch.Tensor) -> int:
        return self.rng.randrange(-x.dim(), x.dim()) if x.dim() else self.one(0, -1)

    def leaf(self, prefix: str, shape: Sequence[int], kind: str) -> str:
        shape = tuple(shape)
        makers = {
            "float": f"{self.one('floats', 'quarters')}({shape}",
            "int64": f"integers({shape}, -4, 5",
            "int32": f"integers({shape}, -4, 5, torch.int32",
            "bool": f"masks({shape}",
        }
        return self.made_by(prefix, makers[kind])

    def made_by(self, prefix: str, maker: str) -> str:
        leaf = Leaf(f"{prefix}{len(self.program.leaves)}", maker, self.rng.randrange(1000))
        self.program = dataclasses.replace(self.program, leaves=(*self.program.leaves, leaf))
        self.values[leaf.name] = value_of(leaf)
        return leaf.name

    def weight(self, *shape: int) -> str:
        return self.leaf("m.w", shape, "float")

    def operand(self, shape: Sequence[int], kind: str | None = None) -> str:
        """A value of this shape or one that broadcasts to it: the program's own, a new input or a constant."""
        own = [n for n, x in self.values.items() if _broadcasts(x.shape, shape) and kind in (None, _KINDS.get(x.dtype))]
        if own and self.rng.random() < 0.7:
            return self.rng.choice(own[-4:])
        fewer = [self.one(size, size, 1) for size in shape][self.one(0, 0, self.rng.randint(0, len(shape))) :]
        return self.leaf(self.one("x", "m.c"), fewer, kind or self.one("float", "float", *_KINDS.values()))

    def positions(self, shape: Sequence[int], bound: int) -> str:
        own = [name for name, x in self.values.items() if x.shape == tuple(shape) and x.dtype == torch.int64]
        if own and self.one(True, False):
            return f"{own[-1]}.clamp(0, {bound - 1})"
        return self.made_by(self.one("x", "m.c"), f"integers({tuple(shape)}, 0, {bound}")

    def number(self, x: torch.Tensor) -> float:
        return self.one(0.5, -1.5, 2, 1, 0, -1, 3) if x.is_floating_point() else self.one(2, 1, 0, -1, 3)

    def window(self, x: torch.Tensor) -> str:
        """A subscript that gives a view."""
        parts = [self._subscript(size) for size in x.shape]
        kept = self.rng.randint(1, x.dim())
        return ", ".join(self.one(parts[:kept], ["...", *parts[-kept:]], [":"] * (kept - 1) + [parts[kept - 1]]))

    def _subscript(self, size: int) -> str:
        if not size:
            return ":"
        start = self.rng.randrange(size)
        end = start if self.rng.random() < 0.04 else self.rng.randint(start + 1, size)
        return self.one(":", ":", f"{start}:{end}", f"{start}:", f":{end}", "::2", str(self.one(start, start - size)))

    def let(self, *expressions: str) -> str:
        return f"v{len(self.program.lines)} = {self.one(*expressions)}"


STATEMENTS: dict[Callable[[Draft], str], float] = {}


def statement(weight: float) -> Callable[[Callable[[Draft], str]], Callable[[Draft], str]]:
    def register(draw: Callable[[Draft], str]) -> Callable[[Draft], str]:
        STATEMENTS[draw] = weight
        return draw

    return register


def _broadcasts(small: Sequence[int], large: Sequence[int]) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1]))


def _has_elements(x: torch.Tensor) -> bool:
    return x.dim() > 0 and x.numel() > 0


def _floats(*ranks: int) -> Test:
    return lambda x: x.is_floating_point() and x.numel() and x.dim() in (ranks or range(1, 7))


@statement(8)
def activation(d: Draft) -> str:
    a, _ = d.pick(torch.is_floating_point)
    method = d.one("relu", "sigmoid", "tanh", "abs", "neg", "exp", "sin", "cos", "square", "floor", "erf", "sign")
    function = d.one("gelu", "silu", "hardswish", "hardsigmoid", "leaky_relu", "relu6", "elu", "softplus", "hardtanh")
    root = d.one("sqrt", "rsqrt", "log", "reciprocal")
    return d.let(*[f"{a}.{method}()", f"F.{function}({a})"] * 2, f"({a}.abs() + 1).{root}()")


@statement(8)
def with_number(d: Draft) -> str:
    a, x = d.pick()
    n, low = d.one(d.number(x), d.number(x), 0.5), d.number(x)
    return d.let(
        *(f"{a} + {n}", f"{a} * {n}", f"{n} - {a}", f"{a} / 2", f"{a} ** 2", f"-{a}", f"{a}.abs()", f"{a} // 2"),
        *(f"{a} % 3", f"{a}.clamp({low}, {low + d.one(0, 1, 2, 3)})", f"{a}.clamp({d.one('min', 'max')}={low})"),
    )


@statement(12)
def binary(d: Draft) -> str:
    a, x = d.pick()
    a, b = d.rng.sample([a, d.operand(x.shape)], 2)
    return d.let(
        *[f"{a} + {b}", f"{a} - {b}", f"{a} * {b}"] * 3,
        *(f"{a} / ({b}.abs() + 1)", f"torch.maximum({a}, {b})", f"torch.minimum({a}, {b})"),
        f"torch.{d.one('add', 'sub')}({a}, {b}, alpha=2)",
    )


@statement(4)
def broadcast_of_views(d: Draft) -> str:
    a, x = d.pick(_has_elements)
    b = d.rng.choice([name for name, other in d.values.items() if other.shape == x.shape])
    shape = d.shape_holding(x.numel())
    tile = f"{a}.reshape({shape}).expand({[d.one(2, 3) if size == 1 else -1 for size in shape]})"
    first = d.one(f"{a}.reshape({d.shape_holding(x.numel())})", f"{a}.reshape({d.shape_holding(x.numel())})", tile)
    second = d.one(f"{b}.reshape({shape})", f"{b}.reshape({shape})", d.number(x))
    return d.let(f"{first} {d.one('+', '-', '*', '*')} {second}")


@statement(6)
def comparison(d: Draft) -> str:
    a, x = d.pick()
    other = d.one(0.125, -0.625, 0) if x.is_floating_point() else d.one(0, 1, -2, 0.5)
    return d.let(f"{a} {d.one('>', '<', '>=', '<=', '==', '!=')} {d.operand(x.shape) if d.one(0, 0, 1) else other}")


@statement(3)
def logic(d: Draft) -> str:
    a, x = d.pick(lambda x: not x.is_floating_point())
    b = d.operand(x.shape, d.one("bool", _KINDS[x.dtype]))
    return d.let(f"{a} & {b}", f"{a} | {b}", f"{a} ^ {b}", f"~{a}", f"torch.logical_{d.one('and', 'or')}({a}, {b})")


@statement(5)
def selection(d: Draft) -> str:
    a, x = d.pick()
    mask = d.operand(x.shape, "bool")
    first, second = d.rng.sample([a, d.operand(x.shape) if d.one(0, 1) else d.number(x)], 2)
    return d.let(f"torch.where({mask}, {first}, {second})", f"{a}.masked_fill({mask}, {d.number(x)})", f"{a} * {mask}")


@statement(4)
def conversion(d: Draft) -> str:
    a, x = d.pick()
    return d.let(
        *(f"{a}.{method}()" for method in ("float", "float", "int", "long", "bool", "clone", "contiguous", "detach")),
        d.one(f"torch.zeros_like({a})", f"torch.full_like({a}, {d.number(x)})", f"F.dropout({a}, 0.1, False)"),
    )


@statement(10)
def view(d: Draft) -> str:
    a, x = d.pick()
    order = d.rng.sample(range(x.dim()), x.dim())
    sizes = [x.shape[dim] for dim in order]
    cut = d.rng.randint(0, x.dim())
    regrouped = [math.prod(sizes[:cut]), *sizes[cut:]]
    wider = [2] * d.one(0, 0, 1) + [d.one(1, 3) if size == 1 else -1 for size in x.shape]
    return d.let(
        *(f"{a}.permute({order})", f"{a}.transpose({d.dim(x)}, {d.dim(x)})", f"{a}.reshape({regrouped})"),
        *(f"{a}.view({sizes})", f"{a}.flatten({d.dim(x)})", f"{a}.unsqueeze({d.dim(x)})", f"{a}.expand({wider})"),
        *[f"{a}.reshape({d.shape_holding(x.numel())})"] * 2,
        d.one(f"{a}.squeeze({d.dim(x)})", f"{a}.squeeze()", f"{a}.unflatten({d.dim(x)}, (2, -1))"),
    )


@statement(7)
def part(d: Draft) -> str:
    a, x = d.pick(torch.Tensor.dim)
    dim, piece = d.dim(x), d.one(0, -1, 1)
    return d.let(
        *[f"{a}[{d.window(x)}]"] * 4,
        *(f"{a}.chunk(2, {dim})[{piece}]", f"{a}.split(2, {dim})[{piece}]", f"{a}.unbind({dim})[{piece}]"),
    )


@statement(4)
def copy(d: Draft) -> str:
    a, x = d.pick(torch.Tensor.dim)
    pad = [d.one(0, 1, 1, 2) for _ in range(2 * d.rng.randint(1, min(x.dim(), 3)))]
    return d.let(
        *(f"{a}.flip({d.dim(x)})", f"{a}.roll({d.one(1, 2, -1)}, {d.dim(x)})", f"{a}.{d.one('tril', 'triu')}()"),
        *(f"{a}.repeat({[d.one(1, 1, 2) for _ in x.shape]})", f"{a}.repeat_interleave(2, {d.dim(x)})"),
        *(f"F.pad({a}, {pad}, value={d.number(x)})", f"F.pad({a}, {pad}, {d.one('reflect', 'replicate')!r})"),
    )


@statement(6)
def join(d: Draft) -> str:
    a, x = d.pick()
    alike = [name for name, other in d.values.items() if other.shape == x.shape]
    parts = [a, *d.rng.choices(alike, k=d.one(0, 1, 1, 1, 2))]
    d.rng.shuffle(parts)
    return d.let(f"torch.{d.one('cat', 'stack')}([{', '.join(parts)}], {d.dim(x)})")


@statement(4)
def lookup(d: Draft) -> str:
    a, x = d.pick(_has_elements)
    dim, count = d.rng.randrange(x.dim()), d.one(1, 2, 3)
    size, skipped = x.shape[dim], ":, " * dim
    match d.one("gather", "select", "index", "list", "embedding"):
        case "gather":
            shape = [d.one(count, size) if i == dim else n for i, n in enumerate(x.shape)]
            return d.let(f"{a}.gather({dim}, {d.positions(shape, size)})")
        case "select":
            return d.let(f"{a}.index_select({dim}, {d.positions([count], size)})")
        case "index":
            return d.let(f"{a}[{skipped}{d.positions(d.one([count], [2, count]), size)}]")
        case "list":
            return d.let(f"{a}[{skipped}{[d.rng.randrange(-size, size) for _ in range(count)]}]")
    return d.let(f"F.embedding({d.positions(x.shape, 5)}, {d.weight(5, count + 1)})")


@statement(8)
def reduction(d: Draft) -> str:
    a, x = d.pick()
    dim, keep = d.dim(x), d.one("", ", keepdim=True")
    dims = d.one(dim, dim, (dim, d.dim(x)))
    return d.let(
        *[f"{a}.{d.one('sum', 'sum', 'mean', 'mean', 'amax', 'amin', 'var', 'logsumexp')}({dims}{keep})"] * 5,
        *(f"{a}.{d.one('sum', 'mean', 'max', 'min', 'any')}()", f"{a}.{d.one('any', 'all')}({dim}{keep})"),
        *(f"{a}.{d.one('argmax', 'argmin')}({dim}{keep})", f"{a}.{d.one('max', 'min')}({dim}{keep})[{d.one(0, 1)}]"),
        f"{a}.cumsum({dim})",
        d.one(f"{a}.topk({d.one(1, 2)}, {dim})", f"{a}.sort(dim={dim}, stable=True)") + f"[{d.one(0, 0, 1)}]",
    )


@statement(6)
def norm(d: Draft) -> str:
    a, x = d.pick(_floats())
    last, channels = list(x.shape[-d.one(1, 1, 2) :]), x.shape[min(1, x.dim() - 1)]
    match d.one("softmax", "softmax", "layer", "layer", "rms", "group", "batch", "plain"):
        case "softmax":
            return d.let(f"{a}.{d.one('softmax', 'softmax', 'log_softmax')}({d.dim(x)})")
        case "layer":
            return d.let(f"F.layer_norm({a}, {last}, {d.weight(*last)}, {d.weight(*last)})")
        case "rms":
            return d.let(f"F.rms_norm({a}, {last}, {d.weight(*last)}, 1e-5)")
        case "group":
            return d.let(f"F.group_norm({a}, {d.one(1, 2, channels)}, {d.weight(channels)}, {d.weight(channels)})")
        case "batch":
            statistics = (
                d.leaf("m.c", [channels], "float"),
                d.made_by("m.c", f"integers(({channels},), 1, 4, torch.float"),
            )
            return d.let(f"F.batch_norm({a}, {', '.join(statistics)}, {d.weight(channels)}, {d.weight(channels)})")
    return d.let(f"F.normalize({a}, dim={d.dim(x)})", f"F.instance_norm({a})", f"F.layer_norm({a}, {last})")


@statement(5)
def product(d: Draft) -> str:
    a, x = d.pick(_floats())
    width = d.one(1, 3, 4, 8)
    match d.one("linear", "linear", "matmul", "self"):
        case "linear":
            return d.let(f"F.linear({a}, {d.weight(width, x.shape[-1])}, {d.weight(width) if d.one(0, 1) else None})")
        case "matmul":
            return d.let(f"{a} @ {d.leaf(d.one('x', 'm.w'), (x.shape[-1], width), 'float')}")
    return d.let(f"{a} @ {a}.transpose(-1, -2)")


@statement(7)
def convolution(d: Draft) -> str:
    a, x = d.pick(_floats(2, 3, 4, 5))
    spatial = min(max(1, x.dim() - d.one(2, 2, 2, 2, 1)), 3)
    channels, kernel = x.shape[-spatial - 1], [d.one(1, 2, 3, 3)] * spatial
    groups, stride, padding = d.one(1, 1, channels), d.one(1, 1, 2), d.one(0, kernel[0] // 2)
    width = groups * d.one(1, 1, 2) if groups > 1 else d.one(1, 3, 4, 8)
    if d.rng.random() < 0.2:
        name, weight = "conv_transpose", d.weight(channels, width // groups, *kernel)
    else:
        name, weight = "conv", d.weight(width, channels // groups, *kernel)
    bias, dilation = d.weight(width) if d.one(0, 1) else None, d.one("", "", "", ", dilation=2")
    return d.let(f"F.{name}{spatial}d({a}, {weight}, {bias}, {stride}, {padding}, groups={groups}{dilation})")


@statement(7)
def pool(d: Draft) -> str:
    a, x = d.pick(_floats(3, 4, 5))
    spatial, kernel = min(x.dim() - d.one(2, 2, 2, 1), 3), d.one(1, 2, 2, 3, 3)
    window = f"{kernel}, {d.one(1, 2, 2)}, {d.one(0, kernel // 2)}, ceil_mode={d.one(False, False, True)}"
    size = d.one("scale_factor=2", f"size={d.one(3, 4, 7)}")
    return d.let(
        *[f"F.max_pool{spatial}d({a}, {window})"] * 2,
        *(f"F.avg_pool{spatial}d({a}, {window}, count_include_pad={counts})" for counts in (True, False)),
        f"F.adaptive_{d.one('avg', 'avg', 'max')}_pool{spatial}d({a}, {d.one(1, 1, 2, 3)})",
        f"F.interpolate({a}, {size}, mode={d.one('nearest', 'bilinear' if x.dim() == 4 else 'linear')!r})",
    )


def _writable(d: Draft, test: Test = lambda x: True) -> tuple[str, torch.Tensor]:
    """Not an input or a constant, and no view in which two elements are one."""
    fixed = [x for name, x in d.values.items() if name[0] != "v" and name[:3] != "m.s"]
    state = [x for name, x in d.values.items() if name[:3] == "m.s"] if d.one(0, 1) else []

    def may_write(x: torch.Tensor) -> bool:
        is_chosen = all(shares_memory(x, buffer) for buffer in state)
        return test(x) and is_chosen and 0 not in x.stride() and not any(shares_memory(x, other) for other in fixed)

    return d.pick(may_write)


def _source(d: Draft, target: torch.Tensor, shape: Sequence[int], kind: str | None = None) -> str:
    """Eager does not define a write whose source overlaps its target."""
    name = d.operand(shape, kind)
    return f"{name}.clone()" if shares_memory(d.values[name], target) else name


@statement(6)
def write_to_view(d: Draft) -> str:
    a, x = _writable(d, torch.Tensor.dim)
    window = d.window(x)
    value = _source(d, x, eval(f"x[{window}]", {"x": x}).shape) if d.one(0, 1, 1) else d.number(x)
    return d.one(*[f"{a}[{window}] {d.one('=', '=', '+=', '*=')} {value}"] * 5, f"{a}[{window}].zero_()")


@statement(5)
def write_to_all(d: Draft) -> str:
    a, x = _writable(d)
    match d.one("tensor", "tensor", "alone", "mask"):
        case "tensor":
            return f"{a}.{d.one('add_', 'add_', 'sub_', 'mul_', 'copy_')}({_source(d, x, x.shape)})"
        case "alone":
            n = d.number(x)
            return f"{a}.{d.one('relu_()', 'sigmoid_()', 'pow_(2)', f'clamp_(min={n})', f'mul_({n})', f'fill_({n})')}"
    mask = _source(d, x, x.shape, "bool")
    filled = f"{a}.masked_fill_({mask}, {d.number(x)})"
    has_dims = d.values[mask.removesuffix(".clone()")].dim()  # torch cannot export an index that is one bool.
    return d.one(filled, f"{a}[{mask}] = {d.number(x)}" if has_dims else filled)


@statement(4)
def write_at_positions(d: Draft) -> str:
    a, x = _writable(d, _has_elements)
    dim = d.rng.randrange(x.dim())
    size = x.shape[dim]
    shape = tuple(d.rng.randint(1, min(size, 3)) if i == dim else n for i, n in enumerate(x.shape))
    how = d.one("list", "index", "index_copy_", "index_add_", "scatter_", "scatter_add_")
    if how == "list":
        value = _source(d, x, shape, _KINDS[x.dtype]) if d.one(0, 1) else d.number(x)
        return f"{a}[{':, ' * dim}{d.rng.sample(range(size), shape[dim])}] = {value}"
    spread = f"{shape}, {dim}" if "scatter" in how else f"({shape[dim]},), 0"
    index, source = d.made_by(d.one("x", "m.c"), f"distinct({spread}, {size}"), d.leaf("x", shape, _KINDS[x.dtype])
    return f"{a}[{':, ' * dim}{index}] = {source}" if how == "index" else f"{a}.{how}({dim}, {index}, {source})"
