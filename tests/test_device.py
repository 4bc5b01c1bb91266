"""The check on a phone, against the runner of `make runner` behind a stand-in for adb."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import etnpu

ROOT, RUNNER = Path(__file__).parents[1], "examples/qualcomm/executor_runner/qnn_executor_runner"
ADB = """#!/bin/bash
# The phone's files are in $PHONE. Its runner finds the emulator, in place of the libraries that were pushed.
[ "$2" = good ] || { echo "adb: device '$2' not found" >&2; exit 1; }
words=("${@:4}") && words=("${words[@]//\\/data\\/local\\/tmp/$PHONE}")
case $3 in
    get-state) echo device ;;
    push | pull) cp -r "${words[@]}" ;;
    shell)
        if [[ $FAULT && ${words[*]} == *--model_path* ]]; then echo "$FAULT"; exit 1; fi
        bash -c "$(sed "s#LD_LIBRARY_PATH=[^ ]*#LD_LIBRARY_PATH=$EMULATOR#" <<< "${words[*]}")" ;;
esac
"""
LIBRARIES = [
    *(f"lib/aarch64-android/libQnn{name}.so" for name in ("Htp", "HtpV75Stub", "HtpPrepare", "System")),
    "lib/hexagon-v75/unsigned/libQnnHtpV75Skel.so",
    "backends/qualcomm/libqnn_executorch_backend.so",
]
MODEL, X = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(2, 8)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder, cmake = tmp_path_factory.mktemp("build"), [sys.executable, "-m", "cmake"]
    subprocess.run([*cmake, "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run([*cmake, "--build", folder], check=True)
    return folder


@pytest.fixture
def device(build, tmp_path, monkeypatch):
    for path in (tmp_path / name for name in (*LIBRARIES, RUNNER, "bin/adb", "phone/other")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o755)
    (tmp_path / "bin/adb").write_text(ADB)
    (tmp_path / RUNNER).write_bytes((build / RUNNER).read_bytes())
    emulator = Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent
    for name, value in {"PHONE": tmp_path / "phone", "EMULATOR": emulator}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), os.pathsep)
    yield etnpu.Device("good", tmp_path, tmp_path)
    assert os.listdir(tmp_path / "phone") == ["other"]


def test_the_check_runs_there_and_is_timed(device):
    result = etnpu.lower(MODEL, (X,), soc="SM8650", device=device)
    assert "on the device good" in str(result) and result.report.measured[0].milliseconds > 0
    assert 0 < result.verification.error < 0.01
    assert not etnpu.verify(result.edge, nn.Linear(8, 8), (X,), device=device)


def test_a_missing_device_is_named(device):
    with pytest.raises(etnpu.InputError, match="device 'gone' not found"):
        etnpu.lower(MODEL, (X,), soc="SM8650", device=etnpu.Device("gone", device.build_folder))


def test_an_old_qnn_is_named(device, monkeypatch):
    monkeypatch.setenv("FAULT", "<E> Using newer context binary on old SDK")
    with pytest.raises(RuntimeError, match=r"too old. The file needs QNN 2\.51"):
        etnpu.lower(MODEL, (X,), soc="SM8650", device=device)


def test_a_run_that_dies_is_no_pass(device, monkeypatch):
    monkeypatch.setenv("FAULT", "Segmentation fault")
    with pytest.raises(etnpu.CheckError, match="no result on the device good"):
        etnpu.lower(MODEL, (X,), soc="SM8650", device=device, mend=False)


def test_the_tutorials_cpp_runs(build, tmp_path):
    source = (ROOT / "examples/app/classify.cpp").read_text()
    assert source in (ROOT / "docs/tutorial.md").read_text()
    model = nn.Sequential(nn.AvgPool2d(112), nn.Flatten(), nn.Linear(12, 5)).eval()
    image = torch.randn(1, 3, 2, 2).repeat_interleave(112, 2).repeat_interleave(112, 3)
    etnpu.lower(model, (image,), soc="SM8650", verify=False).save(tmp_path / "model.pte")
    image.numpy().tofile(tmp_path / "image.raw")
    libraries = {"LD_LIBRARY_PATH": str(Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent)}
    done = subprocess.run(
        [build / "classify"], cwd=tmp_path, env=os.environ | libraries, capture_output=True, text=True
    )
    assert f"class {model(image).argmax()}\n" in done.stdout
