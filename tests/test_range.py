"""Models in bfloat16, and models whose values leave the range of fp16, on the HTP emulator."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests import harness
from etnpu.exir import options
from etnpu.exir.tests.toy import cpu_ops, delegates

SOC, WIDTH = "SM8650", 16


class Stream(nn.Module):
    """A residual stream that a layer writes values of about `size` to, and that a norm reads."""

    def __init__(self, size, between=F.relu, norm=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm, self.between = norm or nn.LayerNorm(WIDTH, eps=1e-5 * min(size, 1) ** 2), between
        for layer, factor in ((self.first, size**0.5), (self.up, size**0.5)):
            layer.weight.data *= factor
        self.first.bias.data *= size**0.5
        self.up.bias.data *= size
        self.down.bias.data *= size

    def forward(self, x):
        stream = self.up(self.first(x))
        return self.norm(stream + self.down(self.between(stream)))


def written_out_norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def inputs(dtype=torch.float32):
    return (torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1)).to(dtype),)


def lower(model, x=None, **options):
    """The result, whose verification has passed, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = etnpu.lower(model.eval(), x or inputs(), soc=SOC, mend=False, **options)
    return result, " ".join(str(each.message) for each in caught)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("size", "norm", "fault"),
    [
        (1e6, None, "overflows"),
        (3e4, None, "overflows"),
        (3e3, written_out_norm, "overflows"),
        (1e-8, None, "underflows"),
    ],
)
def test_a_stream_is_rescaled_in_one_delegate(size, norm, fault):
    model = Stream(size, norm=norm)
    before = copy.deepcopy(model.state_dict())
    result, said = lower(model)
    assert len(result.report.delegates) == 1 and not result.report.cpu_ops
    assert f"{fault} fp16" in said and "rescaled by 2**" in said and "test_range.py" in said
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_fits_is_left_alone():
    result, said = lower(Stream(1))
    assert not result.mended and not said


def test_what_cannot_be_rescaled_goes_to_the_cpu_and_no_more():
    class Exponential(Stream):
        def forward(self, x):
            return self.down(((self.first(x) + 14).exp() + 1).log() - 14)

    result, said = lower(Exponential(1))
    assert {op.op.split(".")[1] for op in result.report.cpu_ops if op.cause == "fp16_range"} == {"exp", "add", "log"}
    assert len(result.report.delegates) == 2 and "cannot be rescaled" in said


def test_verify_names_the_tensor_that_overflows_and_its_peak():
    model = Stream(1e6).eval()
    with etnpu.installed(), options.changed(probes_examples=False):
        result = etnpu.verify(harness.lower(model, inputs()), model, inputs())
    assert not result and result.cause == "range" and result.op.module in ("up", "down")
    assert "overflows fp16, with a peak of " in result.explanation


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.norm = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH)
        self.register_buffer("mask", torch.full((4, 4), torch.finfo(torch.bfloat16).min).triu(1))

    def forward(self, x):
        scores = self.query(self.norm(x)) @ x.T + self.mask
        return scores.masked_fill(x[:, 0] > 1, torch.finfo(scores.dtype).min).softmax(-1) @ self.norm(x)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scheme", [None, "16a8w"])
def test_bfloat16_runs_in_one_delegate_with_its_masks_and_keeps_its_types(scheme):
    model, x = Masked().bfloat16(), inputs(torch.bfloat16)
    result, said = lower(model, x, quantize=scheme, calibration=[x], tolerance=0.03)
    assert len(result.report.delegates) == 1 and result.report.fully_delegated and not said
    assert harness.run(result.edge, x)[0][0].dtype == model.query.weight.dtype == torch.bfloat16


def test_a_bfloat16_model_beyond_fp16_is_rescaled():
    result, said = lower(Stream(1e11).bfloat16(), inputs(torch.bfloat16), tolerance=0.04)
    assert len(result.report.delegates) == 1 and result.report.fully_delegated
    assert "The constant 'up.weight' of node 'linear_1'" in said


def test_without_samples_a_weight_beyond_fp16_is_named_and_left_on_the_cpu():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).bfloat16()
    model[2].weight.data[0, 0] = 1e6
    with (
        etnpu.installed(bfloat16_as_float16=True),
        options.changed(probes_examples=False),
        pytest.warns(UserWarning, match="cannot hold the weight '2.weight'"),
    ):
        edge = harness.check(model, inputs(torch.bfloat16), whole=False, tolerance=0.03)
    assert len(delegates(edge)) == 1 and "fp16_range" in {op.cause for op in etnpu.report(edge).cpu_ops}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_autocast_region_is_one_delegate(dtype):
    class Autocast(Stream):
        def forward(self, x):
            with torch.autocast("cpu", dtype=dtype):
                return super().forward(x).float()

    with etnpu.installed(bfloat16_as_float16=dtype == torch.bfloat16):
        assert not cpu_ops(harness.check(Autocast(1), inputs(), tolerance=0.03))


def test_the_advice_for_bfloat16_on_the_cpu_names_the_option():
    result, _ = lower(Stream(1).bfloat16(), inputs(torch.bfloat16), bfloat16_as_float16=False, verify=False)
    assert not result.report.delegates
    assert "bfloat16_as_float16=True" in str(result.report) and "float64" not in str(result.report)
