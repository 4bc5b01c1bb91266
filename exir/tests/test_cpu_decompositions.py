import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from etnpu.exir.passes.cpu_decompositions import adaptive_avg_pool3d, scatter_reduce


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
