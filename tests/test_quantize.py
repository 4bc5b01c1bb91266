"""`etnpu.lower`'s quantization, on the HTP emulator and the TOSA reference model."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import etnpu
from etnpu._judge.scores import sqnr
from etnpu._quantize.plan import Plan
from etnpu._quantize.search import Search
from etnpu._verify.execution import run_lowered
from etnpu.backends.transforms.rewrite.driver import without_rules
from etnpu.exir.tests.toy import Net

SOC, WIDTH = "SM8650", 32


class Encoder(nn.Module):
    """As in a pretrained transformer, a few hidden channels are far louder than the others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(2048, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down, self.head = nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH), nn.Linear(WIDTH, 8)
        self.table.weight.data[-1] *= 50
        self.up.weight.data[:3] *= 100
        self.down.weight.data[:, :3] /= 30
        self.eval()

    def forward(self, ids):
        x = self.table(ids)
        return self.head(x + self.down(F.gelu(self.up(self.norm(x)))))


def tokens(count, seed):
    return [(ids,) for ids in torch.randint(2000, (count, 1, 24), generator=torch.Generator().manual_seed(seed))]


def lower(model=None, samples=None, soc=SOC, **options):
    samples = samples or tokens(8, 0)
    return etnpu.lower(model or Encoder(), samples[0], soc=soc, calibration=samples, **{"verify": False, **options})


@torch.no_grad()
def decibels(result, model=None, samples=None):
    model, samples = model or Encoder(), samples or tokens(3, 1)
    return sqnr(run_lowered(result.program, [("forward", x) for x in samples]), [[model(*x)] for x in samples])


def bits(result):
    """By module, those of its op with weights in the delegate."""
    (delegate,) = result.report.delegates
    return {op.module: (op.activation_bits, op.weight_bits) for op in delegate.ops if getattr(op, "weight_bits", None)}


def test_16_bits_have_a_scale_for_each_row_of_a_layer_and_of_an_8_bit_table():
    model = Encoder()
    model.up.weight.data[3] = model.up.bias.data[3] = 0
    model.down.weight.data[:, 3] = 0.5  # This layer's coarse steps then make nearly all of the noise.
    before = copy.deepcopy(model.state_dict())
    result = lower(model, quantize="16a8w", evaluation=tokens(2, 2))
    assert decibels(result, model) > 20
    assert result.plan.scaled_tables == ("embedding",) and bits(result)["up"] == (16, 8)
    assert "on 2 samples that calibration did not see" in str(result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_table_gets_16_bits_where_8_would_be_noticed():
    table, samples = nn.Embedding(2048, WIDTH), tokens(2, 0)
    result = lower(table, samples, quantize="16a8w")
    assert not result.plan.scaled_tables and decibels(result, table) > 70


@pytest.mark.parametrize("soc", [SOC, "TOSA-1.0+INT+int16"])
def test_the_bias_of_a_dead_channel_does_not_saturate(soc):
    torch.manual_seed(0)
    layer, samples = nn.Linear(WIDTH, WIDTH), [(torch.rand(4, WIDTH) / 20,)]
    layer.weight.data[0], layer.bias.data[0] = 1e-7, 3
    assert decibels(lower(layer, samples, soc, quantize="16a8w"), layer, samples) > 50


@pytest.mark.one_in(2)
@pytest.mark.parametrize("block_size", [16, 64])
def test_4_bit_weights_are_in_blocks_and_the_head_has_8_bits(block_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8))
    model[0].weight.data[:, :64] *= 8
    samples = [(torch.randn(16, 128) / torch.tensor([8.0, 1.0]).repeat_interleave(64),) for _ in range(4)]
    result = lower(model, samples, quantize="16a4w", block_size=block_size)
    assert bits(result)["2"] == (16, 8) and (16, 4) in {(op.activation_bits, op.weight_bits) for op in ops(result)}
    assert decibels(result, model, samples) > 21  # A scale for each row gives 15.


def test_a_wide_layer_in_blocks_compiles_and_its_noise_is_reported():
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(64, 1024), nn.Linear(1024, 32), nn.Linear(32, 8))
    samples = [(torch.randn(1, 8, 64),)]
    result = lower(layer, samples, quantize="16a4w")
    assert result.report.fully_delegated and [op.weight_bits for op in ops(result)].count(4) == 2
    assert decibels(result, layer, samples) == pytest.approx(result.report.quantization[0].sqnr, abs=1)


def test_a_failed_compile_in_the_child_process_leaves_the_op_on_the_cpu():
    layer, x = nn.Linear(64, 1024, bias=False), torch.randn(1, 8, 64)
    program = torch.export.export(nn.Sequential(layer, nn.Tanh()), (x,))
    without_rules(
        *program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default), "linear_in_blocks"
    )
    with pytest.warns(UserWarning, match="HTP failed to compile"), pytest.raises(etnpu.CheckError, match="GenPad"):
        lower(program, [(x,)], quantize="16a4w", require_full_delegation=True)


def ops(result):
    return result.report.quantization[0].ops


def test_modules_and_ops_are_kept_wide_by_name():
    result = lower(quantize="8a8w", keep_float="gelu", keep_16bit=["down", nn.LayerNorm, "up"])
    widths = {op.name: op.activation_bits for op in ops(result)}
    assert [widths[name] for name in ("layer_norm", "linear", "gelu", "linear_1", "linear_2")] == [16, 16, None, 16, 8]
    assert result.report.fully_delegated and decibels(result) > 25


class Spike(nn.Module):
    """The sum has a value so large that 8 bits lose all its others."""

    def forward(self, x):
        return (x.tanh() + torch.tensor([100.0] + [0.0] * 7)).clamp(-2, 2).sin()


@pytest.mark.one_in(3)
@pytest.mark.parametrize("wide", [[], ["tanh"], ["sin"]])
def test_ops_that_are_kept_in_float_run_so_inside_the_delegate(wide):
    samples = list(zip(torch.randn(4, 2, 8, generator=torch.Generator().manual_seed(0))))
    result = lower(Spike(), samples, quantize="8a8w", keep_float=["add", "clamp"], keep_16bit=wide)
    assert result.report.fully_delegated and len(result.report.delegates) == 1
    assert decibels(result, Spike(), samples) > 35


@pytest.mark.one_in(2)
@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_a_norm_with_no_weight_is_kept_in_float_before_a_wide_layer(norm):
    model = nn.Sequential(norm(512, elementwise_affine=False), nn.Linear(512, 1024), nn.Tanh()).eval()
    result = lower(model, [(torch.randn(1, 32, 512),)], quantize="16a8w", keep_float=norm, verify=True)
    assert result.report.fully_delegated and len(result.report.delegates) == 1


def test_the_search_is_never_dearer_than_a_scheme_that_is_enough(monkeypatch):
    monkeypatch.setattr(Search, "_refined", lambda *_: None)
    plan = lower(quantize="auto", min_sqnr=5).plan
    assert set(plan.ops.values()) == {"8a8w"} and not plan.smoothing and not plan.side_branches


@pytest.mark.slow
def test_plain_fp16_is_a_finalist_where_16_bits_are_not_enough(monkeypatch):
    class Corrected(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.correction = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 2048), nn.Linear(2048, 64))

        def forward(self, x):
            return self.main(x) + self.correction(x) / 1000

    finalists, seen = Search.finalists, []
    monkeypatch.setattr(Search, "finalists", lambda search: seen.extend(finalists(search)) or seen)
    lower(Corrected().eval(), [(x,) for x in torch.randn(8, 32, 64)], quantize="auto", min_sqnr=55)
    mixed, *_, plain = (set(each.plan.ops.values()) for each in seen)
    assert len(mixed) > 1 and plain == {"float"}


@pytest.fixture(scope="module")
def searched():
    return lower(quantize="auto", min_sqnr=28)


def test_the_search_meets_a_target_that_8_bits_miss(searched):
    assert decibels(searched) > 27 > decibels(lower(quantize="8a8w")) + 5
    assert searched.report.fully_delegated and len(searched.report.delegates) == 1
    assert set(searched.plan.ops.values()) == {"8a8w", "16a8w"} and searched.plan.smoothing
    assert searched.plan.held_out == 2 and "On the HTP emulator and 2 unseen samples" in str(searched)


@pytest.mark.slow
def test_a_saved_plan_gives_the_same_model_and_takes_edits(searched, tmp_path):
    searched.plan.save(path := tmp_path / "plan.json")
    calls = [("forward", x) for x in tokens(2, 1)]
    again, first = (run_lowered(each.program, calls) for each in (lower(plan=path), searched))
    torch.testing.assert_close(again, first, rtol=0, atol=0)

    edited = json.loads(path.read_text())
    edited["ops"]["linear_2"]["scheme"] = "16a16w"
    path.write_text(json.dumps(edited), encoding="utf-8-sig")
    assert bits(lower(plan=path))["head"] == (16, 16)


def test_the_report_ranks_the_tensors_with_their_modules_and_lines(searched, tmp_path):
    searched.report.save(tmp_path / "report.json")
    (saved,) = json.loads((tmp_path / "report.json").read_text())["quantization"]
    assert sum(op["noise"] + op["weight_noise"] for op in saved["ops"]) == pytest.approx(1, abs=0.01)
    searched.report.save(tmp_path / "report.html")
    for text in ((tmp_path / "report.html").read_text(), str(searched.report)):
        assert "test_quantize.py:" in text and "8a8w" in text and "Simulated SQNR" in text


def test_a_metric_of_the_users_own_sets_the_target():
    def closeness(got, wanted):
        return -max(float((a - b).abs().max()) for a, b in zip(got, wanted, strict=True))

    samples, model = tokens(2, 3), Encoder()
    result = lower(quantize="auto", metric=closeness, min_metric=-0.01, evaluation=samples)
    got = [y for (y,) in run_lowered(result.program, [("forward", x) for x in samples])]
    assert closeness(got, [model(*x).detach() for x in samples]) >= -0.01
    assert "float" in result.plan.ops.values() and result.report.fully_delegated


@pytest.mark.slow
def test_ethos_u_gets_16_bits_only_where_the_target_needs_them():
    loose, tight = (lower(soc="ethos-u85-256", quantize="auto", min_sqnr=target) for target in (20, 28))
    assert "16a8w" in tight.plan.ops.values() and len(tight.report.delegates) == 1 and decibels(tight) > 27
    assert loose.report.estimated_cycles < tight.report.estimated_cycles and decibels(loose) > 19


def test_a_target_out_of_reach_is_answered_with_what_limits_it():
    with pytest.raises(etnpu.CheckError, match=r"SQNR of \d\d\.\d dB, where 90 is wanted(.|\n)*% from the") as caught:
        lower(soc="TOSA-1.0+INT", quantize="auto", min_sqnr=90)
    assert "test_quantize.py:" in str(caught.value)


class Decides(Encoder):
    def forward(self, ids):
        return super().forward(ids).argmax(-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "8a8w", "min_sqnr": 20}, "no effect with"),
        ({"quantize": "auto", "min_sqnr": float("nan")}, "finite number"),
        ({"quantize": "auto", "metric": len}, "go together"),
        ({"quantize": "16a4w", "block_size": 7}, "16, 32, 64 or 128"),
        ({"quantize": "8a8w", "keep_float": ["dowm"]}, "names no module or op"),
        ({"quantize": "8a8w", "plan": "plan.json"}, "holds every choice"),
        ({"quantize": "auto", "samples": tokens(1, 0)}, "too few to set 1 aside"),
        ({"quantize": "auto", "model": Decides()}, "it has no SQNR"),
        ({"plan": Plan("8a8w", {"linear_9": "8a8w"})}, "no such place"),
        ({"plan": Plan("8a3w")}, "SM8650 has 8a8w"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(options, message):
    with pytest.raises(etnpu.InputError, match=message):
        lower(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "Expecting|Unterminated"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3"),
        (lambda text: text.replace('"smoothing"', '"smothing"'), "unknown key 'smothing'"),
        (lambda text: text.replace("0.5", "5"), "from 0 to 1"),
        (lambda text: text.replace('"b":', '"a":'), "'a' twice"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(change, message, tmp_path):
    plan = Plan("8a8w", {"a": "float", "b": "16a8w"}, smoothing={"c": 0.5})
    plan.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == plan
    path.write_text(change(path.read_text()))
    with pytest.raises(etnpu.InputError, match=message):
        Plan.load(path)


def test_a_stream_with_massive_values_stays_in_floats():
    """Only the first token has them, as in language models."""
    spike = torch.zeros(1, 8, 32).index_put_(tuple(torch.tensor([[0], [0], [3]])), torch.tensor(30000.0))
    parts = {"norm": nn.RMSNorm(32), "layer": nn.Linear(32, 32), "spike": spike}
    model, samples = Net(lambda m, x: m.layer(m.norm(x + m.spike)), **parts).eval(), list(torch.randn(4, 1, 8, 32))
    result = etnpu.lower(model, (samples[0],), soc="SM8650", quantize="16a8w", calibration=samples)
    assert result.report.fully_delegated and result.verification.sqnr > 35


@pytest.mark.slow
def test_a_forked_process_can_quantize():
    """The race that this guards against ends about one fork in twelve."""
    code = """
import torch, etnpu
from etnpu.exir.backend.apart import apart
torch.set_num_threads(1)
layer, x = torch.nn.Linear(64, 64).eval(), torch.randn(1, 64)
etnpu.lower(layer, (x,), soc="SM8650", verify=False)
for _ in range(60):
    apart(lambda: bool(etnpu.lower(layer, (x,), soc="SM8650", quantize="8a8w", calibration=[x], verify=False)))
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
