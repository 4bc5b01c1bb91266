"""Which samples `etnpu.lower` checks, what it holds them to, and what it says."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import etnpu
from etnpu._quantize.plan import Plan
from etnpu.exir.tests.toy import Net

SOC = "SM8650"


def mlp(loudness=1):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval().requires_grad_(False)
    model[0].weight[0] *= loudness
    model[2].weight[:, 0] /= loudness
    return model


@pytest.fixture
def samples():
    return [torch.rand(2, 16) * 2 - 1 for _ in range(12)]


def test_a_late_evaluation_sample_counts_although_its_extremes_are_ordinary(samples):
    model = Net(lambda m, x: m.layer(x.cumsum(-1)), layer=nn.Linear(16, 4))
    evaluation = [torch.rand(2, 16) * 2 - 1 for _ in range(30)]
    evaluation = [each * 0.7 for each in evaluation]
    evaluation[22] = evaluation[22].flatten().sort().values.view(2, 16)
    with pytest.raises(etnpu.CheckError, match=r"(?s)for evaluation sample 23.*Add inputs like it"):
        etnpu.lower(model, samples[0], soc=SOC, quantize="8a8w", calibration=samples, evaluation=evaluation)


def test_the_example_is_checked_and_the_error_holds_the_result(samples, tmp_path):
    with pytest.raises(etnpu.CheckError, match=r"(?s)for the example input.*Give a real input") as raised:
        etnpu.lower(mlp(), samples[0] * 9, soc=SOC, quantize="8a8w", calibration=samples)
    raised.value.result.save(tmp_path / "accepted.pte")
    assert (tmp_path / "accepted.pte").stat().st_size and not raised.value.result.verification


@pytest.mark.slow
def test_an_error_names_the_output_and_what_the_noise_suggests_and_outputs_can_be_chosen(samples):
    model = Net(lambda m, x: {"sound": m.sound(x), "noisy": m.noisy(x)}, sound=mlp(), noisy=mlp(1000))
    options = {"soc": SOC, "quantize": "8a8w", "calibration": samples}
    with pytest.raises(etnpu.CheckError, match=r'(?s)Output 1 \(noisy\).*8-bit activations. Use `quantize="16a8w"`'):
        etnpu.lower(model, samples[0], **options)
    assert etnpu.lower(model, samples[0], checked_outputs=["sound"], **options).verification
    with pytest.raises(etnpu.InputError, match=r"no output 'loud'. It has sound, noisy"):
        etnpu.lower(model, samples[0], checked_outputs=["loud"], **options)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scheme", [None, "8a8w"])
def test_a_metric_decides_for_any_scheme(samples, scheme):
    options = {"soc": SOC, "quantize": scheme, "calibration": samples, "metric": lambda got, want: len(got)}
    assert "a metric of 12" in str(etnpu.lower(mlp(1000), samples[0], min_metric=12, **options))
    with pytest.raises(etnpu.CheckError, match="a metric of 12, where 13 is wanted"):
        etnpu.lower(mlp(), samples[0], min_metric=13, **options)


@pytest.mark.slow
def test_a_plan_is_held_to_its_target(samples, tmp_path):
    etnpu.lower(mlp(), samples[0], soc=SOC, quantize="8a8w", min_sqnr=28, calibration=samples).plan.save(
        path := tmp_path / "plan.json"
    )
    assert json.loads(path.read_text())["min_sqnr"] == 28
    with pytest.raises(etnpu.CheckError, match="where 28 is wanted"):
        etnpu.lower(mlp(50), samples[0], soc=SOC, plan=path, calibration=samples)


def test_a_plan_of_version_1_opens_whole_and_gets_the_default_tolerance(samples):
    plan = Plan.load(path := Path(__file__).with_name("plan_v1.json"))
    assert (plan.scheme, plan.ops, plan.held_out, plan.smoothing) == ("8a8w", {"linear_1": "16a8w"}, 3, {"linear": 0.5})
    assert etnpu.lower(mlp(), samples[0], soc=SOC, plan=path, calibration=samples).verification.tolerance == 0.1


def test_a_random_op_is_no_fault_and_hides_none(samples, recwarn):
    model = Net(lambda m, x: m.layer(x + torch.randn_like(x)), layer=mlp())
    before = torch.get_rng_state()
    result = etnpu.lower(model, samples[0], soc=SOC)
    assert result.verification.error > 0 and not result.mended and torch.equal(before, torch.get_rng_state())
    assert not etnpu.verify(result.edge, Net(model.f, layer=mlp()), (samples[0],))


def test_a_split_on_the_cpu_does_not_spoil_the_diagnosis(samples):
    model = Net(lambda m, x: m.layer(torch.cat(x.split([4, 12], 1)[::-1], 1)), layer=mlp(1000))
    with pytest.raises(etnpu.CheckError) as raised:
        etnpu.lower(
            model, samples[0], soc=SOC, quantize="8a8w", calibration=samples, skip_ops=["split_with_sizes", "slice"]
        )
    assert raised.value.verification.cause == "quantization" and raised.value.verification.backend_error < 0.1


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(16)])
def test_training_mode_is_refused(layer, samples):
    with pytest.raises(etnpu.InputError, match=r"training mode.*model.eval"):
        etnpu.lower(layer.train(), samples[0], soc=SOC)
