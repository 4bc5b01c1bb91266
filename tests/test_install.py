import importlib.metadata
import subprocess
import sys

import pytest

import etnpu
from etnpu import _install
from etnpu._compat.seam import EntrySeam, Seam, SeamError, becomes
from etnpu.exir import options
from etnpu.exir.speed.scope import AVAILABLE, sped_up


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


@pytest.mark.parametrize("package", ["executorch", "torch", "torchao"])
def test_another_version_is_refused_with_both_versions(stock, monkeypatch, package):
    monkeypatch.setattr(importlib.metadata, "version", {**_install.VERSIONS, package: "9.9.0"}.get)
    with pytest.raises(SeamError, match=rf"{package} {_install.VERSIONS[package]}, but 9\.9\.0"):
        etnpu.install()
    assert attributes() == stock


def test_a_missing_target_of_a_speedup_is_found_at_install(stock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("torch.fx.passes.utils.fuser_utils.validate_partition")
        with pytest.raises(SeamError, match="validate_partition"):
            etnpu.install()
    assert attributes() == stock


def changed_attributes(*tables):
    seams = [seam for table in tables for seam in _install._table(table).SEAMS]
    return [seam.target for seam in seams if not isinstance(seam, EntrySeam)]


@pytest.mark.parametrize(
    ("tables", "budget"), [(["exir", "speed"], 9), (["arm"], 8), (["exir", "pt2e", "speed", "arm", "qualcomm"], 40)]
)
def test_few_attributes_change_and_each_once(tables, budget):
    targets = changed_attributes(*tables)
    assert len(set(targets)) == len(targets) <= budget


@pytest.mark.slow
def test_arm_is_loaded_and_extended_only_when_it_is_imported():
    code = """
import sys, etnpu
etnpu.install()
assert not [name for name in sys.modules if ".backends.arm" in name or name.startswith("ethosu")]
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
assert TOSAPartitioner._tag_module.__module__.startswith("etnpu.")
etnpu.uninstall()
assert TOSAPartitioner._tag_module.__module__.startswith("executorch.")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_only_a_name_of_arms_rules_loads_its_backend():
    code = """
import sys, etnpu
etnpu.install(disabled_rules=["tall_silu", "running_product", "cpu_narrow_index"])
assert not [name for name in sys.modules if ".backends.arm" in name]
etnpu.install(disabled_rules=["quantized_negation"])
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
assert TOSAPartitioner._tag_module.__module__.startswith("etnpu.")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        (["erf", "tall_selu"], ValueError, "no rule 'tall_selu'.* Did you mean tall_silu"),
        ("erf", TypeError, "a list of names"),
        ({"erf": False}, TypeError, "a list of names"),
        ([None], TypeError, "a list of names"),
    ],
)
def test_a_wrong_name_of_a_rule_changes_nothing(stock, names, error, words):
    with pytest.raises(error, match=words):
        etnpu.install(disabled_rules=names, fold_constants=False)
    assert options.current() == options.Options()


def test_options_add_up_and_a_block_restores_them(stock):
    etnpu.install(max_delegate_ops=7, speedups={"deferred_code": False})
    etnpu.install(fold_constants=False)
    wanted = options.Options(fold_constants=False, max_delegate_ops=7, disabled_speedups=frozenset({"deferred_code"}))
    assert options.current() == wanted
    with etnpu.installed(speedups=True, max_delegate_ops=8):
        assert (options.current().disabled_speedups, options.current().max_delegate_ops) == (set(), 8)
    assert options.current() == wanted
    etnpu.uninstall()
    assert options.current() == options.Options()


def test_without_speedups_a_lowering_patches_nothing_more(stock):
    etnpu.install()
    outside, inside = attributes(), sped_up(list(AVAILABLE))(attributes)
    assert inside() != outside
    etnpu.install(speedups=False)
    assert inside() == outside


@pytest.mark.parametrize(
    "option",
    [
        {"max_delegate_ops": 0},
        {"max_delegate_ops": True},
        {"speedups": {"warp": False}},
        {"speedups": ["deferred_code"]},
        {"fold_constants": "no"},
    ],
)
def test_a_bad_option_changes_nothing(stock, option):
    with pytest.raises((TypeError, ValueError), match="Nothing was changed"):
        etnpu.install(**option)
    assert attributes() == stock
