import itertools

import torch
from executorch.exir.sym_util import eval_upper_bound
from hypothesis import given, settings, strategies as st
from torch.fx.experimental.symbolic_shapes import ShapeEnv, constrain_range

from etnpu.exir.entry.shape_bounds import largest_size

STEPS = {
    "pad": lambda size, other, n: size + (n - size % n) % n,
    "windows": lambda size, other, n: (size + n) // ((size + n) // n),
    "times": lambda size, other, n: size * other,
    "share": lambda size, other, n: size * n // other,
    "at least": lambda size, other, n: torch.sym_max(size % n, other),
}


def sizes_up_to(*highs):
    env = ShapeEnv()
    sizes = [env.create_unbacked_symint() for _ in highs]
    for size, high in zip(sizes, highs):
        constrain_range(size, min=3, max=high)
    return sizes


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(2, 8)), max_size=3),
    st.tuples(st.integers(4, 30), st.integers(4, 30)),
)
def test_the_largest_size_is_that_of_some_allowed_input(steps, highs):
    def size_for(size, other):
        for step, number in steps:
            size = STEPS[step](size, other, number)
        return size

    allowed = itertools.product(*(range(3, high + 1) for high in highs))
    assert largest_size(size_for(*sizes_up_to(*highs))) == max(itertools.starmap(size_for, allowed))


def test_too_many_inputs_to_try_get_the_usual_bound():
    height, width = sizes_up_to(10**6, 10**6)
    size = STEPS["windows"](height * width, None, 8)
    assert largest_size(size) == eval_upper_bound(size)


def test_a_divisor_that_could_be_zero_still_gives_a_size():
    (size,) = sizes_up_to(40)
    assert largest_size(size // (size // 8)) == 15
