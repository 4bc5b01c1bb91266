"""From the .pte to an app: names, bundles, ETRecords, Java's types, the caller's state and the CPU's share."""

import pytest
import torch
import torch.nn.functional as F
from executorch.devtools.etrecord import parse_etrecord
from executorch.extension.pybindings import portable_lib
from torch import nn

import etnpu
from etnpu.exir.tests.toy import Net

X = torch.randn(2, 8)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, values, offsets):
        return {"scores": self.layer(values) - offsets, "doubled": values * 2}


def test_the_report_gives_the_order_in_which_the_file_takes_its_inputs():
    given, model = {"offsets": torch.randn(1, 8), "values": X}, Scorer().eval()
    result = etnpu.lower(model, given, soc="SM8650")
    (method,) = result.report.methods
    assert [(each.name, each.shape) for each in method.outputs] == [("scores", (2, 8)), ("doubled", (2, 8))]
    module = portable_lib._load_for_executorch_from_buffer(result.buffer)
    got = module.run_method("forward", [given[each.name] for each in method.inputs])
    torch.testing.assert_close(got[0], model(**given)["scores"], atol=0.01, rtol=0)
    assert result.report.linked.backends == ("QnnBackend",)


def test_executorch_reads_the_bundle_and_the_record(tmp_path):
    result = etnpu.lower(Scorer().eval(), (X, X), soc="SM8650", etrecord=True)
    result.save(tmp_path / "model.bpte")
    bundle = portable_lib._load_bundled_program_from_buffer((tmp_path / "model.bpte").read_bytes())
    bundle.verify_result_with_bundled_expected_output("forward", 0, rtol=0.02, atol=0.02)
    with pytest.raises(RuntimeError):
        bundle.verify_result_with_bundled_expected_output("forward", 0, rtol=0, atol=1e-9)
    result.save_etrecord(tmp_path / "record.bin")
    nodes = parse_etrecord(str(tmp_path / "record.bin")).edge_dialect_program.graph.nodes
    assert any("self.layer(values)" in node.meta.get("stack_trace", "") and node.meta["debug_handle"] for node in nodes)


def test_java_passes_16_bit_codes_as_float16():
    model = nn.Linear(8, 8).eval()
    result = etnpu.lower(model, (X,), soc="SM8650", quantize="16a8w", calibration=[X], quantized_io="java")
    taken, given = result.report.boundaries
    codes = (X / taken.scale + taken.zero_point).round().to(torch.uint16).view(torch.float16)
    (got,) = portable_lib._load_for_executorch_from_buffer(result.buffer).run_method("forward", [codes])
    torch.testing.assert_close(
        (got.view(torch.uint16).float() - given.zero_point) * given.scale, model(X), atol=0.02, rtol=0
    )


def test_xnnpack_is_advised_and_takes_the_leftovers():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()
    assert "xnnpack" in str(etnpu.lower(model, (X,), soc="SM8650", skip_ops="linear", verify=False))
    result = etnpu.lower(model, (X,), soc="SM8650", skip_ops="linear", cpu_backend="xnnpack")
    assert result.report.linked.backends == ("QnnBackend", "XnnpackBackend")


def attend(m, x, positions):
    keys, values = (cache.index_copy_(2, positions, rows) for cache, rows in ((m.keys, x.sin()), (m.values, x.cos())))
    return F.scaled_dot_product_attention(x, keys, values, torch.arange(16) <= positions[:, None])


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("scheme", "dtype"), [(None, "float16"), ("16a8w", "uint8")])
@torch.no_grad()
def test_a_loader_that_shares_no_state_is_right_when_the_caller_keeps_it(scheme, dtype):
    model = Net(attend, keys=torch.zeros(1, 2, 16, 8), values=torch.zeros(1, 2, 16, 8)).eval()
    steps = [("prefill", torch.arange(4)), *(("decode", torch.tensor([at])) for at in range(4, 16))]
    calls = [etnpu.call(name, torch.randn(1, 2, len(at), 8), at) for name, at in steps]
    options = {"quantize": scheme, "cache_bits": 8} if scheme else {}
    result = etnpu.lower(model, calls[:2], soc="SM8650", calibration=calls, state="caller", **options)
    assert {each.dtype for method in result.report.methods for each in method.state} == {dtype}
    run = result.keeping_state(portable_lib._load_for_executorch_from_buffer(result.buffer).run_method)
    for name, args, _ in calls:
        torch.testing.assert_close(run(name, *args), [model(*args)], atol=0.03, rtol=0)


class Memory(nn.Module):
    """As an encoder and a decoder: one method writes what the other reads. The buffer has two names."""

    def __init__(self):
        super().__init__()
        self.store = self.same_store = Net(None, held=torch.zeros(2, 8))

    def remember(self, x):
        self.store.held.copy_(x.tanh())

    def recall(self, x):
        return x.sin() * self.store.held


@pytest.mark.parametrize("scheme", [None, "16a8w"])
@torch.no_grad()
def test_a_method_reads_what_another_has_stored(scheme):
    model = Memory().eval()
    calls = [etnpu.call(name, torch.randn(2, 8)) for name in ["remember", *["recall"] * 8] * 2]
    result = etnpu.lower(model, calls[:2], soc="SM8650", quantize=scheme, calibration=calls, state="caller")
    run = result.keeping_state(portable_lib._load_for_executorch_from_buffer(result.buffer).run_method)
    for name, args, _ in calls:
        torch.testing.assert_close(run(name, *args), [getattr(model, name)(*args)], atol=0.02, rtol=0)
    with pytest.raises(etnpu.InputError, match="It has: recall, remember"):
        run("forward")
