"""Builds the C++ runner and runs a program on it."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from executorch import exir

from etnpu.exir.tests.toy import Fn
from upstream_suites.__main__ import RUNNER

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("cmake") and shutil.which("c++")), reason="needs a C++ compiler and CMake from PyPI"
)


@pytest.mark.slow
def test_the_runner_runs_good_inputs_and_refuses_bad_ones_before_writing(tmp_path):
    cmake, build = [sys.executable, "-m", "cmake"], tmp_path / "build"
    source = Path(__file__).parents[2]
    subprocess.run([*cmake, "-S", source, "-B", build, f"-DPython_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run([*cmake, "--build", build], check=True)

    x = torch.randn(2, 3)
    program = exir.to_edge(torch.export.export(Fn(lambda x: x + x), (x,))).to_executorch()
    (tmp_path / "model.pte").write_bytes(program.buffer)
    for name, data in {"good": x.numpy().tobytes(), "short": bytes(20), "long": bytes(28)}.items():
        (tmp_path / name).write_bytes(data)

    def run(*lines):
        (tmp_path / "input_list.txt").write_text("\n".join(lines))
        return subprocess.run([build / RUNNER], cwd=tmp_path, capture_output=True, text=True)

    for line, message in {
        "short": "has 20 bytes, but input 0 takes 24",
        "long": "has 28 bytes, but input 0 takes 24",
        "absent": "cannot read",
        "good good": "names 2 files, but the method takes 1",
    }.items():
        result = run("good", line)
        assert (result.returncode, message in result.stderr, (tmp_path / "outputs").exists()) == (1, True, False)
    assert run("good").returncode == 0
    assert numpy.fromfile(tmp_path / "outputs/output_0_0.raw", numpy.float32).tolist() == (x + x).flatten().tolist()
