"""Runs a .pte on a phone, through ExecuTorch's `SimpleADB` and `qnn_executor_runner`."""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._errors import InputError
from etnpu.backends.qualcomm.utils import sdk
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.runtime import Loaded, RunError, Site, laid_out
from etnpu.exir.graph.op import is_static
from etnpu.exir.graph.stored import user_inputs, user_results
from etnpu.exir.state.buffers import is_stateful

_FOLDER = "/data/local/tmp/etnpu-"
_TIME_FILE = "time.txt"
_SIGNALS = {"Segmentation fault": 11, "Aborted": 6, "Bus error": 7, "Illegal instruction": 4, "Killed": 9}
_DIED = re.compile("|".join(_SIGNALS))
_TOO_OLD = re.compile(r"newer context binary|(context|blob|binary).{0,40}version|version.{0,40}mismatch", re.IGNORECASE)
_LINES_SHOWN = 4
_ADB_SECONDS = 30


@contextlib.contextmanager
def connected(serial: str, build_folder: Path, sdk_root: Path | None, soc: str) -> Iterator[Site]:
    """Leaves nothing on the device."""
    try:
        state = _adb(serial, "get-state")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"`device` needs adb, from Android's platform tools, on the PATH: {error}.") from None
    if state.returncode or state.stdout.strip() != "device":
        said = " ".join((state.stderr or state.stdout).split())
        raise InputError(f"The device {serial} cannot be reached ({said}). `adb devices` lists those that can.")
    with tempfile.TemporaryDirectory() as scratch:
        phone = _Phone(serial, build_folder, sdk_root, soc, Path(scratch))
        try:
            phone.install()
            yield phone
        finally:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                _adb(serial, "shell", f"rm -rf {phone.workspace}")


def _adb(serial: str, *words: str) -> subprocess.CompletedProcess[str]:
    command = ["adb", "-s", serial, *words]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ADB_SECONDS, check=False)


class _Phone:
    runs_a_mix = False  # The runner takes one method and one shape, and its state ends with its process.

    def __init__(self, serial: str, build_folder: Path, sdk_root: Path | None, soc: str, scratch: Path) -> None:
        sdk.ensure_sdk()
        try:
            self._utils = importlib.import_module("executorch.backends.qualcomm.export_utils")
        except ImportError as error:
            raise InputError(f"ExecuTorch's adb helper needs {error.name}. Run: pip install 'etnpu[device]'") from None
        self._config = self._utils.QnnConfig(soc, str(build_folder), device=serial)
        self._sdk_root, self._scratch, self._pushed = sdk_root, scratch, b""
        self.name: str | None = f"the device {serial}"
        self.workspace = _FOLDER + secrets.token_hex(4)
        self.milliseconds: Mapping[str, Sequence[float]] = collections.defaultdict(list)

    def install(self) -> None:
        helper = self._helper([])
        needed = [f"{helper.build_path}/{helper.runner}", *helper.backend_library_paths[self._config.backend]]
        if missing := [path for path in needed if not Path(path).is_file()]:
            raise InputError(
                f"`device` needs {missing[0]}, which does not exist. Build ExecuTorch's QNN backend for Android, and "
                "set QNN_SDK_ROOT to Qualcomm's whole SDK."
            )
        with self._talking():
            helper.push()

    def load(self, pte: bytes, methods: Sequence[str] = ("forward",)) -> Loaded:
        return _OnThePhone(self, pte, sorted(methods))

    def run(self, pte: bytes, index: int, calls: list[list[Any]], shapes: dict[str, Any]) -> Path:
        """Returns the folder of the outputs."""
        (model := self._scratch / "model.pte").write_bytes(pte)
        helper = self._helper([] if pte is self._pushed else [str(model)], **shapes)
        helper.extra_cmds = f" --performance_output_path {helper.output_folder}/{_TIME_FILE}"
        ends: list[subprocess.CompletedProcess[str]] = []
        with self._talking(ends):
            helper.push(calls, init_env=False)
            self._pushed, helper.pte_path = pte, [str(model)]
            helper.execute(method_index=index, output_callback=ends.append)
            helper.pull(results := tempfile.mkdtemp(dir=self._scratch))
        return Path(results, Path(helper.output_folder).name)

    def _helper(self, files: list[str], **shapes: Any) -> Any:
        helper = self._utils.SimpleADB(self._config, files, self.workspace, error_only=True, **shapes)
        for paths in helper.backend_library_paths.values() if self._sdk_root else ():
            paths[:] = [path.replace(helper.qnn_sdk, str(self._sdk_root), 1) for path in paths]
        return helper

    @contextlib.contextmanager
    def _talking(self, ends: Sequence[subprocess.CompletedProcess[str]] = ()) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            log = "".join(each.stdout for each in ends if each.returncode)
            if died := _DIED.search(log):
                raise Crash(-_SIGNALS[died[0]]) from None
            if _TOO_OLD.search(log):
                why = f"its QNN libraries are too old. The file needs QNN {sdk.version()} or a newer one."
            else:
                why = " ".join(log.strip().splitlines()[-_LINES_SHOWN:]) or f"{error}. Is it still connected?"
            raise RunError(f"The program did not run on {self.name}: {why}") from None


class _OnThePhone:
    """A method with state gets its earlier calls again, since each run is a process of its own."""

    def __init__(self, phone: _Phone, pte: bytes, methods: list[str]) -> None:
        self._phone, self._pte, self._methods = phone, pte, methods
        self._earlier: list[list[Any]] = []

    def run(self, program: ExportedProgram, inputs: Sequence[Any], method: str = "forward") -> list[Any]:
        slots = [slot.meta.get("val") for slot in user_inputs(program)]
        calls = [*self._earlier, list(map(_as_raw, map(laid_out, inputs, slots)))]
        self._earlier = calls if is_stateful(program) else []
        wanted, shapes = _results(program, inputs), {}
        if not all(is_static(slot) for slot in slots if isinstance(slot, torch.Tensor)):
            sizes = ([getattr(each, "shape", ()) for each in values] for values in (inputs, wanted))
            shapes = dict(zip(("expected_input_shape", "expected_output_shape"), sizes))
        folder = self._phone.run(self._pte, self._methods.index(method), calls, shapes)
        cast(list, self._phone.milliseconds[method]).append(float((folder / _TIME_FILE).read_text()))
        return [_read(folder / f"output_{len(calls) - 1}_{at}.raw", like) for at, like in enumerate(wanted)]


def _results(program: ExportedProgram, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Empty tensors like those that the runtime returns."""
    pairs = (
        zip(slot.meta["val"].shape, x.shape) for slot, x in zip(user_inputs(program), inputs) if torch.is_tensor(x)
    )
    known = {size.node.expr: given for size, given in itertools.chain(*pairs) if isinstance(size, torch.SymInt)}
    values: list[Any] = [node.meta.get("val") if isinstance(node, Node) else node for node in user_results(program)]
    try:
        shapes = [[n if isinstance(n, int) else int(n.node.expr.subs(known)) for n in each.shape] for each in values]
    except (AttributeError, TypeError):
        raise InputError(
            "ExecuTorch's runner returns only tensors whose sizes follow from the inputs' sizes."
        ) from None
    return [torch.empty_permuted(shape, each.dim_order(), dtype=each.dtype) for shape, each in zip(shapes, values)]


def _as_raw(value: Any) -> Any:
    return value.permute(value.dim_order()).reshape(-1).view(torch.uint8) if isinstance(value, torch.Tensor) else value


def _read(path: Path, like: torch.Tensor) -> torch.Tensor:
    if not path.is_file() or path.stat().st_size != like.nbytes:
        raise RunError(f"The device gave no whole {path.name}. Is it still connected, and is its storage full?")
    _as_raw(like).copy_(torch.from_numpy(np.fromfile(path, np.uint8)))
    return like
