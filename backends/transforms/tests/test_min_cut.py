import itertools

from hypothesis import given, strategies as st

from etnpu.backends.transforms.layout.min_cut import MOVES, STAYS, Choice

OPS = "abcde"
ends = st.sampled_from([*OPS, STAYS, MOVES])
terms = st.tuples(st.booleans(), ends, st.sets(st.sampled_from(OPS), min_size=1, max_size=3), st.integers(1, 9))


def total(costs, moved):
    def pays(if_leaves, op, others):
        return op not in moved and bool(others & moved) if if_leaves else op in moved and bool(others - moved)

    return sum(cost for *term, cost in costs if pays(*term))


@given(st.lists(terms, max_size=12))
def test_the_cut_is_the_cheapest_choice_and_moves_the_fewest(costs):
    choice = Choice()
    for if_leaves, op, others, cost in costs:
        (choice.pay_if_any_leaves if if_leaves else choice.pay_if_any_lags)(op, sorted(others), cost)
    moved = choice.cheapest() & {*OPS, MOVES}
    every = [{MOVES, *ops} for size in range(len(OPS) + 1) for ops in itertools.combinations(OPS, size)]
    assert (total(costs, moved), len(moved)) == min((total(costs, each), len(each)) for each in every)
