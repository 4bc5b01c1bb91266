import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu._runner import Runner
from etnpu.backends.transforms.ranges.angles import ReduceAngles
from etnpu.backends.transforms.ranges.bounds import ORDINARY, Bounds
from etnpu.backends.transforms.ranges.growth import sums
from etnpu.backends.transforms.ranges.wide_integers import PinWideIntegers
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.reasons import is_pinned
from etnpu.exir.tests.toy import Fn, Net

STEPS = [
    lambda a, b: a + b,
    lambda a, b: 7 - a,
    lambda a, b: torch.sub(a, b, alpha=3),
    lambda a, b: a * -31,
    lambda a, b: a // 7,
    lambda a, b: a % -13,
    lambda a, b: a.fmod(5),
    lambda a, b: a ^ b,
    lambda a, b: a & 255,
    lambda a, b: a >> 3,
    lambda a, b: a << 2,
    lambda a, b: a.clamp(-5, 900),
    lambda a, b: torch.where(a > b, a, -b),
    lambda a, b: -a.abs(),
    lambda a, b: a.minimum(b),
    lambda a, b: (a > 5).cumsum(0),
    lambda a, b: a.flip(0),
    lambda a, b: a // (b + 1),
    lambda a, b: a | -b,
]


def exported(model, *inputs):
    return torch.export.export(model, inputs).module(check_guards=False)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.lists(st.integers(0, ORDINARY), min_size=8, max_size=8)
)
def test_every_value_is_within_its_bounds(steps, numbers):
    def chain(a, b):
        return [a := step(a, b) for step in steps]

    inputs = torch.tensor(numbers[:4]), torch.tensor(numbers[4:])
    module = exported(Fn(chain), *inputs)
    bounds = Bounds(module, stored_values(module))
    for node, value in zip(module.graph.output_node().args[0], chain(*inputs)):
        assert bounds[node].low <= value.min() and value.max() <= bounds[node].high < 2**50


@pytest.mark.parametrize(
    ("function", "is_wide"),
    [
        (lambda m, a, b: (a * 50257 + b) % 1000, True),
        (lambda m, a, b: a * b, True),
        (lambda m, a, b: (a << 16) ^ b, True),
        (lambda m, a, b: (a * 31).sum(), True),
        (lambda m, a, b: a * 64 + b, False),
        (lambda m, a, b: (a != 1).cumsum(0) * (a != 1) + b.sum(), False),
        (lambda m, a, b: (m.table(a), a * 50257), False),
        (lambda m, a, b: (a % 100) * 50257, False),
    ],
)
def test_only_what_ordinary_ids_can_overflow_is_pinned(function, is_wide):
    module = exported(Net(function, table=nn.Embedding(100, 2)), *torch.randint(9, (2, 4)).clone())
    PinWideIntegers()(module)
    assert any(map(is_pinned, module.graph.nodes)) == is_wide


ANGLES = {
    "one rate": lambda m, p: p * 0.75,
    "outer": lambda m, p: torch.outer(p.flatten().float(), m.rates),
    "as transformers": lambda m, p: (
        (m.rates[None, :, None].expand(2, -1, 1) @ p[:, None].float()).transpose(1, 2).repeat(1, 1, 2)
    ),
    "rates first": lambda m, p: torch.einsum("k,bt->bkt", m.rates, p.float()),
    "scaled, with phases": lambda m, p: (p[..., None] / 4) * m.rates + m.rates.flip(0),
    "joined": lambda m, p: torch.cat([p[0, :, None] * m.rates, p[1, :, None] * m.rates[:2]], -1),
    "relative": lambda m, p: (p[0, :, None] - p[1])[..., None] * m.rates,
    "some positions": lambda m, p: p.float().t()[1:, :, None] * m.rates,
}


@pytest.mark.parametrize("name", ANGLES)
@settings(max_examples=4)
@given(st.integers(-1000, 10**6))
def test_angles_stay_small_and_give_the_same_waves(name, start):
    waves = lambda m, p: ((angles := ANGLES[name](m, p)).sin(), angles.cos())
    model, positions = Net(waves, rates=2.0 ** -torch.arange(5)), torch.tensor([[0, 1, 2], [-3, 500, 7]])
    module, peaks = exported(model, positions), []
    assert ReduceAngles()(module).modified
    (got,) = Runner(module, lambda _, value: peaks.append(value.abs().max())).outputs([[positions + start]])
    torch.testing.assert_close(
        got, list(model(positions + start)), atol=2e-7 * abs(start) * ("phases" in name) + 1e-4, rtol=0
    )
    assert max(peaks) < 7


@pytest.mark.parametrize(
    "angle",
    [
        lambda p, x: p * x,
        lambda p, x: p.float() ** 2,
        lambda p, x: p.clamp(0, 5) * 1.0,
        lambda p, x: p.float() @ torch.ones(3, 2),
    ],
)
def test_other_angles_are_left_alone(angle):
    assert not ReduceAngles()(exported(Fn(lambda p, x: angle(p, x).cos()), torch.arange(3), torch.rand(3))).modified


@pytest.mark.parametrize(
    ("update", "adds_up"),
    [
        (lambda s, x: s.add_(1), True),
        (lambda s, x: s.copy_((x + s.view(2, 2).flatten()).relu()), True),
        (lambda s, x: s.mul_(0.99).add_(x), True),
        (lambda s, x: s.lerp_(x, 0.01), True),
        (lambda s, x: s[1:].sub_(x[1:]), True),
        (lambda s, x: s.index_add_(0, torch.arange(4), x), True),
        (lambda s, x: s.copy_(s * 0.5 + x), False),
        (lambda s, x: s.copy_((s + x).tanh()), False),
        (lambda s, x: s.copy_(F.pad(s[1:], (0, 1)) + x), False),
        (lambda s, x: s.index_copy_(0, torch.arange(4), x) + s, False),
    ],
)
def test_which_state_adds_up(update, adds_up):
    module = exported(Net(lambda m, x: update(m.total, x) * 2, total=torch.zeros(4)), torch.rand(4))
    assert bool(sums(module, stored_values(module), 0.95)) == adds_up
