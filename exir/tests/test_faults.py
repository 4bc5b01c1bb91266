import math

from hypothesis import given, strategies as st

from etnpu.exir.backend.faults import MAX_FAULTS, culprits


@given(st.lists(st.integers(0, 11), max_size=60), st.sets(st.integers(0, 11), max_size=MAX_FAULTS))
def test_all_units_of_the_bad_kinds_are_found_in_few_trials(kinds, bad):
    trials = []

    def trial(units):
        trials.append(units)
        return next((f"kind {kinds[at]}" for at in units if kinds[at] in bad), None)

    found = list(culprits(range(len(kinds)), trial, kinds.__getitem__))
    assert sorted(at for each in found for at in each.units) == [at for at, kind in enumerate(kinds) if kind in bad]
    assert all(each.is_alone and each.failure == f"kind {kinds[each.units[0]]}" for each in found)
    assert len(trials) <= (len(found) + 1) * (math.log2(len(kinds) + 1) + 4)


@given(st.lists(st.integers(0, 29), min_size=2, max_size=2, unique=True))
def test_of_two_that_fail_together_the_later_is_blamed(pair):
    (found,) = culprits(range(30), lambda units: set(pair) <= set(units) or None, lambda _: "all alike")
    assert (found.units, found.is_alone) == ([max(pair)], False)
