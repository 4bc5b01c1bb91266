"""Models that torchao has quantized already."""

import pytest
import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from hypothesis import given, strategies as st
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import etnpu
from etnpu._quantize.grids import grid_of
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.transforms.precision.formats import Format

X = torch.randn(1, 4, 64)
GROUPS = torch.int4, ao.PerGroup(32)


def quantized(config):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)).eval()
    ao.quantize_(model, config)
    return model


@pytest.mark.one_in(2)
@pytest.mark.parametrize("config", [ao.Int8DynamicActivationIntxWeightConfig(*GROUPS), ao.Int8WeightOnlyConfig()])
def test_it_is_whole_and_right_under_install(installed, config):
    harness.check(quantized(config), (X,), whole=True, tolerance=0.03)


def test_a_table_is_right():
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 8)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(*GROUPS), lambda layer, _: isinstance(layer, nn.Embedding))
    result = etnpu.lower(model, (torch.randint(100, (1, 6)),), soc="SM8650", require_full_delegation=True)
    assert result.verification.error < 0.005


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("config", "scheme", "least_db"),
    [(ao.IntxWeightOnlyConfig(), "16a8w", 60), (ao.IntxWeightOnlyConfig(*GROUPS), "16a4w", 30)],
)
def test_its_codes_are_kept(config, scheme, least_db):
    samples = list(torch.randn(8, 1, 4, 64))
    result = etnpu.lower(quantized(config), (samples[0],), soc="SM8650", quantize=scheme, calibration=samples)
    assert result.report.fully_delegated and result.verification.sqnr > least_db


@pytest.mark.slow
@given(st.sampled_from([4, 8]), st.integers(1, 7), st.integers(0, 99))
def test_a_grid_is_found_and_only_a_grid(bits, top, seed):
    torch.manual_seed(seed)
    chosen, codes = Format(f"16a{bits}w"), torch.randint(-top - 1, top + 1, (3, 32))
    weight = codes * (torch.rand(3, 1) + 0.1)
    torch.testing.assert_close(grid_of(weight, chosen).weight, weight)
    assert grid_of(torch.randn(3, 32), chosen) is None


def test_a_format_that_cannot_run_is_refused_by_name():
    with pytest.raises(etnpu.InputError, match=r"_int_mm.*IntxWeightOnlyConfig"):
        etnpu.lower(quantized(ao.Int8DynamicActivationInt8WeightConfig()), (X,), soc="SM8650")
    layer = nn.Linear(256, 64).eval()
    layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 256), requires_grad=False)
    with pytest.raises(etnpu.InputError, match="NF4Tensor"):
        etnpu.lower(layer, (torch.randn(2, 256),), soc="SM8650")


def test_a_linear_trains_in_16a4w(installed):
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a4w, is_qat=True)
    model = prepare_qat_pt2e(torch.export.export(nn.Linear(64, 16), (X,)).module(), quantizer)
    model(X).sum().backward()
    assert etnpu.lower(convert_pt2e(model), (X,), soc="SM8650", require_full_delegation=True).verification
