"""The command forks its worker, so these run it in this process, and what they patch reaches the worker."""

import ctypes
import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.backends.qualcomm.builders import qnn_constants
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.runtime import Runtime
from torch import nn

import etnpu
from etnpu._cli import lower, work
from etnpu._cli.main import main
from etnpu._progress import shown_stages
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.tests.toy import Net

OLD = b"the last good output"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    with etnpu.installed():  # Imports once what each worker would import again.
        pass
    folder = tmp_path_factory.mktemp("files")
    torch.export.save(torch.export.export(model, (torch.randn(2, 4),)), folder / "model.pt2")
    whole = (folder / "model.pt2").read_bytes()
    (folder / "half.pt2").write_bytes(whole[: len(whole) // 2])
    (folder / "flipped.pt2").write_bytes(whole.replace(model[0].weight.numpy().tobytes(), bytes(64)))
    (folder / "empty.pt2").touch()
    (folder / "script.py").write_text("import torch")
    (folder / "lowered.pte").write_bytes(b"\0\0\0\0ET12")
    (folder / "out.pte").write_bytes(OLD)
    torch.save(model.state_dict(), folder / "weights.pt")
    np.save(folder / "data.npy", torch.randn(8, 4))
    np.save(folder / "wide.npy", torch.randn(8, 5))
    gc.collect()  # The command forks, and must not free what earlier tests have loaded.
    return folder


@pytest.fixture
def command(files, tmp_path, monkeypatch, capfd):
    """Runs `etnpu lower`, and checks what must hold however it ends."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def run(line, code=0):
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(scratch))
            got = main(["lower", "--soc", "sm8650", "-o", "out.pte", *line.split()])
        shown = capfd.readouterr()
        assert got == code, shown.err
        assert (Path("out.pte").read_bytes() == OLD) == (code != 0)
        assert not [*scratch.iterdir(), *Path().glob(".etnpu-*"), *multiprocessing.active_children()]
        if "-v" not in line.split():
            assert "Traceback" not in shown.err and len((shown.out + shown.err).splitlines()) <= 16
        return shown

    return run


def run_output(*inputs):
    ensure_sdk()
    program = Runtime.get().load_program(Path("out.pte").read_bytes())
    method = program.load_method("forward")
    return [method.execute([x])[0].clone() for x in inputs]


def test_the_output_gives_eagers_answer_and_only_a_summary_is_shown(command, model):
    shown = command("model.pt2 --verify --require-full-delegation --report Report.HTML")
    assert shown.out.startswith("SM8650, fp16: 1 delegate with 2 ops, 0 ops on the CPU\n  forward(")
    assert "\n  Compiled with QNN 2.51.0" in shown.out
    assert "\nMatches eager PyTorch" in shown.out
    assert shown.err == ""
    assert "<svg" in Path("Report.HTML").read_text()
    x = torch.randn(2, 4)
    torch.testing.assert_close(run_output(x), [model(x)], atol=0.01, rtol=0)


def test_quantization_skips_in_any_case_and_verbose_logs(command, model):
    shown = command("model.pt2 --quantize 8A8W --calibration data.npy --skip-op TANH sin --report r.json -v")
    assert shown.out.startswith("SM8650, 8a8w: 1 delegate") and "[Qnn" not in shown.out
    assert "[Qnn ExecuTorch]" in shown.err and "--skip-op sin left nothing on the CPU" in shown.err
    ops = json.loads(Path("r.json").read_text())["cpu_ops"]
    assert [op["op"] for op in ops if op["cause"] == "skipped"] == ["aten.tanh.default"]
    x = torch.from_numpy(np.load("data.npy")[-2:])
    torch.testing.assert_close(run_output(x), [model(x)], atol=0.04, rtol=0)


def test_a_saved_plan_holds_the_flags_and_gives_the_same_model(command):
    kept = "--keep-float tanh --keep-16bit linear"
    command(f"model.pt2 --quantize 8a8w --calibration data.npy {kept} --save-plan plan.json --report r.json")
    x = torch.from_numpy(np.load("data.npy")[:2])
    first, plan = run_output(x), json.loads(Path("plan.json").read_text())
    (quantization,) = json.loads(Path("r.json").read_text())["quantization"]
    bits = {op["name"]: op["activation_bits"] for op in quantization["ops"]}
    assert (plan["scheme"], bits["linear"], bits["tanh"]) == ("8a8w", 16, None)
    Path("out.pte").write_bytes(OLD)
    command("model.pt2 --calibration data.npy --plan plan.json")
    torch.testing.assert_close(run_output(x), first, atol=0, rtol=0)


@pytest.mark.parametrize("options", ["", "--quantize 16a8w --calibration ones.pt"])
def test_a_written_buffer_keeps_its_first_value(command, options):
    x = torch.ones(1, 4)
    counter = Net(lambda self, x: self.total.add_(x) * 2, total=torch.full((1, 4), 5.0))
    torch.export.save(torch.export.export(counter, (x,)), "counter.pt2")
    torch.save([x] * 3, "ones.pt")
    command(f"counter.pt2 {options}")
    torch.testing.assert_close(run_output(x, x), [x * 12, x * 14], atol=0.05, rtol=0)


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_a_channels_last_model_gives_eagers_answer(command):
    conv, x = (each.to(memory_format=torch.channels_last) for each in (nn.Conv2d(3, 4, 3), torch.randn(1, 3, 5, 6)))
    torch.export.save(torch.export.export(conv, (x,)), "conv.pt2")
    command("conv.pt2 --verify --require-full-delegation")
    torch.testing.assert_close(run_output(x), [conv(x)], atol=0.01, rtol=0)


def test_training_mode_is_refused(command):
    torch.export.save(torch.export.export(nn.Dropout().train(), (torch.randn(2, 4),)), "dropout.pt2")
    assert "Call model.eval()" in command("dropout.pt2", 2).err


def test_an_soc_without_fp16_says_so(command):
    warning = command("model.pt2 --soc qcm6490").err
    assert "Nothing was delegated" in warning and "doesn't support FP16" in warning


def test_required_delegation_names_the_op_and_still_saves_the_report(command):
    shown = command("model.pt2 --skip-node ATEN_TANH_DEFAULT --require-full-delegation --report r.json", 3)
    assert "1 op on the CPU.\n  aten_tanh_default (aten.tanh.default)" in shown.err
    assert json.loads(Path("r.json").read_text())["cpu_ops"][0]["module"] == "1"


@pytest.mark.slow
def test_a_wrong_builder_fails_verification_or_is_mended(command, monkeypatch, model):
    monkeypatch.setattr(qnn_constants.OpTanh, "op_name", qnn_constants.OpElementWiseNeg.op_name)
    assert "First op that diverges: aten_tanh_default" in command("model.pt2 --verify --no-mend", 3).err
    shown = command("model.pt2 --verify")
    assert "Wrong on the NPU: tanh" in shown.out and "now runs on the CPU" in shown.err
    x = torch.randn(2, 4)
    torch.testing.assert_close(run_output(x), [model(x)], atol=0.01, rtol=0)


def test_an_ethos_target_is_compiled_reported_and_verified(command):
    shown = command(
        "model.pt2 --soc Ethos-U85-256 --quantize 8a8w --calibration data.npy --skip-op tanh --verify --report r.json"
    )
    assert "Matches eager PyTorch on the TOSA reference model" in shown.out
    report = json.loads(Path("r.json").read_text())
    assert [delegate["backend"] for delegate in report["delegates"]] == ["EthosUBackend"]
    assert [(op["op"], op["cause"]) for op in report["cpu_ops"] if op["cause"] != "boundary"] == [
        ("aten.tanh.default", "skipped")
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.pt2", "Cannot read the model absent.pt2: No such file"),
        (".", "Is a directory"),
        ("empty.pt2", "the file is empty"),
        ("half.pt2", "half.pt2 is truncated"),
        ("flipped.pt2", "flipped.pt2 is damaged"),
        ("script.py", "script.py is not an exported program"),
        ("weights.pt", "a checkpoint from torch.save"),
        ("lowered.pte", "lowered already"),
        ("model.pt2 --soc SM865", "Unknown SoC 'SM865'. Did you mean SM8650?"),
        ("model.pt2 --soc ethos-u85-255", "Did you mean ethos-u85-256?"),
        ("model.pt2 --soc ethos-u55-128", "runs only quantized models"),
        ("model.pt2 --quantize 8a8w", "--quantize needs --calibration"),
        ("model.pt2 --quantize int3 --calibration data.npy", "Choose from 8a8w"),
        ("model.pt2 --min-sqnr 20 --no-verify", "no effect with --no-verify"),
        ("model.pt2 --quantize 8a8w --calibration absent.npy", "Cannot read the calibration data"),
        ("model.pt2 --quantize 8a8w --calibration script.py", "not a .npy, .npz, .pt or .safetensors file"),
        ("model.pt2 --quantize 8a8w --calibration model.pt2", "not calibration data"),
        ("model.pt2 --quantize 8a8w --calibration wide.npy", "float32[8, 5], and the model takes input: float32[2, 4]"),
        ("model.pt2 --skip-op aten.tanhh", "there is no op 'aten.tanhh'. Did you mean aten.tanh"),
        ("model.pt2 -o absent/out.pte", "its folder does not exist"),
        ("model.pt2 -o script.py/out.pte", "Not a directory"),
        ("model.pt2 -o .", "Is a directory"),
        ("model.pt2 -o ./model.pt2", "both the model and the output"),
        ("model.pt2 --report r.txt", "takes a .json or .html file"),
        ("model.pt2 --report absent/r.json", "Cannot write absent/r.json"),
    ],
)
def test_bad_input_gets_one_line(command, line, message):
    shown = command(line, 2)
    assert message in shown.err and shown.err.count("\n") == 1 and not shown.out


def test_a_full_disk_leaves_the_old_output(command, monkeypatch):
    def fill(source, target):
        target.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(lower, "in_worker", lambda *_, **__: lower.Outcome(files=[(Path("lowered.pte"), "out.pte")]))
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    assert "Cannot write out.pte: No space left on device." in command("model.pt2", 2).err


def test_a_closed_pipe_does_not_lose_the_output(command, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    monkeypatch.setattr(
        lower, "in_worker", lambda *_, **__: lower.Outcome("\xe9\udcff", files=[(Path("lowered.pte"), "out.pte")])
    )
    with open(writing, "w", encoding="ascii") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        command("model.pt2")
    assert Path("out.pte").read_bytes() == Path("lowered.pte").read_bytes()


def test_a_compiler_that_always_crashes_is_an_error(command, monkeypatch):
    monkeypatch.setattr(QnnBackend, "_get_compile_func", staticmethod(lambda _: lambda *_: ctypes.string_at(0)))
    assert "crashed (Segmentation fault), and no one op is to blame" in command("model.pt2", 1).err


def test_a_compiler_that_runs_out_of_memory_leaves_the_old_file(command, monkeypatch):
    """HTP says so in its log alone, and refuses the graph."""
    refuse = lambda *_: os.write(2, b"[ERROR] Exception during graph prepare stage 1. std::bad_alloc") and b""
    monkeypatch.setattr(QnnBackend, "_get_compile_func", staticmethod(lambda _: refuse))
    assert "not enough memory" in command("model.pt2", 1).err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: 1 / 0, "Failed while reading the model: division by zero. Add -v"),
        (lambda _: os._exit(0), "crashed (exit code 0)"),
        (lambda _: signal.raise_signal(signal.SIGKILL), "lack of memory"),
    ],
)
def test_other_ends_of_the_worker(command, monkeypatch, fault, message):
    monkeypatch.setattr(work, "load_model", fault)
    assert message in command("model.pt2", 1).err


@pytest.mark.parametrize(
    ("number", "handler", "message"),
    [(signal.SIGINT, signal.default_int_handler, "Interrupted"), (signal.SIGTERM, signal.SIG_DFL, "SIGTERM")],
)
def test_a_signal_stops_a_worker_that_does_not_listen(command, monkeypatch, request, number, handler, message):
    def hang(_):
        time.sleep(0.2)
        os.kill(os.getppid(), number)
        time.sleep(600)

    before = signal.signal(number, handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(work, "load_model", hang)
    assert message in command("model.pt2", 128 + number).err


@pytest.mark.parametrize("on_terminal", [True, False])
def test_stages_are_shown_only_on_a_terminal(monkeypatch, on_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: on_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    with shown_stages(verbose=False) as show:
        show("Quantizing")
        show("Quantizing", "sample 2 of 2")
        show("Serializing")
    shown = screen.getvalue()
    assert ("Quantizing: sample 2 of 2" in shown and "Serializing" in shown) if on_terminal else not shown


def without(modules, *arguments):
    """Runs `python -m etnpu` in a new interpreter that cannot import `modules`."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules})); runpy.run_module('etnpu', None, '__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["--help"], ["lower", "--help"], ["run", "--help"]])
def test_help_needs_no_torch(arguments):
    done = without(["torch", "executorch", "numpy"], *arguments)
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith("usage: etnpu")


@pytest.mark.slow
def test_without_the_arm_extra_qualcomm_works_and_arm_says_what_to_install(files, tmp_path):
    arm = ["tosa_serializer", "tosa_reference_model", "tosa", "ethosu"]
    line = ["lower", files / "model.pt2", "-o", tmp_path / "out.pte", "--verify", "--soc"]
    refused = without(arm, *line, "ethos-u85-256")
    assert refused.returncode == 2 and refused.stderr.endswith("Run `pip install 'etnpu[arm]'`.\n")
    done = without(arm, *line, "SM8650")
    assert (done.returncode, done.stderr) == (0, "") and "Matches eager PyTorch" in done.stdout
