import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from etnpu.backends.qualcomm.tests.harness import lower
from etnpu.backends.qualcomm.utils import sdk

INSTALL_FIRST = """
import sys, etnpu
assert "torch" not in sys.modules
etnpu.install()
import os, torch
from etnpu.backends.qualcomm.tests.harness import check
check(torch.nn.Linear(4, 4), (torch.randn(2, 4),), whole=True, plain=True)
print("root:", os.environ["QNN_SDK_ROOT"])
"""

WITHOUT_SDK = """
import sys
sys.modules["onnxruntime_qnn"] = None
import etnpu, torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
etnpu.install()
program = torch.export.export(torch.nn.Linear(4, 4), (torch.randn(2, 4),))
exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
print("lowered")
from etnpu.backends.qualcomm.tests.harness import lower
lower(torch.nn.Linear(4, 4), (torch.randn(2, 4),))
"""


def start(script):
    environment = {k: v for k, v in os.environ.items() if k not in ("QNN_SDK_ROOT", "LD_LIBRARY_PATH")}
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_a_users_root_wins(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    sdk.ensure_sdk()
    assert os.environ["QNN_SDK_ROOT"] == str(tmp_path)


def test_a_parents_packaged_root_is_not_taken_for_a_users(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "etnpu-qnn-parent"))
    sdk.ensure_sdk()
    assert Path(os.environ["QNN_SDK_ROOT"], "lib", "x86_64-linux-clang", "libQnnHtp.so").exists()


@pytest.mark.slow
def test_processes_that_start_together_need_no_set_up_and_leave_nothing():
    for process in [start(INSTALL_FIRST), start(INSTALL_FIRST)]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
        root = next(line.removeprefix("root: ") for line in output.splitlines() if line.startswith("root: "))
        assert not Path(root).exists()


@pytest.mark.slow
def test_without_an_sdk_other_backends_work_and_qnn_says_what_to_install():
    output = start(WITHOUT_SDK).communicate()[0]
    assert "lowered" in output.splitlines()
    assert "pip install onnxruntime-qnn" in output.splitlines()[-1]


def test_a_wheel_without_the_libraries_is_no_sdk(monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr(sdk, "_LIBRARIES", ("libQnnMissing.so",))
    with pytest.raises(RuntimeError, match="QNN_SDK_ROOT"):
        sdk.ensure_sdk()
    assert "QNN_SDK_ROOT" not in os.environ


@pytest.mark.parametrize("chosen", ["on_the_path", "root"])
def test_the_library_path_wins_over_a_root_which_needs_no_library_path(monkeypatch, tmp_path, chosen):
    folders = {name: tmp_path / name / "lib" / "x86_64-linux-clang" for name in ("on_the_path", "root")}
    for folder in folders.values():
        folder.mkdir(parents=True)
        (folder / "libQnnHtp.so").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{folders['on_the_path'] if chosen == 'on_the_path' else ''}")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "root"))
    with pytest.raises(RuntimeError, match=f"{folders[chosen]}/libQnnHtp.so cannot be loaded"):
        sdk.ensure_sdk()


@pytest.mark.slow
def test_a_saved_file_loads_quietly_in_a_new_process(installed, tmp_path):
    lower(torch.nn.Linear(4, 4), (torch.ones(1, 4),)).to_executorch().save(str(tmp_path / "m.pte"))
    load = (
        f"from executorch.runtime import Runtime; Runtime.get().load_program('{tmp_path}/m.pte').load_method('forward')"
    )
    process = start(f"import etnpu; etnpu.install(); {load}")
    assert "LIBNATIVE" not in process.communicate()[0] and process.returncode == 0


def test_another_version_gets_one_warning(recwarn):
    for version in (sdk.version(), "2.5.0", "2.5.0"):
        sdk.warn_once_unless_measured(version)
    assert [str(each.message)[:17] for each in recwarn] == ["This is QNN 2.5.0"]
