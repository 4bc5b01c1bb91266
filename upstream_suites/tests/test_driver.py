"""The driver's bookkeeping and forking, on a toy suite."""

import subprocess
import sys
from pathlib import Path

import pytest

from upstream_suites.__main__ import RUNNER, parse, select, suite_flags
from upstream_suites.differences import Expected, load_expected, summarize
from upstream_suites.journal import Journal, Result

TOY_SUITE = """
import os, time, unittest, pytest

class Toy(unittest.TestCase):
    def test_dies(self):
        os._exit(3)

    def test_hangs(self):
        time.sleep(600)

    def test_fails_once(self):
        for i in range(3):
            with self.subTest(i=i):
                self.assertNotEqual(i, 1)

    def test_raises_another_error(self):
        with pytest.raises(Exception, check=lambda error: False):
            raise KeyError("the real cause")

    def test_wraps_its_error(self):
        raise RuntimeError("Test failure.") from KeyError("the real cause")

    def test_passes(self):
        pass
"""
RUN_TOY_SUITE = """
import pathlib, sys, pytest
from upstream_suites.forking import ForkEachTest
from upstream_suites.journal import Journal

folder = pathlib.Path(sys.argv[1])
plugin = ForkEachTest(Journal(folder, "toy", "stock"), list, timeout=5)
pytest.main([str(folder / "test_toy.py"), "--disable-plugin-autoload", "--capture=no"], plugins=[plugin])
"""


def record(folder, side, **errors):
    journal = Journal(folder, "rework", side)
    journal.start(list("abcd"))
    for test, error in errors.items():
        journal.append(Result(test, "failed", {"": error}) if error else Result(test, "passed"))
    return journal


@pytest.mark.slow
def test_a_crash_or_a_hang_is_one_result(tmp_path):
    (tmp_path / "test_toy.py").write_text(TOY_SUITE)
    subprocess.run([sys.executable, "-c", RUN_TOY_SUITE, tmp_path], cwd=Path(__file__).parents[2], check=True)
    results = Journal(tmp_path, "toy", "stock").read()
    assert {test: (result.outcome, list(result.failures)) for test, result in results.items()} == {
        "Toy::test_dies": ("crashed", [""]),
        "Toy::test_hangs": ("timed out", [""]),
        "Toy::test_fails_once": ("failed", ["subtest 2"]),
        "Toy::test_raises_another_error": ("failed", [""]),
        "Toy::test_wraps_its_error": ("failed", [""]),
        "Toy::test_passes": ("passed", []),
    }
    for test in ("Toy::test_raises_another_error", "Toy::test_wraps_its_error"):
        assert "the real cause" in results[test].failures[""]


def test_a_line_that_was_cut_short_loses_only_its_own_test(tmp_path):
    journal = record(tmp_path, "stock", a="", b="")
    file = journal.folder / "results.jsonl"
    file.write_text(file.read_text()[:-5])
    journal.append(Result("c", "passed"))
    assert list(journal.read()) == ["a", "c"]


@pytest.mark.parametrize(
    ("side", "flags", "wanted"),
    [
        ("etnpu", [], "d"),
        ("etnpu", ["--again=failures"], "bcd"),
        ("etnpu", ["--again=differences"], "bd"),
        ("etnpu", ["--again=all", "--match=a|d"], "ad"),
        ("stock", [], "cad"),
        ("stock", ["--quick"], "c"),
    ],
)
def test_a_second_run_resumes_the_first(tmp_path, side, flags, wanted):
    record(tmp_path, "etnpu", a="", b="wrong", c="wrong")
    record(tmp_path, "stock", b="")
    options = parse(["--summary", f"--results={tmp_path}", *flags])
    assert select(options, "rework", side, list("abcd")) == list(wanted)


def test_only_the_listed_error_of_a_listed_test_is_excused(tmp_path):
    record(tmp_path, "etnpu", a="DID NOT RAISE", b="mismatch", c="both fail", d="stock did not run")
    record(tmp_path, "stock", a="", b="", c="both fail")
    lines, unexplained = summarize(tmp_path, "rework", [Expected(["*"], "DID NOT RAISE", "asserts an abort")])
    verdicts = {tuple(line.split()[:2]) for line in lines[3:]}
    assert (verdicts, unexplained) == ({("expected", "a:"), ("UNEXPECTED", "b:"), ("UNDECIDED", "d:")}, 2)


@pytest.mark.parametrize("test", ["test_bitwise_or_numeric[fp]", "test_adaptive_avg_pool_1d_unsupported_io_shape[8a]"])
def test_the_list_excuses_no_other_attribute_error(test):
    suffix = ", then AssertionError: check partial(_check, 'exir/program') did not return True" * ("pool" in test)
    for owner, is_excused in [("ExceptionInfo", True), ("NoneType", False)]:
        error = f"AttributeError: '{owner}' object has no attribute 'assert_close'{suffix}"
        assert any(entry.covers(test, [error]) for entry in load_expected("rework")) == is_excused


def test_device_flags_pass_through_untouched_or_not_at_all():
    flags = ["--device", "serial", "--build_folder", "build-android", "--soc_model", "SM8750"]
    assert suite_flags(flags) == (flags, None)
    with pytest.raises(ValueError, match="a device run needs"):
        suite_flags(flags[:2])


def test_the_emulator_needs_the_runner(tmp_path):
    with pytest.raises(ValueError, match="make runner"):
        suite_flags([f"--build_folder={tmp_path}"])
    (tmp_path / RUNNER).parent.mkdir(parents=True)
    (tmp_path / RUNNER).touch()
    assert "--enable_x86_64" in suite_flags([f"--build_folder={tmp_path}"])[0]
