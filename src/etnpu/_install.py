"""Applies and removes the seams of exir and of every backend whose toolchain is present."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from etnpu._compat.on_import import when_imported
from etnpu._compat.seam import Seam, SeamError, Undo, apply_all
from etnpu._errors import suggestion
from etnpu.exir import options
from etnpu.exir.speed.collector import fewer_collections

# The seams name private parts of each.
VERSIONS = {"executorch": "1.6.0", "torch": "2.15.0", "torchao": "0.18.0"}
_TABLES = "etnpu._compat.executorch_1_6"
_ARM = "executorch.backends.arm"
_QNN_ADAPTOR = "executorch.backends.qualcomm.python.PyQnnManagerAdaptor"

_lock = threading.RLock()
_undo: Undo | None = None


def install(
    *,
    fold_constants: bool | None = None,
    bfloat16_as_float16: bool | None = None,
    estimate: bool | None = None,
    convert_state: bool | None = None,
    max_delegate_ops: int | None = None,
    max_delegate_bytes: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    speedups: bool | Mapping[str, bool] | None = None,
    disabled_rules: Collection[str] | None = None,
) -> None:
    """Makes ExecuTorch's own entry points use etnpu, until `uninstall()`.

    Constants are folded unless `fold_constants` is False. An HTP partition is cut if it has more than
    `max_delegate_ops`, or more than `max_delegate_bytes` of weights. `cache_dir` keeps compiled code for later runs.
    With `bfloat16_as_float16`, HTP runs bfloat16 ops in fp16 or quantized, where nothing checks their range.
    With `estimate`, each HTP delegate keeps the compiler's estimate of its cycles, for `report`.
    State is kept in the type and the order in which the NPU reads it, unless `convert_state` is False.
    `speedups` turns all of them, or those that it names, on or off. `disabled_rules` names all the rules that
    are off, such as one for a fault that your device lacks. A second call changes only the options that it names.
    """
    global _undo
    with _lock:
        _check_versions()
        changes = {
            **_switch("fold_constants", fold_constants),
            **_switch("bfloat16_as_float16", bfloat16_as_float16),
            **_switch("estimate", estimate),
            **_switch("convert_state", convert_state),
            **_size_limit("max_delegate_ops", max_delegate_ops),
            **_size_limit("max_delegate_bytes", max_delegate_bytes),
            **_speedups(speedups),
            **_rules(disabled_rules),
            **_folder(cache_dir),
        }
        _undo = _undo or _apply()
        options.put_in_force(dataclasses.replace(options.current(), **changes))


def uninstall() -> None:
    """Restores everything that `install()` changed."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo()
            _undo = None
            options.put_in_force(options.Options())


@contextlib.contextmanager
def installed(**install_options: Any) -> Iterator[None]:
    """Installs etnpu for a block, with the options of `install`, and then leaves both as they were before."""
    with _lock:
        was_installed, before = _undo is not None, options.current()
        install(**install_options)
    try:
        yield
    finally:
        (install if was_installed else uninstall)()
        options.put_in_force(before)


def _switch(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True or False, not {value!r}. Nothing was changed.")
    return {} if value is None else {name: value}


def _size_limit(name: str, most: object) -> dict[str, Any]:
    if most is not None and (type(most) is not int or most < 1):
        raise ValueError(f"{name} must be a whole number from 1 up, not {most!r}. Nothing was changed.")
    return {} if most is None else {name: most}


def _folder(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(f"`cache_dir` cannot be {path}: {error.strerror}. Nothing was changed.") from None
    return {"cache_dir": os.path.abspath(path)}


def _speedups(wanted: object) -> dict[str, Any]:
    if wanted is None:
        return {}
    known = importlib.import_module("etnpu.backends.qualcomm.utils.speed").QNN_SPEEDUPS
    switches = dict.fromkeys(known, wanted) if isinstance(wanted, bool) else wanted
    if not isinstance(switches, Mapping) or not all(isinstance(is_on, bool) for is_on in switches.values()):
        raise TypeError(f"speedups must be True, False or a dict of those, not {wanted!r}. Nothing was changed.")
    if unknown := [name for name in switches if name not in known]:
        raise ValueError(f"There is no speed-up {unknown[0]!r}. Nothing was changed. There are: {', '.join(known)}.")
    still_off = options.current().disabled_speedups.difference(switches)
    return {"disabled_speedups": still_off.union(name for name, is_on in switches.items() if not is_on)}


def _rules(names: object) -> dict[str, Any]:
    if names is None:
        return {}
    if isinstance(names, str | Mapping) or not isinstance(names, Collection) or {*map(type, names)} - {str}:
        raise TypeError(f"disabled_rules must be a list of names, not {names!r}. Nothing was changed.")
    known: set[str] = set()
    for registry in _registries():
        known.update(registry.rules)
        if known.issuperset(names):
            return {"disabled_rules": frozenset(names)}
    unknown = min(set(names) - known)
    hint = suggestion(unknown, known)
    raise ValueError(f"There is no rule {unknown!r}. Nothing was changed. docs/operators.md lists the rules.{hint}")


def _registries() -> Iterator[Any]:
    """Arm's is last, since loading its backend takes seconds."""
    yield importlib.import_module("etnpu.backends.transforms.cpu.rules").RULES
    if _is_present(_QNN_ADAPTOR):
        yield _table("qualcomm").RULES
    if _is_present("tosa_serializer"):
        importlib.import_module(_ARM)  # First, since an installed etnpu answers this import by reading the table.
        yield _table("arm").RULES


def _check_versions() -> None:
    for package, wanted in VERSIONS.items() if _undo is None else ():
        found = importlib.metadata.version(package)
        if found.partition("+")[0] != wanted:
            raise SeamError(
                f"etnpu extends {package} {wanted}, but {found} is installed. Nothing was changed. "
                f"Run `pip install {package}=={wanted}`."
            )


def _apply() -> Undo:
    with contextlib.ExitStack() as stack:
        with fewer_collections():  # Importing ExecuTorch makes many objects that all live on.
            seams = _seams()
        if _is_present("tosa_serializer"):
            stack.callback(when_imported(_ARM, lambda: apply_all(_table("arm").SEAMS)))
        stack.callback(apply_all(seams))
        if _is_present(_QNN_ADAPTOR):
            stack.callback(when_imported(_table("qualcomm").RUNTIME, _table("qualcomm").for_the_runtime))
        return stack.pop_all().close


def _seams() -> list[Seam]:
    seams = [*_table("exir").SEAMS, *_table("pt2e").SEAMS, *_table("speed").SEAMS]
    if _is_present(_QNN_ADAPTOR):
        seams += [*_table("qualcomm").SEAMS, *_table("speed").QNN_SEAMS]
    return seams


def _table(name: str) -> Any:
    return importlib.import_module(f"{_TABLES}.{name}")


def _is_present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


if hasattr(os, "register_at_fork"):  # No child starts from a half-applied install.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
