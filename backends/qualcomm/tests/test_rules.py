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
from etnpu.backends.qualcomm.tests.samples import Emulator, check_together, in_batches
from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.tests.faults import shows_its_fault
from etnpu.backends.transforms.tests.rewriting import firings, rewritten
from etnpu.exir.tests.toy import assert_matches

SAMPLES = [
    (rule, sample, f"{rule.name}{i or ''}") for rule in RULES.rules.values() for i, sample in enumerate(rule.samples)
]


def runs_on_floats(rule, sample):
    if rule.name == "lookup_by_slices":  # It fires only where the chip is known.
        return False
    is_for_any_quantizer = rule.at == Stage.ANNOTATION and "16a4w_block" not in sample.modes
    return is_for_any_quantizer or (rule.at & (Stage.EXPORT | Stage.EDGE) and "fp16" in sample.modes and sample.whole)


@pytest.mark.one_in(3)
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


@pytest.mark.parametrize(
    ("rules", "mode"),
    [pytest.param(rules, mode, id=f"{rules[0].name}-{len(rules)}") for rules, mode in in_batches(RULES.rules.values())],
)
def test_every_rule_fires_and_is_right_on_the_emulator(rules, mode):
    fired = check_together({rule.name: rule.samples[0] for rule in rules}, mode)
    assert [rule.name for rule in rules if rule.name not in fired] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "sample", "mode"),
    [pytest.param(rule, each, mode, id=f"{name}-{mode}") for rule, each, name in SAMPLES for mode in each.modes],
)
def test_the_sample_is_right_on_the_emulator(rule, sample, mode):
    assert rule.name in check_together({rule.name: sample}, mode)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ["erf", "select_to_rank_0", "integer_floor", "topk_of_integers", "unfused_pad"])
def test_a_rule_that_is_turned_off_does_not_fire(name):
    """One of each kind: on ATen ops, on edge ops, in a builder's place, a refusal, and inside a delegate."""
    example = RULES.rules[name].samples[0].example()
    for off in ([name], []):
        with etnpu.installed(disabled_rules=off), firings() as fired:
            harness.lower(*example)
        assert (name in fired) == (not off)


# With QNN 2.51, the samples of these are right without them. Each wants a sample that shows its fault, or can go.
NOT_SHOWN = {"mask_to_int64", "output_padding_of_a_computed_weight", "reshape_into_codes"}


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
    if name in NOT_SHOWN:
        assert not is_shown, "take it out of NOT_SHOWN"
        pytest.xfail("no sample shows its fault")
    assert is_shown, seen
