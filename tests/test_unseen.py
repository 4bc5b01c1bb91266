"""A file that passes the check is right on inputs that it was not shown."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import etnpu
from etnpu._judge.error import relative_error
from etnpu._verify.execution import run_lowered
from etnpu.backends.qualcomm.tests import harness
from etnpu.exir.tests.toy import Fn, Net

ETHOS = "ethos-u85-256"


def lower(model, samples, scheme=None, soc="SM8650", **options):
    return etnpu.lower(model.eval(), samples[0], soc=soc, quantize=scheme, calibration=samples, **options)


@torch.no_grad()
def last_error(result, model, *calls):
    eager = copy.deepcopy(model)
    *_, (got, *_) = run_lowered(result.program, [("forward", call) for call in calls])
    return relative_error(got, [eager(*call) for call in calls][-1])


def rotary(m, x, positions):
    angles = (m.rates[:, None] @ positions[None].float()).t()
    angles, q = torch.cat([angles, angles], -1), m.q(x)
    return q * angles.cos() + torch.cat([-q[:, 4:], q[:, :4]], -1) * angles.sin()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("scheme", "soc"), [(None, "SM8650"), ("16a8w", "SM8650"), ("8a8w", "SM8650"), ("16a8w", ETHOS)]
)
def test_positions_up_to_a_million(scheme, soc):
    model = Net(rotary, q=nn.Linear(8, 8), rates=8.0 ** -torch.arange(4))
    samples = [(torch.randn(2, 8), torch.arange(2)) for _ in range(16)]
    result = lower(model, samples, scheme, soc)
    assert (result.report.fully_delegated or soc == ETHOS) and len(result.report.delegates) == 1
    for start in (1023, 999_999):
        assert last_error(result, model, (samples[1][0], torch.arange(2) + start)) < (0.1 if scheme == "8a8w" else 0.02)


@pytest.mark.usefixtures("installed")
def test_late_positions_under_install():
    model, late = Fn(lambda steps: (steps[:, None] * 0.5 ** torch.arange(8)).sin()), (torch.tensor([700, 5000]),)
    harness.check(model, (torch.arange(2),), "16a8w", more_inputs=[late])


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("scheme", "soc"), [(None, "SM8650"), ("8a8w", "SM8650"), ("8a8w", ETHOS)])
def test_a_hash_of_large_ids(scheme, soc):
    model = Net(lambda m, a, b: m.table(((a * 50257 + b) // 3 ^ b * 2654435761) % 1000), table=nn.Embedding(1000, 8))
    result = lower(model, [tuple(torch.randint(100, (2, 8)).clone())], scheme, soc)
    assert any("ordinary ids" in op.detail for op in result.report.cpu_ops if op.cause == "data_type")
    assert last_error(result, model, tuple(torch.randint(45000, 50257, (2, 8)))) < 0.01


MASKS = {  # How a mask is applied, its value for a token, and for padding.
    "ones": (lambda s, ids, mask: s + (1 - mask.float()) * torch.finfo(torch.float32).min, 1, 0),
    "ignored": (lambda s, ids, mask: s.masked_fill(mask, -torch.inf), False, True),
    "added": (lambda s, ids, mask: s + mask, 0.0, -1e9),
    "by id": (lambda s, ids, mask: torch.where(ids != 0, s, -1e4), 1, 0),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_padding_that_calibration_lacked(name, has_state):
    apply, kept, hidden = MASKS[name]

    def attend(m, ids, mask):
        q, k, v = m.qkv(m.table(ids)).chunk(3, -1)
        y = apply(q @ k.mT / 4, ids, mask).softmax(-1) @ v
        return m.last.copy_(y) + 0 if has_state else y

    model = Net(attend, table=nn.Embedding(50, 16), qkv=nn.Linear(16, 48), last=torch.zeros(1, 16, 16))
    samples = [(torch.randint(1, 50, (1, 16)), torch.full((1, 16), kept)) for _ in range(8)]
    padded = F.pad(samples[3][0][:, :5], (0, 11)), torch.tensor([[kept] * 5 + [hidden] * 11])
    assert last_error(lower(model, samples, "16a8w"), model, padded) < 0.03


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scheme", [None, "8a8w"])
def test_masked_logits(scheme):
    model = Net(lambda m, x, keep: m.layer(x).masked_fill(~keep, -1e9), layer=nn.Linear(16, 10))
    x, keep = torch.randn(32, 16), torch.rand(32, 10) > 0.3
    ((got,),) = run_lowered(lower(model, [(x, keep)], scheme).program, [("forward", (x, keep))])
    assert relative_error(got[keep], model(x, keep)[keep].detach()) < 0.03 and got[~keep].max() < -1000


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scheme", [None, "8a8w"])
def test_a_running_mean_after_thousands_of_calls(scheme):
    mean = lambda m, x: m.out(m.total.add_(m.inp(x).relu()) / m.count.add_(1))
    model = Net(
        mean, inp=nn.Linear(4, 4), out=nn.Linear(4, 4), total=torch.zeros(1, 4), count=torch.zeros((), dtype=torch.long)
    )
    samples = [(torch.rand(1, 4) + 1,) for _ in range(4)]
    result = lower(model, samples, scheme)
    assert len(result.report.delegates) == 2 and last_error(result, model, *samples * 700) < 0.03


def test_the_state_that_any_sample_leaves():
    def forward(m, x, gain=None):
        return m.memory.copy_(m.inp(x)).sum(-1) if gain is None else m.out(m.memory * gain)

    model = (
        Net(forward, inp=nn.Linear(8, 8), out=nn.Linear(8, 8), memory=torch.zeros(1, 8)).eval().requires_grad_(False)
    )
    loud, quiet, ones = (torch.randn(1, 8) * 9,), (torch.randn(1, 8),), (torch.ones(1, 8),) * 2
    options = {
        "quantize": "16a8w",
        "calibration": {"listen": [quiet, loud, quiet], "answer": [ones]},
        "share_weights": False,
    }
    result = etnpu.lower(model, {"listen": quiet, "answer": ones}, soc="SM8650", **options)
    _, (got,) = run_lowered(result.program, [("listen", loud), ("answer", ones)])
    assert relative_error(got, model.out(model.inp(*loud))) < 0.03


@pytest.mark.one_in(2)
@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("plain", [False, True])
def test_install_mends_an_overflow_that_the_example_shows(plain):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).requires_grad_(False)
    model[0].weight *= 1e4
    with pytest.warns(UserWarning, match="overflows fp16.*rescaled"):
        harness.check(model, (torch.randn(2, 16) * 100,), plain=plain)


def test_an_8_bit_output_has_room_beyond_its_samples():
    samples = [torch.linspace(-1, 1, 16) * size for size in torch.linspace(0.5, 1, 16)]
    model = Fn(lambda x: x[:8] + x[8:])
    larger = torch.full([16], 0.55)  # Within the samples' range, and its sum is a fifth beyond theirs.
    assert last_error(lower(model, samples, "8a8w"), model, (larger,)) < 0.02
