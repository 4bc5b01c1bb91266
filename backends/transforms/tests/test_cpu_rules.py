"""Each sample runs on ExecuTorch's runtime, with its rule and without."""

import dataclasses
import os

import pytest
import torch
from executorch import exir
from executorch.runtime import Runtime

from etnpu.backends.transforms.cpu.mend import mend_cpu_ops
from etnpu.backends.transforms.cpu.rules import RULES
from etnpu.backends.transforms.rewrite.rule import Registry
from etnpu.backends.transforms.rewrite.samples import sample
from etnpu.backends.transforms.rewrite.why import STOCK_BUG, Symptom
from etnpu.backends.transforms.tests.faults import Bench, shows_its_fault, trial
from etnpu.exir.backend.apart import Crash
from etnpu.exir.options import Options
from etnpu.exir.passes.repair import NoKernelError

REMAINDER = RULES.rules["cpu_integer_remainder"]


class Kernels(Bench):
    def lower(self, sample, mode, model, inputs, off):
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.to_edge(torch.export.export(model, inputs), compile_config=config)
        mend_cpu_ops(edge.exported_program(), Options(disabled_rules=frozenset(off)))
        return edge.to_executorch().buffer

    def run(self, program, inputs):
        loaded = Runtime.get().load_program(program)
        return [each.clone() for each in loaded.load_method("forward").execute(inputs)]

    def tolerance(self, sample, mode):
        return 1e-6


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("rule", "sample"),
    [pytest.param(rule, each, id=rule.name) for rule in RULES.rules.values() for each in rule.samples],
)
def test_a_sample_is_right_or_refused_only_with_its_rule(rule, sample):
    if rule.fix:
        assert not trial(rule, Kernels(), sample, "", off=()).symptoms
    else:
        with pytest.raises(NoKernelError, match=r"(?s)\.py:\d+.*(first|a limit)"):
            Kernels().lower(sample, "", *sample.example(), off=())
    assert rule.why.symptom in trial(rule, Kernels(), sample, "", off=[rule.name]).symptoms


@pytest.mark.slow
@pytest.mark.parametrize(("why", "is_shown"), [(STOCK_BUG.wrong_values, True), (STOCK_BUG.crash, False)])
def test_only_the_declared_symptom_shows_a_fault(why, is_shown):
    rule = dataclasses.replace(REMAINDER, why=why, samples=[dataclasses.replace(REMAINDER.samples[0], modes=("",))])
    shown, seen = shows_its_fault(rule, Kernels())
    assert (shown, [*seen["cpu_integer_remainder-"]]) == (is_shown, [Symptom.WRONG])


@pytest.mark.slow
@pytest.mark.parametrize(("mishap", "error"), [(lambda: {}["planted"], KeyError), (lambda: os._exit(1), Crash)])
def test_an_error_of_the_bench_is_no_fault(mishap, error):
    class Broken(Kernels):
        def lower(self, sample, mode, model, inputs, off):
            return mishap() if off else super().lower(sample, mode, model, inputs, off)

    with pytest.raises(error):
        shows_its_fault(dataclasses.replace(REMAINDER, why=STOCK_BUG.exception), Broken())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x @ x[:2], RuntimeError, "size"),
        (lambda x: (x * 9).int() % 3 + torch.rand(4), AssertionError, "fails even with its rule"),
        (torch.abs, AssertionError, "does not fire"),
    ],
)
def test_a_broken_sample_is_no_fault(function, error, words):
    with pytest.raises(error, match=words):
        shows_its_fault(dataclasses.replace(REMAINDER, samples=[sample(function, (4,))]), Kernels())


def test_a_rule_must_say_why_it_is_there():
    declare = Registry("any").rule(torch.ops.aten.abs, samples=REMAINDER.samples, why=STOCK_BUG)
    with pytest.raises(ValueError, match="a `why` that has a symptom"):
        declare(REMAINDER.fix)
    with pytest.raises(TypeError, match="why"):
        Registry("any").rule(torch.ops.aten.abs, samples=REMAINDER.samples)(REMAINDER.fix)
