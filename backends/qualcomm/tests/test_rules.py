"""Each rule's own samples: in PyTorch, on the emulator, and with the rule turned off."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils._pytree import tree_leaves

import etnpu
from etnpu.backends.qualcomm._passes.ops import RULES
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.tests.rewriting import BEFORE_LOWERING, BEFORE_QUANTIZING, after_edge_rules
from etnpu.backends.qualcomm.tests.samples import Emulator
from etnpu.backends.qualcomm.utils import sdk
from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.tests.faults import shows_its_fault
from etnpu.backends.transforms.tests.rewriting import firings, rewritten
from etnpu.exir.tests.toy import assert_matches

SAMPLES = [
    (rule, sample, f"{rule.name}{i or ''}") for rule in RULES.rules.values() for i, sample in enumerate(rule.samples)
]
# `make test` runs each of HTP's own rules once on the emulator. `make slow` runs the rest, and the shared rules.
RUNS = [
    pytest.param(
        *(rule, sample, mode),
        id=f"{name}-{mode}",
        marks=() if name == rule.name and mode == sample.modes[0] and name not in SHARED.rules else pytest.mark.slow,
    )
    for rule, sample, name in SAMPLES
    for mode in sample.modes
]


def runs_on_floats(rule, sample):
    is_for_any_quantizer = rule.at == Stage.ANNOTATION and "16a4w_block" not in sample.modes
    return is_for_any_quantizer or (rule.at & (Stage.EXPORT | Stage.EDGE) and "fp16" in sample.modes and sample.whole)


@pytest.mark.parametrize(
    ("rule", "sample"),
    [pytest.param(rule, sample, id=name) for rule, sample, name in SAMPLES if runs_on_floats(rule, sample)],
)
@torch.no_grad()
def test_the_rewrite_equals_eager(rule, sample):
    model, example = sample.example()
    with firings() as fired:
        module = rewritten(model, example, *(BEFORE_QUANTIZING if rule.at == Stage.ANNOTATION else BEFORE_LOWERING))
        module = module if rule.name in fired else after_edge_rules(module, example)
    assert rule.name in fired

    @settings(max_examples=4)
    @given(st.integers(0, 2**31))
    def holds(seed):
        torch.manual_seed(seed)
        inputs = sample.example()[1]
        got, wanted = (tree_leaves(each(*copy.deepcopy(inputs))) for each in (module, model))
        assert_matches(got, wanted, sample.options.get("error", 1e-5))

    holds()


def quantized_beforehand(model, inputs, mode, options):
    if kept := options.get("keep_float"):
        given = {"quantize": mode, "calibration": [inputs], "keep_float": kept}
        return etnpu.lower(model, inputs, soc="SM8650", verify=False, require_full_delegation=True, **given).quantized
    sdk.ensure_sdk()  # ExecuTorch's own quantizer would try to download one.
    return harness.quantize(model, inputs, mode) if options.get("quantized_by_stock") else None


@torch.no_grad()
def check_on_the_emulator(sample, mode):
    (model, inputs), options = sample.example(), sample.options
    socs, tolerance = options.get("socs", ""), options.get("tolerance")
    if quantized := quantized_beforehand(model, inputs, mode, options):
        with etnpu.installed():
            edge = harness.qnn.to_edge_transform_and_lower_to_qnn(quantized, inputs, harness.specs(mode))
        assert_matches(harness.run(edge, inputs)[0], tree_leaves(model(*inputs)), tolerance)
        return
    with etnpu.installed(**options.get("install", {})):
        shapes = options.get("dynamic_shapes")
        harness.check(model, inputs, mode, whole=sample.whole, socs=socs, tolerance=tolerance, dynamic_shapes=shapes)


@pytest.mark.parametrize(("rule", "sample", "mode"), RUNS)
def test_the_sample_is_right_on_the_emulator(rule, sample, mode):
    with firings() as fired:
        check_on_the_emulator(sample, mode)
    assert rule.name in fired


@pytest.mark.parametrize("name", ["erf", "select_to_rank_0", "integer_floor", "topk_of_integers", "unfused_pad"])
def test_a_rule_that_is_turned_off_does_not_fire(name):
    """One of each kind: on ATen ops, on edge ops, in a builder's place, a refusal, and inside a delegate."""
    example = RULES.rules[name].samples[0].example()
    for off in ([name], []):
        with etnpu.installed(disabled_rules=off), firings() as fired:
            harness.lower(*example)
        assert (name in fired) == (not off)


@pytest.fixture(scope="module")
def bench():
    return Emulator().warmed_up("fp16", "8a8w")


@pytest.mark.faults
@pytest.mark.parametrize("name", [name for name in RULES.rules if name not in SHARED.rules])
def test_the_fault_is_still_there_without_the_rule(name, bench):
    """When this fails on a new QNN or ExecuTorch, the rule can go."""
    rule = RULES.rules[name]
    is_shown, seen = shows_its_fault(rule, bench)
    if not is_shown and any(sample.options.get("intermittent") for sample in rule.samples):
        pytest.skip("the fault appears in some compiles only")
    assert is_shown, seen
