"""The parts of the search: its rewrites leave the float result, its cut is optimal, and its rounding helps."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu._backends import backend_for
from etnpu._judge.scale import WHOLE
from etnpu._judge.scores import noise_weights, sqnr
from etnpu._quantize import side_branch, smoothing, tables
from etnpu._quantize.graph import plain_graph
from etnpu._quantize.held_out import share_of, split
from etnpu._quantize.plan import Plan
from etnpu._quantize.rounding import rounded_weights
from etnpu._quantize.statistics import layers
from etnpu._quantize.study import Study
from etnpu._quantize.workbench import Workbench
from etnpu._runner import Runner
from etnpu.backends.transforms.precision.formats import Format
from etnpu.backends.transforms.precision.scaling import Scaler

WIDTH = 32
HIDDEN = [lambda a, b: F.gelu(a), lambda a, b: F.silu(a) * b, lambda a, b: a.relu_(), lambda a, b: (a + b).tanh() * 2]


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN[0], is_conv=False, bias=True):
        super().__init__()
        make = (
            (lambda a, b: nn.Conv1d(a, b, 3, padding=1, bias=bias)) if is_conv else lambda a, b: nn.Linear(a, b, bias)
        )
        self.table, self.norm = nn.Embedding(2048, WIDTH), nn.LayerNorm(WIDTH)
        self.gate, self.up, self.down = make(WIDTH, 128), make(WIDTH, 128), make(128, WIDTH)
        self.hidden, self.is_conv = hidden, is_conv
        self.gate.weight.data[:3] *= 200
        self.down.weight.data[:, :3] /= 200

    def forward(self, ids):
        x = self.norm(self.table(ids))
        x = x.mT if self.is_conv else x
        return x + self.down(self.hidden(self.gate(x), self.up(x)))


def workbench(model):
    samples = [[ids] for ids in torch.randint(2048, (4, 1, 16))]
    module = plain_graph(torch.export.export(model.eval(), tuple(samples[0])))
    return Workbench(module, backend_for("SM8650").chip("SM8650"), samples, lambda *_: None)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.sampled_from(HIDDEN), st.booleans(), st.booleans(), st.integers(1, 100), st.floats(0, 1))
@torch.no_grad()
def test_all_rewrites_together_leave_the_float_result(hidden, is_conv, bias, width, strength):
    torch.manual_seed(0)
    bench = workbench(model := Block(hidden, is_conv, bias))
    scaler = Scaler(bench.base)
    branches = {site.name: width for site in side_branch.side_branch_sites(scaler, bench.channels(Plan("8a8w")))}
    rows = tuple(op.node.name for op in tables.large_tables(scaler))
    plan = Plan("8a8w", scaled_tables=rows, side_branches=branches)
    sites = smoothing.smoothing_sites(Scaler(bench.rewritten(plan)), bench.channels(plan))
    plan = Plan("8a8w", scaled_tables=rows, side_branches=branches, smoothing={site.name: strength for site in sites})
    assert len(rows) == len(branches) == 1 and len(plan.smoothing) == 3
    ids = torch.randint(2048, (1, 16))
    torch.testing.assert_close(bench.rewritten(plan)(ids), model(ids), rtol=1e-3, atol=1e-3)


@pytest.fixture(scope="module")
def study():
    torch.manual_seed(0)
    with torch.no_grad():
        bench = workbench(Block())
        return Study(bench, Plan("8a8w"), 1, noise_weights(list(Runner(bench.base).outputs(bench.samples)), [WHOLE]))


@settings(max_examples=20)
@given(st.floats(3, 9))
def test_no_mix_is_cheaper_at_a_price_than_the_cut(study, exponent):
    assignment, are_tied, price = study.assignment, study.simulation.levels[0].are_tied, 10**exponent

    def cost(mix):
        return assignment.cycles(mix) + price * assignment.noise(mix)

    mixes = (dict(zip(assignment.ops, levels)) for levels in itertools.product((0, 1), repeat=len(assignment.ops)))
    allowed = (
        mix for mix in mixes if all(mix[a] == mix[b] for a in mix for b in a.users if b in mix and are_tied(a, b))
    )
    assert cost(assignment.at_price(price)) <= min(map(cost, allowed)) + 2 * len(assignment.ops)


@torch.no_grad()
def test_the_gradient_foretells_the_simulated_noise(study):
    samples = study.bench.samples
    simulated = sqnr(study.runner(0)(samples), list(Runner(study.module).outputs(samples)))
    assert -10 * torch.tensor(study.assignment.noise(study.mix(0))).log10() == pytest.approx(simulated, abs=4)


@torch.no_grad()
def test_compensated_rounding_stays_on_the_grid_and_beats_the_nearest_value():
    torch.manual_seed(0)
    layer, mixing = nn.Linear(64, 16), torch.randn(8, 64)
    seen, unseen = (torch.randn(256, 8) @ mixing + torch.randn(256, 64) / 4 for _ in range(2))
    module = plain_graph(torch.export.export(layer, (seen,)))
    (op,) = layers(module, Scaler(module).stored)
    (ours,) = rounded_weights(module, {op.node: Format("16a4w")}, [[seen]], lambda items, _: items).values()
    step = layer.weight.abs().amax(1, keepdim=True) / 7
    torch.testing.assert_close(ours, (ours / step).round().clamp(-7, 7) * step)
    errors = [(unseen @ (each - layer.weight).T).norm() for each in (ours, (layer.weight / step).round() * step)]
    assert errors[0] < errors[1] / 1.5


@given(st.integers(2, 500))
def test_held_out_samples_are_never_calibrated_on(count):
    seen, unseen = split([[number] for number in range(count)], share_of(count))
    assert sorted([*seen, *unseen]) == [[number] for number in range(count)] and len(seen) >= len(unseen) >= 1
