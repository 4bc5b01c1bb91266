import os
import sys

import pytest
import torch

from conformance.__main__ import main
from conformance.judge import Case, judge
from conformance.modes import MODES
from conformance.sweep import Runner
from conformance.targets import TARGETS, Cpu
from etnpu.exir.tests.toy import Fn
from upstream_suites.forking import run_in_fork
from upstream_suites.journal import Result


def case(f):
    return Case(Fn(f), [(torch.randn(3, 3),)])


@pytest.mark.one_in(3)
@pytest.mark.parametrize("spoil", [lambda y: y * 1.01, torch.Tensor.double, torch.Tensor.flatten])
def test_a_wrong_value_type_or_shape_is_wrong(spoil):
    class Spoiled(Cpu):
        def run(self, edge, calls):
            return [list(map(spoil, outputs)) for outputs in Cpu.run(edge, calls)]

    assert judge(case(torch.tanh), Spoiled(), MODES["fp32"])[0] == "wrong"


@pytest.mark.parametrize(("f", "outcome"), [(torch.tanh, "cpu"), (lambda x: torch.linalg.eig(x)[0].real, "refused")])
def test_outcomes(f, outcome):
    assert judge(case(f), TARGETS["CPU"], MODES["fp32"])[0] == outcome


def test_a_case_that_kills_its_process_is_one_result(tmp_path):
    result = Runner(TARGETS["CPU"], 60).run("dies", lambda: os._exit(7), MODES["fp32"], tmp_path / "log")
    assert (result.outcome, result.failures) == ("crashed", {"": "exit code 7"})


def test_a_pattern_that_matches_nothing_is_an_error(capsys):
    with pytest.raises(SystemExit):
        main(["programs", "3:int4"])
    assert "fp16, 16a8w" in capsys.readouterr().err


def sweep(tmp_path, *options):
    """In a fork, since a sweep changes its process's settings."""

    def work():
        sys.stdout = sys.__stdout__  # not pytest's
        return Result("", str(main([*options, "--results", str(tmp_path)])))

    status, printed = run_in_fork("", work, tmp_path / "log", 600).outcome, (tmp_path / "log").read_text()
    assert status == "0", printed
    return printed


@pytest.mark.slow
def test_a_sweep_resumes(tmp_path):
    assert "1/1 " in sweep(tmp_path, "programs", "--count", "1", "--target", "CPU")
    resumed = sweep(tmp_path, "programs", "--count", "2", "--target", "CPU")
    assert "1/1 " in resumed and "2 cases: " in resumed


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("target", "count"), [("SM8650", 9), ("TOSA", 4)])
def test_a_slice_of_the_programs_is_right(tmp_path, target, count):
    assert f"{count} cases: " in sweep(tmp_path, "programs", "--count", str(count), "--target", target, "--seed", "4")
