"""The judge alone: a small error in a quiet part shows, and rounding does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu._judge.decisions import Decision
from etnpu._judge.scores import largest_error, sqnr
from etnpu._judge.survey import Survey
from etnpu._quantize.graph import plain_graph
from etnpu._runner import Runner
from etnpu._samples.choice import telling
from etnpu._simulation import record
from etnpu.exir.tests.toy import Fn, Net


def surveyed(model, samples):
    module = plain_graph(torch.export.export(model.eval().requires_grad_(False), (samples[0],)))
    survey = Survey.of(module)
    outputs = list(map(survey.add, Runner(module, survey.watch).outputs([x] for x in samples)))
    return outputs, survey.scales()


def loud_rows(layer, rows):
    layer.weight.data[rows] *= 1000
    return layer


def in_place(m, x):
    y = m.layer(x).sigmoid()
    y[:, :2] *= 640
    return y


BLINDING = {  # The last column of each is quiet.
    "joined": lambda m, x: torch.cat([m.layer(x).sigmoid() * 640, m.layer(x)[:, :1].sigmoid()], -1),
    "stacked": lambda m, x: torch.stack([m.layer(x) * 500, m.layer(x)], -1).flatten(1),
    "weighed": lambda m, x: m.layer(x).sigmoid() * torch.tensor([640.0] * 7 + [1.0]),
    "one loud channel": lambda m, x: m.one(x),
    "one quiet channel": lambda m, x: m.most(x).relu(),
    "an offset": lambda m, x: m.layer(x) + torch.tensor([1e4] + [0.0] * 7),
    "written in place": in_place,
    "filled": lambda m, x: m.layer(x).masked_fill(x[:, :8] > 1, -100.0),
    "chosen": lambda m, x: torch.where(x[:, :8] > 1, 1e9, m.layer(x)),
    "added mask": lambda m, x: m.layer(x) + (x[:, :8] > 1) * -300.0,
    "mask in a log_softmax": lambda m, x: m.layer(x).masked_fill(x[:, :8] > 1, -1e4).log_softmax(-1),
}


@pytest.mark.parametrize("name", BLINDING)
def test_a_large_value_hides_no_error_beside_it(name):
    layers = {
        "layer": nn.Linear(16, 8),
        "one": loud_rows(nn.Linear(16, 8), 0),
        "most": loud_rows(nn.Linear(16, 8), slice(7)),
    }
    want, scales = surveyed(Net(BLINDING[name], **layers), [torch.randn(8, 16) for _ in range(8)])
    off = [[torch.cat([y[:, :-1], y[:, -1:] + 1], 1)] for (y,) in want]
    assert largest_error(off, want, scales) > 0.15 and sqnr(off, want, scales) < 25
    halves = [[y.clamp(-65504, 65504).half().float()] for (y,) in want]
    assert largest_error(halves, want, scales) < 0.001 and sqnr(halves, want, scales) > 60


def test_a_mask_must_stay_one():
    want, scales = surveyed(Fn(lambda x: x.masked_fill(x > 1, -math.inf)), [torch.randn(4, 8)])
    assert largest_error([[want[0][0].clamp(min=-2000)]], want, scales) == 0
    assert largest_error([[want[0][0].clamp(min=-3)]], want, scales) > 0.9


HEADS = [nn.Identity(), nn.ReLU(), nn.GELU(), nn.Softmax(-1), nn.Sigmoid(), nn.Tanh(), nn.LogSoftmax(-1)]


@settings(max_examples=30)
@given(
    st.integers(0, 999),
    st.sampled_from(HEADS),
    st.sampled_from([1, 2, 3, 10, 50]),
    st.sampled_from([1, 8]),
    st.sampled_from([0.01, 1]),
)
def test_an_ordinary_output_in_8_bits_is_right(seed, head, width, count, spread):
    """With little spread, each channel is nearly constant, and some are near zero or dead."""
    torch.manual_seed(seed)
    model, centre = nn.Sequential(nn.Linear(16, width), head), 3 * torch.randn(16)
    want, scales = surveyed(model, [centre + spread * torch.randn(2, 16) for _ in range(count)])
    step = max(float(y.abs().max()) for (y,) in want) / 127 or 1
    assert largest_error([[(y / step).round() * step] for (y,) in want], want, scales) < 0.1


DECISIONS = {
    "bytes": lambda y: (y * 60 + 128).clamp(0, 255).to(torch.uint8),
    "rounded": lambda y: (y * 20).round().clamp(-50, 50).int() + 3,
    "to a grid": lambda y: (y * 20).floor() / 20,
    "class from 1": lambda y: y.argmax(-1) + 1,
    "label": lambda y: torch.tensor([7, 3, 11, 5])[y.argmax(-1)].unsqueeze(0),
    "inverted": lambda y: 1 - (y > 0).float(),
    "sign": torch.sign,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_rounded_output_is_judged_by_the_values_behind_it(name):
    decide, x = DECISIONS[name], torch.randn(500, 4)
    program = torch.export.export(Fn(decide), (x,))
    decision, values = Decision.of(program.graph.output_node().args[0][0]), record(program, [x])

    def distance(noise):
        got = decide(x + noise * F.normalize(torch.randn_like(x), math.inf))
        assert not torch.equal(got, decide(x))
        return decision.distance(got, decide(x), values, decision.scale(values))

    assert distance(0.02) < 0.02 < 0.1 < distance(1)


@given(st.integers(1, 60), st.integers(4, 12), st.data())
def test_the_samples_that_are_chosen_hold_the_outlier_and_reach_the_end(count, most, data):
    samples = [((torch.rand(4), torch.ones(4)), {}) for _ in range(count)]
    odd = data.draw(st.integers(0, count - 1))
    samples[odd][0][data.draw(st.integers(0, 1))].mul_(data.draw(st.sampled_from([0, -1, 9])))
    chosen = telling(samples, most)
    assert odd in chosen and len(set(chosen)) == min(count, most) and max(chosen) >= count // 2
