import functools
import math
import random

import pytest
import torch
from hypothesis import given, settings, strategies as st

from etnpu.backends.transforms.layout.dim_maps import PermuteMap, ViewMap
from etnpu.backends.transforms.layout.rearrangement import Rearrangement, Step
from etnpu.backends.transforms.propagate_view_copy_permute_pass import apply_step
from etnpu.backends.transforms.tests.random_graphs import random_shape

rngs = st.integers(0, 2**32).map(random.Random)


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


def random_view(rng):
    count = rng.choice([1, 8, 12, 36, 60])
    return ViewMap.between(random_shape(rng, count), random_shape(rng, count))


def random_chain(rng):
    """A rearrangement, and what its ops make of a numbered tensor."""
    tensor = numbered(random_shape(rng, rng.choice([16, 24, 36])))
    chain = Rearrangement.view(tuple(tensor.shape), tuple(tensor.shape))
    for _ in range(rng.randint(1, 6)):
        if rng.random() < 0.6:
            order = tuple(rng.sample(range(tensor.dim()), tensor.dim()))
            chain, tensor = chain.then(Rearrangement.permute(chain.target, order)), tensor.permute(order)
        else:
            shape = random_shape(rng, tensor.numel())
            chain, tensor = chain.then(Rearrangement.view(chain.target, shape)), tensor.reshape(shape)
    return chain, tensor


def test_a_permute_says_where_dims_go():
    to_nhwc = PermuteMap((0, 2, 3, 1))
    assert to_nhwc.shape((1, 8, 6, 10)) == (1, 6, 10, 8)
    assert to_nhwc.dims([1, 3]) == (3, 2)
    assert to_nhwc.inverse() == PermuteMap((0, 3, 1, 2))


def test_a_view_maps_what_it_can_and_declines_the_rest():
    view = ViewMap.between((2, 3, 4), (6, 1, 4))
    assert (view.dim(2), view.dim(1)) == (2, None)
    assert (view.dims([0, 1]), view.dims([1])) == ((0,), None)
    assert (view.offset(0, 1), view.offset(1, 1)) == ((0, 3), None)
    assert (view.shape((1, 1, 4)), view.shape((2, 1, 4))) == ((1, 1, 4), None)


@pytest.mark.parametrize("source, target", [((2, 3), (5,)), ((0, 3), (3, 0))])
def test_a_view_needs_equal_element_counts(source, target):
    with pytest.raises(ValueError, match="element count"):
        ViewMap.between(source, target)


@settings(max_examples=300)
@given(rngs)
def test_ops_swap_with_a_view_wherever_the_map_allows(rng):
    view = random_view(rng)
    before = numbered(view.source)
    after = before.view(view.target)
    dim = rng.randrange(before.dim())
    if (new := view.dim(dim)) is not None:
        assert torch.equal(before.cumsum(dim).view(view.target), after.cumsum(new))

    dims = rng.sample(range(before.dim()), rng.randint(1, before.dim()))
    reduced = before.sum(dims, keepdim=True)
    if new_dims := view.dims(dims):
        assert torch.equal(reduced.view(view.shape(tuple(reduced.shape))), after.sum(new_dims, keepdim=True))
    if shape := view.shape(tuple(reduced.shape)):
        assert torch.equal((before + reduced).view(view.target), after + reduced.view(shape))

    start = rng.randrange(view.source[dim])
    piece = before.narrow(dim, start, rng.randint(1, view.source[dim] - start))
    if (cut := view.offset(dim, start)) and (shape := view.shape(tuple(piece.shape), cut_along=dim)):
        assert torch.equal(piece.reshape(shape), after.narrow(*cut, shape[cut[0]]))


@settings(max_examples=300)
@given(rngs, st.sampled_from([0, 4, 6]))
def test_a_chain_is_spelled_as_steps_that_do_the_same(rng, max_rank):
    chain, wanted = random_chain(rng)
    assert torch.equal(functools.reduce(apply_step, chain.steps(max_rank), numbered(chain.source)), wanted)
    assert torch.equal(functools.reduce(apply_step, chain.inverse().steps(max_rank), wanted), numbered(chain.source))


@given(rngs)
def test_a_permute_and_its_inverse_cancel(rng):
    shape = random_shape(rng, 120)
    permute = Rearrangement.permute(shape, tuple(rng.sample(range(len(shape)), len(shape))))
    assert permute.then(permute.inverse()).is_identity


def test_a_permute_of_unit_dims_is_a_view():
    assert Rearrangement.permute((2, 8, 1, 1), (0, 2, 3, 1)).steps() == (Step((2, 1, 1, 8)),)
