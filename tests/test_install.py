import importlib.metadata
import sys

import pytest

import etnpu
from etnpu import _install
from etnpu._compat.seam import Seam, SeamError, becomes


def attributes():
    """Every attribute of ExecuTorch's modules and classes, and every entry of its tables, by identity."""
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("executorch.") else ():
            found[name, key] = id(value)
            if not key.startswith("__"):
                inner = vars(value) if isinstance(value, type) else value if type(value) is dict else {}
                found |= {(name, key, entry): id(item) for entry, item in inner.items()}
    return found


@pytest.fixture
def stock():
    _install._seams()  # Imports the modules that have seams.
    with etnpu.installed():
        pass
    yield attributes()
    etnpu.uninstall()


def test_a_second_install_changes_nothing_and_one_uninstall_restores_all(stock):
    etnpu.install()
    changed = attributes()
    etnpu.install()
    assert attributes() == changed != stock
    etnpu.uninstall()
    assert attributes() == stock


def test_a_block_restores_stock_after_an_exception(stock):
    with pytest.raises(KeyError), etnpu.installed():
        raise KeyError
    assert attributes() == stock


def test_a_block_leaves_an_earlier_install_in_place(stock):
    etnpu.install()
    changed = attributes()
    with etnpu.installed():
        pass
    assert attributes() == changed


def test_one_missing_seam_changes_nothing(stock, monkeypatch):
    seams = [*_install._seams(), Seam("executorch.exir:gone", becomes(None))]
    monkeypatch.setattr(_install, "_seams", lambda: seams)
    with pytest.raises(SeamError, match=r"executorch\.exir:gone"):
        etnpu.install()
    assert attributes() == stock


def test_another_executorch_is_refused_with_both_versions(stock, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.7.0")
    with pytest.raises(SeamError, match=r"1\.6\.0.*1\.7\.0"):
        etnpu.install()
    assert attributes() == stock
