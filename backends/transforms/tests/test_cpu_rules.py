"""Each sample runs on ExecuTorch's runtime, with its rule and without."""

import contextlib
import multiprocessing

import pytest
import torch
from executorch import exir
from executorch.runtime import Runtime
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.cpu.mend import mend_cpu_ops
from etnpu.backends.transforms.cpu.rules import RULES
from etnpu.exir import options
from etnpu.exir.passes.repair import NoKernelError
from etnpu.exir.tests.toy import assert_matches

SAMPLES = [pytest.param(rule, each, id=rule.name) for rule in RULES.rules.values() for each in rule.samples]


def lowered(module, inputs):
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge(torch.export.export(module, inputs), compile_config=config)
    mend_cpu_ops(edge.exported_program())
    return edge.to_executorch().buffer


def runs_like_eager(pte, module, inputs):
    """In a fork, since a kernel may abort."""

    def compare():
        program = Runtime.get().load_program(pte)
        assert_matches(program.load_method("forward").execute(inputs), tree_leaves(module(*inputs)), 1e-6)

    process = multiprocessing.get_context("fork").Process(target=compare)
    process.start()
    process.join()
    return process.exitcode == 0


@pytest.mark.parametrize(("rule", "sample"), SAMPLES)
def test_a_sample_is_right_or_refused_only_with_its_rule(rule, sample):
    example = sample.example()
    if rule.fix:
        assert runs_like_eager(lowered(*example), *example)
    else:
        with pytest.raises(NoKernelError, match=r"(?s)\.py:\d+.*(first|a limit)"):
            lowered(*example)
    with (
        options.changed(disabled_rules=frozenset({rule.name})),
        contextlib.suppress(RuntimeError),
    ):  # Or exir fails first.
        assert not runs_like_eager(lowered(*example), *example)
