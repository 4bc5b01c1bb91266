"""`etnpu run` and `pytest --etnpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from executorch.exir.program import _program

import etnpu
from etnpu import _install
from etnpu._cli.main import main

IS_INSTALLED = "(s:=__import__('sys')).modules['executorch.exir.program._program'].lift_constant_tensor_pass!=s.stock"
SCRIPT = f"""
import json, sys
import neighbour
print(json.dumps([__name__, sys.argv, {IS_INSTALLED}]))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["etnpu"])
    monkeypatch.setattr(sys, "path", ["etnpu's own folder", *sys.path])
    monkeypatch.setattr(sys, "stock", _program.lift_constant_tensor_pass, raising=False)
    Path("app").mkdir()
    for name, text in {"app/train.py": SCRIPT, "app/neighbour.py": "", "app/__main__.py": SCRIPT}.items():
        Path(name).write_text(text)
    yield
    etnpu.uninstall()
    for name in ("neighbour", "app", "app.conftest", "test_suite"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("folder", "start", "name"),
    [(".", ["app/train.py"], "train.py"), (".", ["app"], "app"), ("app", ["-m", "train"], "train.py")],
)
def test_run_passes_on_arguments_and_the_exit_code(capsys, monkeypatch, folder, start, name):
    monkeypatch.chdir(folder)
    arguments = ["--help", "-m", "two words", "--", "-v"]
    with pytest.raises(SystemExit) as stopped:
        main(["run", *start, *arguments])
    module, argv, installed = json.loads(capsys.readouterr().out)
    assert (stopped.value.code, module, installed) == (7, "__main__", True)
    assert (os.path.basename(argv[0]), argv[1:]) == (name, arguments)


def test_a_script_keeps_its_own_errors():
    Path("quiet.py").write_text("")
    Path("broken.py").write_text("open('absent')")
    assert main(["run", "quiet.py"]) == 0
    with pytest.raises(FileNotFoundError):
        main(["run", "broken.py"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "Cannot read the script absent.py"),
        (["model.pt2"], "use `etnpu lower`"),
        (["-m", "absent"], "no module 'absent'"),
        (["-mabsent.inner"], "Cannot run the module 'absent.inner'"),
        (["-x", "app"], "no option -x"),
    ],
)
def test_run_refuses_bad_input(capsys, arguments, message):
    Path("model.pt2").write_bytes(b"PK\3\4\0\0")
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def suite(test):
    Path("pytest.ini").touch()
    Path("test_suite.py").write_text(test)
    return ["-p", "etnpu.pytest_plugin", "-p", "no:cacheprovider", "--import-mode=importlib", "test_suite.py"]


def test_the_flag_installs_before_conftests_load_and_uninstalls_at_the_end(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("app/conftest.py").write_text(f"assert {IS_INSTALLED}")
    arguments = [*suite(f"def test(): assert {IS_INSTALLED}"), "app"]
    assert pytest.main(["--etnpu", *arguments]) == pytest.ExitCode.OK
    assert _program.lift_constant_tensor_pass is sys.stock


def test_the_flag_lets_executorchs_suite_find_its_qnn_flows(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    source = "from executorch.backends.test.suite.flow import _load_qnn\nflows = _load_qnn()\ndef test(): assert flows"
    assert pytest.main(["--etnpu", *suite(source)]) == pytest.ExitCode.OK


def test_without_the_flag_nothing_is_imported(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    loaded = "{name for name in sys.modules if name.startswith(('torch', 'executorch', 'etnpu'))}"
    arguments = suite(f"import sys\ndef test(): assert {loaded} == {{'etnpu', 'etnpu.pytest_plugin'}}")
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_another_executorch_is_refused_in_a_line(monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setitem(_install.VERSIONS, "executorch", "9.9.9")
    assert main(["run", "app"]) == 1
    assert pytest.main(["--etnpu", *suite("")]) == pytest.ExitCode.USAGE_ERROR
    assert capsys.readouterr().err.count("etnpu extends executorch 9.9.9") == 2
