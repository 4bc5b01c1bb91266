"""Ethos-U through `etnpu.lower`: Vela's figures, the board's memory, its configuration, state and training."""

from importlib import resources

import pytest
import torch
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import etnpu
from etnpu.backends.arm.tests import harness
from etnpu.backends.arm.vela_config import VelaConfig
from etnpu.exir.tests.toy import Fn, Net

NAMES = "Ethos_U55_High_End_Embedded", "Shared_Sram"
ARMS = (resources.files("ethosu") / "config_files/Arm/vela.ini").read_text()


def lower(model, x, scheme="8a8w", soc="ethos-u55-128", **options):
    return etnpu.lower(model.eval(), (x,), soc=soc, quantize=scheme, calibration=[x] * 4, **options)


def wide_in_the_middle():
    layers = nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 4, 1)
    return nn.Sequential(*layers), torch.randn(1, 4, 48, 48)


@pytest.mark.slow
def test_a_budget_picks_a_smaller_schedule_and_then_names_the_peak():
    model, x = wide_in_the_middle()
    free = lower(model, x, verify=False)
    assert free.report.scratch_bytes > 100_000 and free.report.estimated_cycles > 48 * 48 * 32 * 32 * 9 / 128
    assert "KiB of scratch" in str(free) and "of flash" in str(free)
    assert lower(model, x, max_scratch_bytes=60_000).report.scratch_bytes <= 60_000
    with pytest.raises(etnpu.CheckError, match=r"(?s)limit is 9,000.*73,728 bytes, \[1, 32, 48, 48\]: node"):
        lower(model, x, max_scratch_bytes=9000)


def test_the_limit_in_the_users_file_holds(tmp_path):
    (path := tmp_path / "my board.ini").write_text(ARMS.replace("Shared_Sram]", "Shared_Sram]\narena_cache_size=9000"))
    with pytest.raises(etnpu.CheckError, match="limit is 9,000"):
        lower(*wide_in_the_middle(), vela_config=path)
    result = lower(nn.Linear(8, 8), torch.randn(2, 8), vela_config=path)
    assert result.verification and b"my board" not in result.buffer


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: f"# Ours\n{text}".encode(),
        lambda text: text.upper().encode(),
        lambda text: text.replace("\n", "  ; why\r\n  ").encode("utf-8-sig"),
    ],
)
def test_a_configuration_as_users_save_it(tmp_path, saved):
    (path := tmp_path / "vela.ini").write_bytes(saved(ARMS))
    for names in (NAMES, ("Ethos_U65_High_End", "Dedicated_Sram_384KB")):
        got, wanted = (VelaConfig.read(source, names).sections for source in (str(path), "Arm/vela.ini"))
        assert [{k: v.lower() for k, v in each.items()} for each in got] == [
            {k: v.lower() for k, v in each.items()} for each in wanted
        ]
        assert got[0]["axi0_port"] == "Sram"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("axi0_port=Sram", "axi0_port=Ram", "axi0_port must be Sram or Dram"),
        ("core_clock=500e6", "core_clock=500 MHz", "must be a number"),
        ("Shared_Sram]", "Shared_Sram]\ninherit=Memory_Mode.Shared_Sram", "inherits from"),
    ],
)
def test_a_wrong_configuration_says_where(tmp_path, old, new, said):
    (path := tmp_path / "vela.ini").write_text(ARMS.replace(old, new))
    with pytest.raises(etnpu.InputError, match=said):
        lower(nn.Linear(8, 8), torch.randn(2, 8), vela_config=path)


def test_a_search_keeps_a_u55s_products_in_8_bits():
    model = Net(lambda m, x: m.last(m.first(x) @ x.mT), first=nn.Linear(16, 16), last=nn.Linear(8, 8))
    with pytest.raises(etnpu.CheckError) as caught:
        lower(model, torch.randn(1, 8, 16), "auto", min_sqnr=70)
    assert caught.value.report.fully_delegated


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(4, 4, 3)
        self.register_buffer("past", torch.zeros(1, 4, 2))

    def push(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[..., -2:])
        return self.layer(window)

    def peek(self, x):
        return self.layer(torch.cat([self.past, x], 2))


def test_state_and_several_methods():
    calls = [etnpu.call(name, torch.randn(1, 4, 5)) for name in ("push", "peek", "push") * 3]
    result = etnpu.lower(Stream().eval(), calls[:2], soc="ethos-u55-128", quantize="8a8w", calibration=calls)
    assert result.report.fully_delegated and result.verification.calls >= 9 and result.verification.error < 0.04


def for_training(model, x):
    quantizer = EthosUQuantizer(harness.spec("u55")).set_global(get_symmetric_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(model.train(), (x,)).module(check_guards=False), quantizer)


@pytest.mark.slow
def test_training_folds_batch_norms_and_trains_every_parameter(installed):
    body, x = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()), torch.randn(2, 3, 8, 8)
    model = for_training(
        Net(lambda m, x: m.body(x) * m.gain.view(1, -1, 1, 1), body=body, gain=nn.Parameter(torch.rand(8))), x
    )
    model(x).sum().backward()
    assert sum(each.numel() for each in model.parameters() if each.grad is not None) == 8 * 27 + 16 + 8
    result = etnpu.lower(convert_pt2e(move_exported_model_to_eval(model)), (x,), soc="ethos-u55-128")
    assert result.report.fully_delegated and len(result.report.delegates) == 1


def test_an_op_that_vela_lacks_runs_on_the_cpu():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 8, 2, 2)).eval(), torch.randn(1, 4, 8, 8)
    with pytest.warns(UserWarning, match="could not run on NPU"):
        result = etnpu.lower(model, (x,), soc="ethos-u55-128", quantize="16a8w", calibration=[x])
    assert result.verification and len(result.report.delegates) == 1


def test_doubles_stay_on_the_cpu():
    x = torch.randn(4, 8)
    model = Fn(lambda x: (x + x).softmax(1, torch.float64))
    result = etnpu.lower(model, x, soc="ethos-u85-256", quantize="8a8w", calibration=[x])
    assert result.verification and len(result.report.delegates) == 1
