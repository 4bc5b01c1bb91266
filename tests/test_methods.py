"""Several methods of one model, from `etnpu.lower` and from the command line."""

import argparse
import copy

import pytest
import torch
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from executorch.runtime import Runtime
from hypothesis import given, strategies as st
from torch import nn

import etnpu
from etnpu._cli.flags import _shapes
from etnpu._cli.main import main
from etnpu._cli.shapes import examples_for, resized
from etnpu.backends.qualcomm import emulator
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.tests.toy import Net, assert_matches


class Cache:
    def __init__(self, rows):
        self.rows = rows


def decoder(width=8, registered=True):
    """It reaches its cache through a plain object, as a transformers model does."""

    def step(m, x, positions):
        return m.cache.rows.index_copy_(0, positions, m.layer(x)).sum(0)

    rows = torch.full((8, width), 0.25)
    return Net(step, layer=nn.Linear(width, width), cache=Cache(rows), **{"rows": rows} if registered else {}).eval()


def call(start, length, width=8, scale=1):
    return torch.randn(length, width) * scale, torch.arange(length) + start


@torch.no_grad()
def assert_runs_as_eager(pte, model, calls, tolerance=0.01):
    ensure_sdk()
    program, eager = Runtime.get().load_program(pte), copy.deepcopy(model)
    for name, inputs in calls:
        assert_matches(program.load_method(name).execute(inputs), [eager(*inputs)], tolerance)


@pytest.mark.slow
@torch.no_grad()
def test_each_step_of_a_transformers_decoder_is_one_delegate():
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.2)
    llama, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (1, 5))
    wanted = llama(tokens, use_cache=False).logits.split(4, 1)
    llama.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    model = Net(lambda m, x, at: m.step(x, cache_position=at), step=TorchExportableModuleWithStaticCache(llama, 1, 64))
    methods = dict(zip(("prefill", "decode"), zip(tokens.split(4, 1), torch.arange(5).split(4))))
    methods = {name: (x.contiguous(), at.clone()) for name, (x, at) in methods.items()}
    result = etnpu.lower(model.eval(), methods, soc="SM8650", share_weights=False, verify=False)
    assert result.report.fully_delegated
    assert [each.output_bytes < model.step.key_cache_0.nbytes for each in result.report.delegates] == [True] * 2
    ensure_sdk()
    program = Runtime.get().load_program(result.buffer)
    assert_matches([program.load_method(name).execute(x)[0].clone() for name, x in methods.items()], wanted, 0.02)


def test_decode_goes_on_from_prefill():
    model, methods = decoder(registered=False), {"prefill": call(0, 4), "decode": call(4, 1)}
    result = etnpu.lower(model, methods, soc="SM8650", share_weights=False)
    assert result.report.fully_delegated and not result.verification.is_of_twin and "share their state" in str(result)
    assert_runs_as_eager(result.buffer, model, [*methods.items(), ("decode", call(5, 1)), ("prefill", call(1, 4))])


def delegates(edge, method):
    return get_lowered_backend_modules(edge.exported_program(method).graph_module)


def encodings_of(result, method, name):
    (delegate,) = delegates(result.edge, method)
    return {Encoding.of(node) for node in delegate.original_module.graph.nodes if node.name.endswith(name)}


def test_quantized_methods_share_their_state_and_its_encoding():
    model = decoder()
    samples = {"prefill": [call(0, 4, scale=8) for _ in range(4)], "decode": [call(at, 1) for at in range(4, 8)]}
    methods = {name: each[0] for name, each in samples.items()}
    result = etnpu.lower(model, methods, soc="SM8650", quantize="16a8w", calibration=samples, share_weights=False)
    for name in ("b_rows", "inputs_0"):
        (encoding,) = encodings_of(result, "prefill", name) | encodings_of(result, "decode", name)
        assert encoding.range[1] > 4
    assert_runs_as_eager(result.buffer, model, [("decode", samples["decode"][3]), *methods.items()], 0.05)


@pytest.mark.slow
def test_four_bit_weights_are_rounded_once_for_all_methods():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 8)).eval()
    samples = {f"up_to_{n}": [(torch.randn(n, 1024),) for _ in range(2)] for n in (4, 8)}
    methods = {name: each[0] for name, each in samples.items()}
    result = etnpu.lower(model, methods, soc="SM8650", quantize="16a4w", calibration=samples, verify=False)
    short, long = (delegates(result.edge, name)[0].original_module.state_dict.values() for name in methods)
    assert torch.equal(max(short, key=torch.numel), max(long, key=torch.numel))


def test_bfloat16_state_is_still_shared_in_fp16():
    model = Net(lambda m, x: m.total.add_(x.sum(0)) * 2, total=torch.ones(8)).bfloat16()
    methods = {name: (torch.ones(rows, 8).bfloat16(),) for name, rows in (("long", 4), ("short", 1))}
    result = etnpu.lower(model, methods, soc="SM8650", share_weights=False, verify=False)
    assert len(result.report.delegates) == 2
    assert_runs_as_eager(result.buffer, model, methods.items())


def test_a_method_that_only_reads_the_state_does_not_freeze_it():
    def step(m, x):
        return m.memory.copy_(x.mean(0)).tanh() if len(x) > 1 else x * m.memory

    model, methods = Net(step, memory=torch.ones(8)), {"store": (torch.randn(2, 8),), "use": (torch.randn(1, 8),)}
    samples = {name: [inputs] for name, inputs in methods.items()}
    result = etnpu.lower(model, methods, soc="SM8650", quantize="16a8w", calibration=samples, share_weights=False)
    assert_runs_as_eager(result.buffer, model, methods.items())


@pytest.mark.slow
def test_weights_are_stored_once_and_a_twin_is_checked():
    model = decoder(width=1024)
    result = etnpu.lower(model, {"prefill": call(0, 4, 1024), "decode": call(4, 1, 1024)}, soc="SM8650")
    assert len(result.buffer) < 1.2 * model.layer.weight.half().nbytes
    assert result.verification and "twin" in str(result.verification)


def test_a_check_does_not_wait_for_the_threads_of_a_loaded_method():
    model, inputs = decoder(), call(0, 2)
    ensure_sdk()
    program = Runtime.get().load_program(etnpu.lower(model, inputs, soc="SM8650", verify=False).buffer)
    method = program.load_method("forward")
    assert emulator.is_running()
    assert etnpu.lower(model, inputs, soc="SM8650").verification
    assert_matches(method.execute(inputs), [model(*inputs).detach()], 0.01)


def dynamic(model):
    length = torch.export.Dim("length", max=6)
    return torch.export.export(model, call(0, 3), dynamic_shapes=(({0: length}, {0: length}),))


def test_windows_of_a_dynamic_length_get_only_the_memory_that_they_need():
    def scores(_, x):
        x = torch.nn.functional.pad(x, (0, (8 - x.shape[0] % 8) % 8))
        windows = x.view(x.shape[0] // 8, -1)
        return windows[:, None] * windows[:, :, None]

    model, sizes = Net(scores), (({0: torch.export.Dim("steps", min=4, max=500) * 4},),)
    result = etnpu.lower(torch.export.export(model, (torch.randn(60),), dynamic_shapes=sizes), soc="SM8650")
    program = Runtime.get().load_program(result.buffer)
    assert program.metadata("forward").output_tensor_meta(0).sizes() == (250, 8, 8)
    longest = torch.randn(2000)
    assert_matches(program.load_method("forward").execute([longest]), [model(longest)], 1e-6)


def test_the_command_makes_a_static_method_of_each_list_of_shapes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = Net(lambda m, x, at: m.rows.index_copy_(0, at, x.tanh()).sum(0), rows=torch.ones(8, 8))
    torch.export.save(dynamic(model), "model.pt2")
    torch.save([call(0, 5), call(2, 2), call(5, 1), call(6, 1)], "samples.pt")
    words = "--soc SM8650 -o model.pte --verify --evaluation samples.pt --no-share-weights --shapes prefill=5x8,5 1x8,1"
    assert main(["lower", "model.pt2", *words.split()]) == 0
    assert "in 6 calls" in capsys.readouterr().out
    assert_runs_as_eager(tmp_path / "model.pte", model, [("prefill", call(0, 5)), ("forward_1x8_1", call(5, 1))])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [("a=7x8,7", "to 6"), ("a=2x8", "do not fit"), ("a=2x9,2", "do not fit"), ("a=1x8,1 a=2x8,2", "twice")],
)
def test_shapes_that_the_model_does_not_take_are_refused(shapes, message):
    with pytest.raises(etnpu.InputError, match=message):
        examples_for(dynamic(decoder()), list(map(_shapes, shapes.split())))


def test_shapes_whose_dims_must_agree_are_refused():
    program = dynamic(Net(lambda m, x, at: x + at[:, None]))
    with pytest.raises(etnpu.InputError, match="'a'"):
        etnpu.lower(program, examples_for(program, [_shapes("a=2x8,3")]), soc="SM8650")


@pytest.mark.parametrize("text", ["=1x2", "1x", "0x2", "a=1x-2", "one"])
def test_malformed_shapes_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        _shapes(text)


@given(st.integers(2, 5), st.integers(1, 9), st.integers(0, 3))
def test_a_resized_example_keeps_its_values_and_its_positions_count_on(old, new, start):
    assert resized(torch.arange(old)[None] + start, (2, new)).tolist() == [list(range(start, start + new))] * 2
    tokens = torch.arange(old) * 3
    assert resized(tokens, (new,)).tolist() == (tokens.tolist() * new)[:new]
