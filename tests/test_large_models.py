"""What a large model needs, shown on a small one: cuts by bytes, early refusals and the cache folder."""

import pytest
import torch
from torch import nn

import etnpu
from etnpu._lower import search
from etnpu._quantize import calibrated, rounding, workbench
from etnpu.backends.qualcomm import compile_failures

SAMPLES = list(torch.randn(8, 2, 64))


def layers():
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(64, 64), nn.Tanh()))).eval()


def lower(model, scheme="16a4w", samples=SAMPLES, **options):
    options = {"tolerance": 0.5, **options}
    return etnpu.lower(model, (samples[0],), soc="SM8650", quantize=scheme, calibration=samples, **options)


def test_a_model_is_cut_by_its_bytes():
    result = lower(layers(), "16a8w", max_delegate_bytes=10_000)
    assert [sum("linear" in op.op for op in each.ops) for each in result.report.delegates] == [2, 2]
    assert result.verification.error < 0.03


def test_a_weight_that_no_context_holds_is_refused_at_once():
    with torch.device("meta"):
        model, x = nn.Linear(2**16, 2**15).eval(), torch.empty(1, 2**16)
    with pytest.raises(etnpu.InputError, match=r"weight takes 4\.0 GiB"):
        etnpu.lower(model, (x,), soc="SM8650")


@pytest.fixture
def steps(monkeypatch):
    """The slow steps that have run."""
    seen = set()
    for owner, name in (
        (rounding, "_error_spread"),
        (workbench, "calibrate"),
        (calibrated, "analyse"),
        (search, "Search"),
        (compile_failures, "apart_but_heard"),
    ):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, step=step, name=name, **k: seen.add(name) or step(*a, **k))
    return seen


@pytest.mark.slow
def test_a_second_run_repeats_only_what_differs(steps, tmp_path):
    model = layers()
    first = lower(model, cache_dir=tmp_path)
    assert len(steps) == 4

    def repeated(model=model, **options):
        steps.clear()
        return lower(model, cache_dir=tmp_path, **options), set(steps)

    second, again = repeated(tolerance=0.4)
    assert (again, second.buffer, second.report.quantization) == (set(), first.buffer, first.report.quantization)
    assert repeated(skip_ops=["tanh"])[1] == {"apart_but_heard"}
    assert len(repeated(samples=[each * 2 for each in SAMPLES])[1]) == 4
    model[0].weight.data[0, 0] += 1
    assert len(repeated()[1]) == 4
    for entry in tmp_path.glob("code-*"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert repeated()[1] == {"apart_but_heard"}


def test_a_search_is_not_repeated(steps, tmp_path):
    model = layers()
    first = lower(model, "auto", cache_dir=tmp_path, tolerance=None)
    steps.clear()
    assert lower(model, "auto", cache_dir=tmp_path, tolerance=None).plan == first.plan and not steps


@pytest.mark.slow
def test_two_lowerings_differ_only_in_executorchs_stamp():
    model = layers()
    first, second = (
        torch.frombuffer(bytearray(lower(model, verify=False, tolerance=None).buffer), dtype=torch.uint8) for _ in "ab"
    )
    places = (first != second).nonzero()
    assert places.max() - places.min() < 8
