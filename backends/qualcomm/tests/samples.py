"""Lowers the rules' samples for HTP, alone or several in one compile."""

import copy
import itertools
from collections import defaultdict
from unittest import mock

import torch
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils._pytree import tree_leaves

import etnpu
from etnpu.backends.qualcomm.cost.estimate import estimated_cycles
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.utils import sdk
from etnpu.backends.transforms.ranges.wide_integers import PinWideIntegers
from etnpu.backends.transforms.tests.faults import Bench
from etnpu.backends.transforms.tests.rewriting import firings
from etnpu.exir.tests.toy import assert_matches, cpu_ops, delegates

MOST_IN_A_COMPILE = 16
_OF_ONE_SAMPLE = ("tolerance", "error", "intermittent")  # The other options are for a whole compile.


class Emulator(Bench):
    @mock.patch.object(PinWideIntegers, "call", lambda _, module: PassResult(module, False))  # Its integers are small.
    def lower(self, sample, mode, model, inputs, off=()):
        options, quantized = sample.options, None
        if options.get("quantized_by_stock"):
            sdk.ensure_sdk()  # ExecuTorch's own quantizer would try to download one.
            quantized = harness.quantize(model, inputs, mode)
        with etnpu.installed(disabled_rules=off, **options.get("install", {})):
            if kept := options.get("keep_float"):
                given = {"quantize": mode, "calibration": [inputs], "keep_float": kept}
                quantized = etnpu.lower(model, inputs, soc="SM8650", verify=False, **given).quantized
            if quantized:
                return harness.qnn.to_edge_transform_and_lower_to_qnn(quantized, inputs, harness.specs(mode))
            shapes = options.get("dynamic_shapes")
            return harness.lower(model, inputs, mode, socs=options.get("socs", ""), dynamic_shapes=shapes)

    def run(self, program, inputs):
        with etnpu.installed():
            return harness.run(program, inputs)[0]

    def tolerance(self, sample, mode):
        return sample.options.get("tolerance") or harness.TOLERANCE[mode]

    def is_whole(self, program):
        return (len(delegates(program)), cpu_ops(program)) == (1, [])

    def cycles(self, program, off):
        with etnpu.installed(disabled_rules=off):  # The estimate compiles each delegate again.
            return estimated_cycles(program.exported_program())


class SideBySide(torch.nn.Module):
    def __init__(self, examples):
        super().__init__()
        self.models = torch.nn.ModuleList(model for model, _ in examples)
        self.counts = [len(inputs) for _, inputs in examples]

    def forward(self, *inputs):
        rest = iter(inputs)
        return [model(*itertools.islice(rest, count)) for model, count in zip(self.models, self.counts)]


def in_batches(rules):
    """Lists of rules whose first samples can share a compile, each with its mode."""
    alike = defaultdict(list)
    for rule in rules:
        first = rule.samples[0]
        options = {name: value for name, value in first.options.items() if name not in _OF_ONE_SAMPLE}
        alike[first.modes[0], first.whole, repr(options)].append(rule)
    for (mode, _, _), group in alike.items():
        count = -(-len(group) // MOST_IN_A_COMPILE)
        yield from ((group[at::count], mode) for at in range(count))


@torch.no_grad()
def check_together(samples, mode):
    """Asserts eager's answer for each of the samples, which are given by name. Returns the rules that fired."""
    bench, examples, first = Emulator(), [], next(iter(samples.values()))
    for sample in samples.values():
        torch.manual_seed(0)
        examples.append(sample.example())
    wanted = [tree_leaves(model(*inputs)) for model, inputs in copy.deepcopy(examples)]
    model = SideBySide(examples).eval() if len(examples) > 1 else examples[0][0]
    inputs = tuple(itertools.chain(*(inputs for _, inputs in examples)))
    with firings() as fired:
        program = bench.lower(first, mode, model, harness.fresh(inputs))
    assert not first.whole or (len(delegates(program)), cpu_ops(program)) == (1, [])
    got = iter(bench.run(program, inputs)[-sum(map(len, wanted)) :])  # What is written to comes first.
    for (name, sample), eager in zip(samples.items(), wanted):
        try:
            assert_matches(list(itertools.islice(got, len(eager))), eager, bench.tolerance(sample, mode))
        except AssertionError as error:
            raise AssertionError(f"The sample of {name} is wrong.") from error
    return fired
