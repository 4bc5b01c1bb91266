"""`etnpu run`: what `python script.py` and `python -m module` do, with etnpu installed."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys

import etnpu
from etnpu._cli.errors import CommandError, Exit

_USAGE = "Use `etnpu run SCRIPT [ARG ...]` or `etnpu run -m MODULE [ARG ...]`."


def run(arguments: list[str]) -> None:
    match arguments:
        case ["-m", module, *rest]:
            _run_module(module, rest)
        case [] | ["-m"] | ["--"]:
            raise CommandError(f"There is nothing to run. {_USAGE}")
        case [joined, *rest] if joined.startswith("-m"):
            _run_module(joined[2:], rest)
        case ["--", script, *rest]:
            _run_script(script, rest)
        case [script, *rest] if not script.startswith("-"):
            _run_script(script, rest)
        case _:
            raise CommandError(f"`etnpu run` has no option {arguments[0]}. {_USAGE}")


def _run_script(script: str, arguments: list[str]) -> None:
    path = os.path.join(script, "__main__.py") if os.path.isdir(script) else script
    try:
        with open(path, "rb") as file:
            start = file.read(1024) if file.seekable() else b""
    except OSError as error:
        raise CommandError(f"Cannot read the script {path}: {error.strerror}.") from None
    if b"\0" in start and not script.endswith((".pyc", ".pyz", ".zip")):
        raise CommandError(f"{script} is not a Python script. To lower a .pt2, use `etnpu lower`.")
    _start([script, *arguments], os.path.dirname(os.path.realpath(path)))
    runpy.run_path(script, run_name="__main__")


def _run_module(module: str, arguments: list[str]) -> None:
    _start(["-m", *arguments], os.getcwd())
    try:
        spec = importlib.util.find_spec(module)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{module}.__main__")
    except (ModuleNotFoundError, ValueError) as error:
        raise CommandError(f"Cannot run the module '{module}': {error}.") from None
    if spec is None:
        raise CommandError(f"There is no module '{module}' that can be run.")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _start(argv: list[str], first_on_path: str) -> None:
    from etnpu._compat.seam import SeamError

    try:
        etnpu.install()
    except SeamError as error:
        raise CommandError(str(error), Exit.FAILED) from None
    sys.argv[:] = argv
    if not sys.flags.safe_path:  # Otherwise Python put nothing there for etnpu, and would not for the script.
        sys.path[0] = first_on_path
