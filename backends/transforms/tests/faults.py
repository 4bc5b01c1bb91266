"""Shows that a rule's fault is still there without the rule, and tells that fault from an error of the test's own."""

import contextlib
import copy
import signal
import traceback
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.rewrite import samples
from etnpu.backends.transforms.rewrite.why import Symptom
from etnpu.backends.transforms.tests.rewriting import firings
from etnpu.exir.backend.apart import Crash, apart
from etnpu.exir.passes.repair import NoKernelError
from etnpu.exir.tests.toy import assert_matches

MOST_SECONDS = 300
LEAST_GAIN = 1.5
_NATIVE_DEATHS = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}
_OUTLIVED = {"crashed": Symptom.CRASH, "HTP failed to compile": Symptom.REFUSED, "Arm's backend failed": Symptom.RAISES}
_RUNNERS = ("executorch.runtime", "etnpu.backends.arm.tosa.reference_model")
# The last two run a graph. It ran in eager, so it has been lowered wrongly.
_STOCK = ("executorch.", "torchao.", "torch.fx.graph_module", "torch.fx.interpreter")
_STOCK += ("etnpu.backends.arm._passes.ops.int64_range",)  # It only rewords an error of stock's.
_BYSTANDERS = ("torch.", "etnpu.exir.speed.", "sympy.", "contextlib", "copy")


class Trial(NamedTuple):
    symptoms: dict  # Each with its details.
    fired: set
    cycles: int


class Bench:
    """How one backend lowers a sample with some rules off, and runs it."""

    def lower(self, sample, mode, model, inputs, off):
        raise NotImplementedError

    def run(self, program, inputs):
        raise NotImplementedError

    def tolerance(self, sample, mode):
        raise NotImplementedError

    def is_whole(self, program):
        return True

    def cycles(self, program, off):
        raise NotImplementedError

    @torch.no_grad()
    def warmed_up(self, *modes):
        """Much is imported only on first use, and each trial's child would import it again."""
        plain = samples.sample(torch.nn.Linear(4, 4), (1, 4))
        for mode in modes:
            model, inputs = plain.example()
            self.run(self.lower(plain, mode, model, inputs, ()), inputs)
        return self


def shows_its_fault(rule, bench):
    """Whether a sample has the rule's symptom without it, and what was seen. Raises if a sample fails with the rule."""
    seen = {}
    for at, sample in enumerate(rule.samples):
        for mode in sample.modes:
            name = f"{rule.name}{at or ''}-{mode}"
            symptoms, usual, cycles = trial(rule, bench, sample, mode, set())
            assert not symptoms, f"{name} fails even with its rule: {symptoms}"
            assert rule.name in usual, f"{name} does not fire its rule"
            off, stand_ins, seen[name] = set(), {rule.name}, {}
            while stand_ins:  # A rule that steps in for the missing one would hide the fault, so it goes too.
                off |= stand_ins
                symptoms, fired, more_cycles = trial(rule, bench, sample, mode, off)
                seen[name] |= symptoms | ({"cycles": (cycles, more_cycles)} if cycles else {})
                if more_cycles > LEAST_GAIN * cycles:
                    symptoms[Symptom.SLOW] = f"{more_cycles:,} against {cycles:,}"
                if rule.why.symptom in symptoms:
                    return True, seen
                stand_ins = fired - usual - off
    return False, seen


def trial(rule, bench, sample, mode, off):
    """Lowers and runs the same seeded example each time. A fault may kill its process, so this forks."""

    @torch.no_grad()
    def work():
        signal.alarm(MOST_SECONDS)
        symptoms, cycles = {}, 0
        with firings() as fired, warnings.catch_warnings(record=True) as warned, _noting_errors(symptoms):
            warnings.simplefilter("always")
            program = bench.lower(sample, mode, model, copy.deepcopy(inputs), off)
            if sample.whole and not bench.is_whole(program):
                symptoms[Symptom.REFUSED] = "it is not one delegate"
            cycles = bench.cycles(program, off) if rule.why.symptom is Symptom.SLOW else 0
            symptoms |= _differences(bench.run(program, inputs), wanted, bench.tolerance(sample, mode))
        for text in (str(each.message) for each in warned):
            symptoms |= {symptom: text for words, symptom in _OUTLIVED.items() if words in text}
        return Trial(symptoms, set(fired), cycles)

    torch.manual_seed(0)
    model, inputs = sample.example()
    with torch.no_grad():
        wanted = tree_leaves(copy.deepcopy(model)(*copy.deepcopy(inputs)))
    try:
        return apart(work)
    except Crash as crash:
        if crash.exit_code not in _NATIVE_DEATHS:
            raise
        return Trial({Symptom.CRASH: str(crash)}, set(), 0)


def _differences(got, wanted, tolerance):
    assert len(got) >= len(wanted), "the bench lost outputs"
    if (shapes := [each.shape for each in got[-len(wanted) :]]) != [each.shape for each in wanted]:
        return {Symptom.WRONG: f"the shapes are {shapes}"}
    try:
        assert_matches(got, wanted, tolerance)
    except AssertionError as error:
        return {Symptom.WRONG: str(error)}
    return {}


@contextlib.contextmanager
def _noting_errors(symptoms):
    """An exception is a symptom only if it arose in stock or in a runner."""
    try:
        yield
    except NoKernelError as error:
        symptoms[Symptom.REFUSED] = str(error)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        origin = _origin(error)
        if not origin.startswith(_RUNNERS + _STOCK):
            error.add_note(f"This arose in {origin}, so it is no symptom.")
            raise
        symptoms[Symptom.CRASH if origin.startswith(_RUNNERS) else Symptom.RAISES] = f"{origin}: {error!r}"


def _origin(error):
    """The module nearest to where the error first arose, but for the libraries that everyone calls."""
    modules = []
    while error:
        modules += (frame.f_globals.get("__name__", "torch.fx") for frame, _ in traceback.walk_tb(error.__traceback__))
        error = error.__cause__
    return next(name for name in reversed(modules) if name.startswith(_STOCK) or not f"{name}.".startswith(_BYSTANDERS))
