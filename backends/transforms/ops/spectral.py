"""Fourier transforms as matrix products, and complex arithmetic on real and imaginary parts.

A rewritten op leaves `complex(real, imaginary)` in its place, and its readers take the two parts from there. No NPU
and few CPU kernels take a complex tensor, so ops that pass such tensors among them are rewritten all or none.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from etnpu._compat.private.torch import tree_leaves, tree_map, tree_map_only
from etnpu.backends.transforms.ops.frames import from_rows, rows
from etnpu.backends.transforms.ops.registry import rule
from etnpu.backends.transforms.ops.transcendental import angle, length
from etnpu.backends.transforms.rewrite.rule import Need, static_shapes
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.tracing import traced
from etnpu.backends.transforms.rewrite.why import MISSING_FORM
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.op import Op

aten = torch.ops.aten

LONGEST_TRANSFORM = 2048  # Its matrices take 16 MiB in fp16.


class Pair(NamedTuple):
    real: Any
    imag: Any


def _pair(x: Any) -> Pair:
    if isinstance(x, Tensor):
        return Pair(x, torch.zeros_like(x))
    return x if isinstance(x, Pair) else Pair(x.real, x.imag)


def _each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Pair:
    """A linear function, of the real parts and of the imaginary ones."""

    def of_part(index: int) -> Tensor:
        part_args, part_kwargs = tree_map(
            lambda x: x[index] if isinstance(x, Pair) else x, (args, kwargs), is_leaf=lambda x: isinstance(x, Pair)
        )
        return function(*part_args, **part_kwargs)

    return Pair(of_part(0), of_part(1))


def _product(times: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Pair:
    a, b = (_pair(x) if isinstance(x, complex) else x for x in (a, b))
    if not (isinstance(a, Pair) and isinstance(b, Pair)):
        return _each(times, a, b)
    return Pair(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _sum(combine: Callable[[Any, Any], Tensor], a: Any, b: Any, alpha: float = 1) -> Pair:
    return _each(combine, _pair(a), _pair(b if alpha == 1 else _product(operator.mul, b, alpha)))


def _quotient(a: Any, b: Any) -> Pair:
    if isinstance(b, complex):
        return _product(operator.mul, a, 1 / b)
    if isinstance(b, Pair):
        size = length(*b)
        return _quotient(_product(operator.mul, a, Pair(b.real / size, -b.imag / size)), size)
    return _each(operator.truediv, _pair(a), b)


def _polar(size: Tensor, turn: Tensor) -> Pair:
    return Pair(size * turn.cos(), size * turn.sin())


def _transform(x: Tensor | Pair, dim: int, transform: Callable[[Tensor], Tensor]) -> Any:
    """Applies along `dim` a function of rows that is linear over the reals. Its matrix is what it does to a basis."""
    parts = list(x) if isinstance(x, Pair) else [x]
    basis = torch.eye(parts[0].shape[dim], dtype=torch.float64)
    images = transform(torch.cat([basis, basis * 1j]) if isinstance(x, Pair) else basis)
    lines = torch.cat([rows(part, dim) for part in parts], 1) if isinstance(x, Pair) else rows(x, dim)
    # A matrix product, since a linear layer's weight would get 8 bits.
    columns = (images.real, images.imag) if images.is_complex() else (images,)
    results = [from_rows(lines @ matrix.to(lines.dtype), parts[0], dim) for matrix in columns]
    return Pair(*results) if images.is_complex() else results[0]


def _fourier(op: Op, x: Any, *_: Any, **__: Any) -> Any:
    """Any of `torch.fft`'s. The real-valued end of a transform is along its last dim."""
    kind, rank = op.name.removeprefix("fft_").rstrip("2n"), op.source.rank
    sizes, dims = ([op["n"]], [op["dim"]]) if "n" in op else (op["s"], op["dim"])
    dims = list(dims or range(rank - len(sizes) if sizes else 0, rank))
    sizes = [None if size == -1 and "s" in op else size for size in sizes or [None] * len(dims)]
    if sizes[-1] is None and kind in ("irfft", "hfft"):
        sizes[-1] = op.shape[dims[-1]]
    steps = [("ifft" if kind.startswith("i") else "fft", *each) for each in zip(dims[:-1], sizes)]
    steps.insert(0 if kind in ("rfft", "ihfft") else len(steps), (kind, dims[-1], sizes[-1]))
    for name, dim, size in steps:
        x = _transform(x, dim, functools.partial(getattr(torch.fft, name), n=size, norm=op["norm"]))
    return x


def _frames(x: Tensor, size: int, hop: int) -> Tensor:
    """(batch, frames, size), as slices of the signal in rows of one hop."""
    count, spans = (x.shape[1] - size) // hop + 1, math.ceil(size / hop)
    needed = (count + spans - 1) * hop
    hops = (F.pad(x, (0, needed - x.shape[1])) if needed > x.shape[1] else x[:, :needed]).reshape(len(x), -1, hop)
    return torch.cat([hops[:, at : at + count, : size - at * hop] for at in range(spans)], 2)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    size, spans = frames.shape[2], math.ceil(frames.shape[2] / hop)
    parts = (frames[:, :, at * hop : (at + 1) * hop] for at in range(spans))
    shifted = [F.pad(part, (0, hop - part.shape[2], at, spans - 1 - at)) for at, part in enumerate(parts)]
    return functools.reduce(operator.add, shifted).flatten(1)[:, : size + (frames.shape[1] - 1) * hop]


def _hop_and_window(op: Op, window: Tensor | None) -> tuple[int, Tensor]:
    size = op["n_fft"]
    window = torch.ones(op["win_length"] or size) if window is None else window
    margin = size - len(window)
    return op["hop_length"] or size // 4, F.pad(window, (margin // 2, margin - margin // 2)) if margin else window


def _stft(op: Op, x: Tensor, window: Tensor | None) -> Any:
    hop, window = _hop_and_window(op, window)
    frames = _frames(x.reshape(-1, x.shape[-1]), op["n_fft"], hop) * window
    transform = torch.fft.fft if op["onesided"] is False else torch.fft.rfft
    spectrum = _transform(frames, 2, functools.partial(transform, norm="ortho" if op["normalized"] else None))
    spectrum = _each(torch.transpose, spectrum, 1, 2)
    return spectrum if op.dtype.is_complex else torch.stack(spectrum, -1)


def _istft(op: Op, x: Pair, window: Tensor | None) -> Tensor:
    size, (hop, window) = op["n_fft"], _hop_and_window(op, window)
    spectrum = _each(lambda part: part.reshape(-1, *part.shape[-2:]).transpose(1, 2), x)
    inverse = functools.partial(torch.fft.irfft, n=size, norm="ortho" if op["normalized"] else None)
    frames = _transform(spectrum, 2, inverse) * window
    signal = _overlap_add(frames, hop)
    envelope = _overlap_add((window * window).expand(1, frames.shape[1], size), hop)
    start = size // 2 if op["center"] else 0
    signal = signal[:, start : start + op.shape[-1]] * (1 / envelope[:, start : start + op.shape[-1]])
    return F.pad(signal, (0, op.shape[-1] - signal.shape[1])) if signal.shape[1] < op.shape[-1] else signal


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *args, **kwargs: function(*args, **kwargs)


_FOURIER = [
    getattr(aten, f"fft_{kind}{dims}")
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for dims in ("", "2", "n")
]
_LINEAR = (
    *(aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *(aten.permute, aten.transpose, aten.t, aten.mT, aten.movedim, aten.expand, aten.repeat, aten.roll, aten.flip),
    *(aten.slice, aten.select, aten.narrow, aten.index_select, aten.index, aten.gather, aten.sum, aten.mean, aten.neg),
    *(aten.clone, aten.contiguous, aten.detach, aten.alias, aten.resolve_conj, aten.fft_fftshift, aten.fft_ifftshift),
    *(aten.cumsum, aten.pad),
)
# Each gets the `Op`, and then its arguments with a `Pair` for each complex tensor.
_FORMS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_FOURIER, _fourier),
    **dict.fromkeys(_LINEAR, lambda op, *args, **kwargs: _each(op.aten, *args, **kwargs)),
    **dict.fromkeys((aten.cat, aten.stack), lambda op, parts, *args: _each(op.aten, [*map(_pair, parts)], *args)),
    **dict.fromkeys(
        (aten.slice_scatter, aten.select_scatter, aten.copy),
        lambda op, a, b, *args: _each(op.aten, _pair(a), _pair(b), *args),
    ),
    **dict.fromkeys((aten.mul, aten.matmul, aten.mm, aten.bmm), lambda op, a, b: _product(op.aten, a, b)),
    **dict.fromkeys((aten.conj, aten._conj, aten.conj_physical), lambda op, z: Pair(z.real, -z.imag)),
    **dict.fromkeys((aten.to, aten._to_copy, aten.type_as), lambda op, z, *_, **__: _pair(z)),
    **dict.fromkeys(
        (aten.zeros, aten.zeros_like, aten.new_zeros), lambda op, *_, **__: Pair(*torch.zeros(2, *op.shape))
    ),
    aten.stft: lambda op, x, n_fft, hop=None, size=None, window=None, *_, **__: _stft(op, x, window),
    aten.istft: lambda op, x, n_fft, hop=None, size=None, window=None, *_, **__: _istft(op, x, window),
    aten.einsum: lambda op, text, both, **_: _product(lambda a, b: torch.einsum(text, a, b), *both),
    aten.add: _plain(functools.partial(_sum, operator.add)),
    aten.sub: _plain(functools.partial(_sum, operator.sub)),
    aten.div: _plain(_quotient),
    aten.polar: _plain(_polar),
    aten.pow: lambda op, z, _: _product(operator.mul, z, z),
    aten.square: lambda op, z: _product(operator.mul, z, z),
    aten.exp: lambda op, z: _polar(z.real.exp(), z.imag),
    aten.abs: lambda op, z: torch.hypot(*z),
    aten.angle: lambda op, z: angle(z.imag, z.real),
    aten.real: lambda op, z: z.real,
    aten.imag: lambda op, z: z.imag,
    aten.view_as_real: lambda op, z: torch.stack(z, -1),
    aten.view_as_complex: lambda op, x: Pair(x[..., 0], x[..., 1]),
}
# What some of those need beyond static shapes.
_LIMITS: dict[Any, Callable[[Op], object]] = {
    **dict.fromkeys(_FOURIER, lambda op: _longest_transformed(op) <= LONGEST_TRANSFORM),
    **dict.fromkeys((aten.to, aten._to_copy, aten.type_as), lambda op: op.dtype == torch.complex64),
    aten.stft: lambda op: (
        op["n_fft"] <= LONGEST_TRANSFORM
        and not (op.get("center") or op["align_to_window"] or any(map(_is_complex, op.node.all_input_nodes)))
    ),
    aten.istft: lambda op: (
        op["n_fft"] <= LONGEST_TRANSFORM and op.source.shape[-2] == op["n_fft"] // 2 + 1 and not op.dtype.is_complex
    ),
    aten.einsum: lambda op: len(op["tensors"]) == 2,
    aten.pad: lambda op: not op["value"],
    aten.pow: lambda op: op["exponent"] == 2,
    aten.div: lambda op: "rounding_mode" not in op,
    aten.view: lambda op: "dtype" not in op,
    aten.sum: lambda op: not op["dtype"],
}


def _longest_transformed(op: Op) -> int:
    dims = [op["dim"]] if "n" in op else op["dim"] or range(op.rank - len(op["s"]) if op["s"] else 0, op.rank)
    return max(shape[dim] for shape in (op.shape, op.source.shape) for dim in dims)


def _is_complex(node: Node) -> bool:
    return any(isinstance(value, Tensor) and value.is_complex() for value in tree_leaves(node.meta.get("val")))


def _has_form(op: Op) -> bool:
    if op.is_(aten.complex, aten._assert_tensor_metadata):
        return True
    packet = op.aten and op.aten.overloadpacket
    is_single = all(tensor.dtype not in (torch.float64, torch.complex128) for tensor in op.tensors)
    return packet in _FORMS and is_single and bool(static_shapes.holds(op) and _LIMITS.get(packet, bool)(op))


def _all_have_forms(op: Op) -> bool:
    """Whether each op has one that complex tensors link to `op`. A stored tensor links nothing."""
    seen, pending = {op.node}, [op.node]
    while pending:
        node = pending.pop()
        if not _has_form(Op(node, op.stored)):
            return False
        sources = (each for each in node.all_input_nodes if _is_complex(each) and not op.stored.is_weight(each))
        linked = {*sources, *(node.users if _is_complex(node) else ())} - seen
        seen |= linked
        pending += linked
    return True


def _parts(node: Node, op: Op) -> Any:
    if is_op(node, aten.complex):
        return Pair(*node.args)
    return _pair_of_weight(Op(node, op.stored).constant) if _is_complex(node) else node


def _pair_of_weight(tensor: Any) -> Pair:
    tensor = tensor.detach().resolve_conj()
    return Pair(tensor.real, tensor.imag)


def _rewritten(op: Op, *args: Any, **kwargs: Any) -> Any:
    result = _FORMS[op.aten.overloadpacket](op, *args, **kwargs)
    if not op.dtype.is_complex:
        return result
    return [part.expand(op.shape) if part.numel() < op.value.numel() else part for part in result]


def _spectrogram(x: Tensor) -> Sequence[Tensor]:
    window = torch.hann_window(12)
    spectrum = torch.stft(x, 16, 5, 12, window, return_complex=True)
    return spectrum.abs(), torch.istft(spectrum * spectrum.real.sigmoid(), 16, 5, 12, window)


def _rotated(x: Tensor, turn: Tensor) -> Sequence[Tensor]:
    z, unit = torch.view_as_complex(x), torch.polar(turn.abs() + 1, turn)
    return torch.view_as_real(z * unit + 1j), (z.conj() / unit).imag, (z @ unit[:, None]).abs()


@rule(
    *_FORMS,
    when=lambda op: op.is_(aten.stft, *_FOURIER) or any(map(_is_complex, (op.node, *op.node.all_input_nodes))),
    needs=[
        static_shapes,
        Need(
            f"transforms of up to {LONGEST_TRANSFORM:,} points, and no complex input, output or other op",
            _all_have_forms,
        ),
    ],
    why=MISSING_FORM.refusal,
    samples=[
        sample(
            lambda x: (torch.fft.irfft2(torch.fft.rfft2(x)[:, :3], (5, 6)), torch.fft.fft(x, 4, 1).real),
            (2, 5, 6),
            tolerance=0.02,
        ),
        sample(_spectrogram, (2, 60)),
        sample(_rotated, (3, 4, 2), (4,), modes="fp16"),
    ],
)
def complex_as_pairs(op: Op, build: Builder) -> Any:
    """Complex tensors become real and imaginary parts, and `torch.fft`, `stft` and `istft` become matrix products."""
    args, kwargs = tree_map_only(Node, lambda node: _parts(node, op), (op.node.args, op.node.kwargs))
    for check in [user for user in op.node.users if is_op(user, aten._assert_tensor_metadata)]:
        build.graph.erase_node(check)
    return traced(op, build, functools.partial(_rewritten, op), *args, **kwargs)
