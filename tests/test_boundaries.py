import json

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn

import etnpu
from etnpu._cli.main import main
from etnpu._errors import CheckError, InputError
from etnpu._lower import boundaries
from etnpu.exir.tests.toy import Fn, Net, assert_matches

IMAGE = torch.randn(1, 3, 12, 20, generator=torch.Generator().manual_seed(0))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()


def lower(model, inputs=(IMAGE,), scheme=None, soc="SA8255", **options):
    quantization = {"quantize": scheme, "calibration": [inputs]} if scheme else {}
    return etnpu.lower(model, inputs, soc=soc, **quantization, **options)


def run_as_an_app(result, image, dtype):
    """With nothing but the .pte: it holds the scales too."""
    program = Runtime.get().load_program(result.buffer)
    number = lambda name: program.load_method(f"forward_{name}").execute([])[0]
    codes = (image / number("input0_scale") + number("input0_zp")).round()
    codes = codes.clamp(number("input0_quant_min"), number("input0_quant_max")).to(dtype)
    first, *others = program.load_method("forward").execute([codes.permute(0, 2, 3, 1).contiguous()])
    assert first.dtype == dtype
    return [(first.float() - number("output0_zp")) * number("output0_scale"), *(each.clone() for each in others)]


@pytest.mark.one_in(2)
@torch.no_grad()
@pytest.mark.parametrize("scheme, dtype", [("8a8w", torch.uint8), ("16a8w", torch.uint16)])
def test_an_app_passes_nhwc_codes_and_gets_codes(scheme, dtype, tmp_path):
    model = convolutions()
    result = lower(model, scheme=scheme, nhwc_inputs=True, quantized_io=True)
    assert_matches(run_as_an_app(result, IMAGE, dtype), [model(IMAGE)], 0.03)
    assert not result.report.cpu_ops and result.report.delegates[0].input_bytes == IMAGE.numel() * dtype.itemsize

    result.report.save(tmp_path / "report.json")
    result.report.save(tmp_path / "report.html")
    given, returned = json.loads((tmp_path / "report.json").read_text())["boundaries"]
    assert (given["shape"], given["is_nhwc"], returned["kind"]) == ([1, 12, 20, 3], True, "output")
    for text in (str(result), str(result.report), (tmp_path / "report.html").read_text()):
        assert f"NHWC, scale {given['scale']:.9g}, zero point {given['zero_point']}" in text
    assert etnpu.report(result.program).boundaries == result.report.boundaries


@torch.no_grad()
def test_ops_on_the_cpu_get_the_tensors_as_they_were():
    def forward(m, x):
        y = m.layers(x)
        return y, y.flip(3).gt(0).float().mean(), x.flip(2).gt(0).float().mean(3)

    model = Net(forward, layers=convolutions())
    options = {"nhwc_inputs": ["inputs_0"], "quantized_io": True, "skip_ops": ["flip"], "tolerance": 0.2}
    result = lower(model, scheme="8a8w", **options)
    assert_matches(run_as_an_app(result, IMAGE, torch.uint8)[:1], model(IMAGE)[:1], 0.03)
    assert any("for an op on the CPU" in op.detail for op in result.report.cpu_ops)


def test_an_nhwc_input_saves_cycles_and_keeps_node_ids():
    model, image = convolutions(), (torch.randn(1, 3, 96, 96),)
    plain, nhwc = (lower(model, image, nhwc_inputs=each, estimate=True, verify=each) for each in (False, True))
    assert nhwc.report.estimated_cycles < 0.95 * plain.report.estimated_cycles
    assert set(plain.report.delegates[0].ops) < set(nhwc.report.delegates[0].ops)
    assert f"estimated {nhwc.report.estimated_cycles:,} cycles" in str(nhwc)


@pytest.mark.slow
def test_arm_is_left_with_no_op_on_the_cpu():
    pytest.importorskip("tosa_reference_model")
    result = lower(convolutions(), scheme="8a8w", soc="ethos-u55-128", nhwc_inputs=True, quantized_io=True)
    assert result.verification and not result.report.cpu_ops
    assert [(each.dtype, each.shape) for each in result.report.boundaries] == [
        ("int8", (1, 12, 20, 3)),
        ("int8", (1, 4, 12, 20)),
    ]


def test_a_wrong_conversion_is_caught(monkeypatch):
    take = boundaries.BoundaryEditor.take_permuted
    monkeypatch.setattr(boundaries.BoundaryEditor, "take_permuted", lambda self, x, _: take(self, x, (0, 3, 2, 1)))
    with pytest.raises(CheckError, match="With the new inputs and outputs, output 0"):
        lower(convolutions(), (torch.randn(1, 3, 8, 8),), nhwc_inputs=True)


@pytest.mark.parametrize(
    "value, options, message",
    [
        (IMAGE, {"nhwc_inputs": "input_0"}, "no input 'input_0'. Did you mean inputs_0"),
        (IMAGE, {"nhwc_inputs": [0]}, "True or the names"),
        (IMAGE[0], {"nhwc_inputs": ["inputs_0"]}, "has four dims"),
        (torch.ones(1, 8, 4, 4), {"nhwc_inputs": True}, "no image"),
        (IMAGE.contiguous(memory_format=torch.channels_last), {"nhwc_inputs": True}, "as a contiguous tensor"),
        (IMAGE, {"quantized_io": True, "verify": False}, "no input or output is quantized"),
    ],
)
def test_what_cannot_be_done_is_refused(value, options, message):
    with pytest.raises(InputError, match=message):
        lower(Fn(torch.tanh), (value,), **options)


@pytest.mark.slow
@torch.no_grad()
def test_each_method_of_a_model_with_state_takes_nhwc():
    def forward(m, x):
        m.total += m.layers(x).mean((2, 3))
        return m.total * 2

    model = Net(forward, layers=convolutions(), total=torch.zeros(1, 4))
    inputs = {"small": (IMAGE,), "large": (torch.randn(1, 3, 16, 16),)}
    result = etnpu.lower(model, inputs, soc="SM8650", nhwc_inputs=True)
    assert result.verification
    assert {each.method: each.shape[1:] for each in result.report.boundaries} == {
        "small": (12, 20, 3),
        "large": (16, 16, 3),
    }


@pytest.mark.slow
def test_the_flags_reach_the_options(tmp_path, capfd):
    torch.export.save(torch.export.export(convolutions(), (IMAGE,)), tmp_path / "model.pt2")
    torch.save(IMAGE, tmp_path / "images.pt")
    files = [str(tmp_path / "model.pt2"), "--calibration", str(tmp_path / "images.pt"), "-o", str(tmp_path / "out.pte")]
    flags = "--soc SM8650 --quantize 8a8w --nhwc-inputs --quantized-io --estimate"
    assert main(["lower", *files, *flags.split()]) == 0
    summary = capfd.readouterr().out
    assert "Input 0 of forward: uint8[1, 12, 20, 3], NHWC" in summary and "nearest SoC to SM8650" in summary
