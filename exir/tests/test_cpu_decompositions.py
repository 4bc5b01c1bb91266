import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from etnpu.exir.passes.cpu_decompositions import DECOMPOSITIONS, scatter_reduce
from etnpu.exir.passes.cpu_pooling import adaptive_avg_pool3d


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.sampled_from(["sum", "prod", "mean", "amax", "amin"]),
    st.booleans(),
    st.sampled_from([torch.float64, torch.int64]),
    st.data(),
)
def test_scatter_reduce_equals_eager(shape, reduce, include_self, dtype, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1)) if shape else 0
    index_shape = [data.draw(st.integers(0, 7 if d == dim % len(shape) else size)) for d, size in enumerate(shape)]
    index = torch.randint(shape[dim] if shape else 1, index_shape)
    base, source = ((3 * torch.randn(s)).to(dtype) for s in (shape, [size + 1 for size in index_shape]))
    torch.testing.assert_close(
        scatter_reduce(base, dim, index, source, reduce, include_self=include_self),
        base.scatter_reduce(dim, index, source, reduce, include_self=include_self),
    )


@settings(max_examples=50)
@given(st.lists(st.integers(1, 5), min_size=4, max_size=5), st.lists(st.integers(1, 6), min_size=3, max_size=3))
def test_adaptive_avg_pool3d_equals_eager(shape, output_size):
    x = torch.randn(shape)
    torch.testing.assert_close(adaptive_avg_pool3d(x, output_size), torch.nn.AdaptiveAvgPool3d(output_size)(x))


class Decomposing(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in DECOMPOSITIONS
        return DECOMPOSITIONS.get(op, op)(*args, **(kwargs or {}))


def with_specials(x):
    return torch.where(x == 3, torch.nan, torch.where(x == -3, -0.0, x))


# `x` and `y` are floats of rank 4 with many ties, and `d` is one of their dims.
CALLS = {
    "sort": lambda x, y, d: (x.sort(d), with_specials(x).sort(dim=d, descending=True, stable=True), (x > 0).sort(d)),
    "median": lambda x, y, d: (x.median(), with_specials(x).median(d), x.long().median(d, keepdim=True)),
    "kthvalue": lambda x, y, d: (
        x.kthvalue(1, d).values,
        (x + torch.arange(x.numel()).view(x.shape) / 2048).kthvalue(1, d),
    ),
    "mode": lambda x, y, d: (x.mode(d), x.long().mode(d, keepdim=True)),
    "gcd": lambda x, y, d: ((x.int() * 701408733).gcd(y.int() * 433494437), (x * 6).long().lcm((y * 4).long())),
    "histc": lambda x, y, d: (x.histc(5), with_specials(x).histc(3, -1, 2)),
    "searchsorted": lambda x, y, d: (
        torch.searchsorted(x, with_specials(y), sorter=x.argsort()),
        torch.searchsorted(x.flatten().sort().values, y, right=True, out_int32=True),
    ),
    "scans": lambda x, y, d: (x.cumprod(d), x.int().cumprod(d), x.logcumsumexp(d), x.cummax(d), x.long().cummax(d)),
    "adaptive_max": lambda x, y, d: (F.adaptive_max_pool2d(x, (3, 2), True), F.adaptive_max_pool3d(x, d % 4 + 1, True)),
    "avg_pool3d": lambda x, y, d: [
        F.avg_pool3d(x.repeat(1, 3, 3, 3), (3, 2, 3), 2, (1, 0, 1), d > 0, counts, divisor)
        for counts, divisor in ((True, None), (False, None), (True, 5))
    ],
    "grid_sample": lambda x, y, d: [
        F.grid_sample(x[None], y[None, ..., :1] * torch.tensor([0.73, -0.29, 0.41]) + 0.013, mode, padding, d < 0)
        for mode in ("bilinear", "nearest")
        for padding in ("zeros", "border", "reflection")
    ],
    "cubic_grid_sample": lambda x, y, d: F.grid_sample(
        x[None], y[None, ..., :1] * torch.tensor([0.73, -0.29, 0.41]), "bicubic", ("zeros", "reflection")[d % 2], d < 0
    ),
    "integer_pool": lambda x, y, d: F.avg_pool3d(x.long().repeat(1, 3, 3, 3) * 5, 3, 2, 1, d > 0, d % 2 == 0),
    "index_reduce": lambda x, y, d: x.index_reduce(d, torch.arange(x.shape[d]) // 2, y, "mean", include_self=d > 0),
    "put": lambda x, y, d: x.put(torch.tensor([0, -1, 0]), torch.ones(3), accumulate=True),
    "view_scatters": lambda x, y, d: (
        x.diagonal_scatter(y.diagonal(d, 1, 3), d, 1, 3),
        x.as_strided_scatter(y.flatten()[::2], ((x.numel() + 1) // 2,), (2,)),
    ),
    "signs": lambda x, y, d: (with_specials(x).signbit(), x.long().copysign(with_specials(y)), x.copysign(-0.0)),
    "fmax": lambda x, y, d: (with_specials(x).fmax(with_specials(y)), x.int().fmin(y.long())),
    "pointwise": lambda x, y, d: (x.exp2(), x.long().erfc(), (x * 1e30).hypot(y), (x * 33.37).round(decimals=d)),
    "products": lambda x, y, d: (
        torch.addbmm(x[0, 0, :, :1], x[0], y[0].mT, beta=2, alpha=3),
        F.bilinear(x[0, 0], y[0, 0, :, :1], x[0].flatten(0, 1)[..., None]),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=15)
@given(st.lists(st.integers(1, 6), min_size=4, max_size=4), st.integers(-4, 3), st.integers(0, 99))
def test_a_decomposition_equals_eager(name, shape, dim, seed):
    torch.manual_seed(seed)
    x, y = torch.randint(-3, 4, (2, *shape)).float()
    with Decomposing() as mode:
        got = CALLS[name](x, y, dim)
    assert mode.count
    torch.testing.assert_close(got, CALLS[name](x, y, dim), equal_nan=True)
