import pytest
import torch
from hypothesis import given, settings, strategies as st

from etnpu.backends.transforms.strided_plan import Limits, TableTooLarge, plan_read, plan_write
from etnpu.backends.transforms.strided_plan.movement import broadcast, source, steps, transpose
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.backends.transforms.tests.strided_strategies import evaluate, numbered, ordinary_views, shapes, take, views

LIMITS = st.builds(
    Limits,
    max_rank=st.integers(4, 6),
    max_pieces=st.sampled_from([2, 8]),
    max_steps=st.sampled_from([16, 96]),
    small_table=st.sampled_from([0, 2048]),
)


def of(tensor):
    return source(tensor.shape, tensor)


def ops(plan):
    return [step.op for step in steps(plan)]


def inner_rank(plan):
    return max((len(x.shape) for step in steps(plan) for x in step.inputs if x.op != "source"), default=0)


@settings(max_examples=300)
@given(st.data(), shapes(max_size=8), LIMITS)
def test_a_read_is_as_strided(data, shape, limits):
    x = numbered(shape)
    view = data.draw(views(x.numel()))
    plan = plan_read(of(x), view, limits)
    assert torch.equal(evaluate(plan), take(x, view))
    assert inner_rank(plan) <= limits.max_rank
    assert len(steps(plan)) <= limits.max_steps


@settings(max_examples=300)
@given(st.data(), shapes(max_size=8), LIMITS)
def test_a_write_changes_the_view_and_nothing_else(data, shape, limits):
    x = numbered(shape)
    view = data.draw(views(x.numel(), max_rank=4, max_size=4))
    wanted = x.clone()
    wanted.view(-1)[take(x, view).long()] = -1 - take(x, view)
    plan = plan_write(of(x), view, of(-1 - take(x, view)), limits)
    assert torch.equal(evaluate(plan), wanted)
    assert inner_rank(plan) <= limits.max_rank
    assert len(steps(plan)) <= limits.max_steps


@settings(max_examples=150)
@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 5), st.integers(0, 200), LIMITS)
def test_windows_of_any_width_and_hop(batch, width, hop, spare, limits):
    x = numbered((batch, width + spare))
    plan = plan_read(of(x), View.contiguous(x.shape).unfold(1, width, hop), limits)
    assert torch.equal(evaluate(plan), x.unfold(1, width, hop))


@settings(max_examples=300)
@given(st.data())
def test_views_know_their_addresses(data):
    ours, theirs = data.draw(views(40, 3, 4)), data.draw(views(40, 3, 6))
    storage = numbered((40,))
    mine, others = (take(storage, view).flatten().tolist() for view in (ours, theirs))
    assert ours.addresses().tolist() == mine
    assert ours.repeats_an_address() == (len(set(mine)) < len(mine))
    assert ours.is_within(theirs) == (set(mine) <= set(others))
    if relative := ours.relative_to(theirs):
        assert take(torch.tensor(others), relative).flatten().tolist() == mine


@settings(max_examples=200)
@given(st.data(), shapes(1, 9, 3), st.integers(4, 6))
def test_a_permute_of_any_rank_is_split_within_the_limit(data, shape, max_rank):
    x, order = numbered(shape), data.draw(st.permutations(range(len(shape))))
    plan = transpose(of(x.flatten()), shape, order, max_rank)
    assert torch.equal(evaluate(plan).flatten(), x.permute(order).flatten())
    assert all(len(step.shape) <= max_rank for step in steps(plan))
    assert ops(plan).count("permute") <= max(1, len(shape) - 3 if max_rank == 4 else len(shape) // 2)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([(1, 1), (2, 2), (1, 2), (1, 3)]), min_size=1, max_size=9), st.integers(4, 5))
def test_an_expand_of_any_rank_is_split_within_the_limit(dims, max_rank):
    shape, target = zip(*dims)
    plan = broadcast(of(numbered(shape).flatten()), shape, target, max_rank)
    assert torch.equal(evaluate(plan).flatten(), numbered(shape).expand(target).flatten())
    assert all(len(step.shape) <= max_rank for step in steps(plan))


@pytest.mark.parametrize(
    ("shape", "view", "wanted"),
    [
        ((4, 8), View((4, 8), (8, 1)), ""),
        ((4, 8), View((2, 1, 16), (16, 99, 1)), "reshape"),
        ((4, 8), View((8, 4), (1, 8)), "permute"),
        ((4, 8), View((2, 3), (8, 1), 10), "slice slice"),
        ((4, 8), View((4, 3, 8), (8, 0, 1)), "reshape expand"),
        ((32,), View((4,), (9,)), "slice"),
        ((8, 4), View((7, 8), (4, 1)), "slice slice cat"),
    ],
)
def test_the_cheapest_form_is_chosen(shape, view, wanted):
    assert ops(plan_read(source(shape), view, Limits())) == wanted.split()


def table_sizes(shape, view):
    return [len(s.args[1].addresses()) for s in steps(plan_read(source(shape), view, Limits())) if s.op == "gather"]


def test_many_wide_windows_gather_whole_rows_with_one_table_for_the_batch():
    assert table_sizes((5, 40, 64), View.contiguous((5, 40, 64)).unfold(1, 20, 1)) == [21 * 20]


def test_windows_that_would_need_a_long_table_need_none():
    assert table_sizes((16000,), View.contiguous((16000,)).unfold(0, 400, 1)) == []


def test_interleaved_dims_gather_each_element():
    assert table_sizes((4000,), View((20, 20), (101, 100))) == [400]


def test_a_table_over_the_limit_is_refused():
    view = View((2000, 2000), (1001, 1000))
    with pytest.raises(TableTooLarge, match="4,000,000 indices"):
        plan_read(source((view.extent,)), view, Limits())


def test_an_index_past_int32_is_refused():
    view = View((20, 20), (2**27 + 1, 2**27))
    with pytest.raises(TableTooLarge, match="int32"):
        plan_read(source((view.extent,)), view, Limits())


@pytest.mark.parametrize("view", [View((5, 8), (8, 1)), View((2,), (-1,), 4), View((0,), (1,))])
def test_a_view_that_does_not_fit_is_refused(view):
    with pytest.raises(ValueError, match="outside a storage of 32"):
        plan_read(source((32,)), view, Limits())


def test_a_box_is_cut_in_the_dims_of_its_storage():
    x = numbered((2, 9, 12))
    plan = plan_read(of(x), View((1, 1, 4), x.stride(), 4), Limits())
    assert torch.equal(evaluate(plan), x[:1, :1, 4:8])
    assert [step.shape for step in steps(plan)] == [(1, 9, 12), (1, 1, 12), (1, 1, 4)]


@settings(max_examples=300)
@given(st.data(), shapes())
def test_a_view_through_another_reads_the_same_elements(data, shape):
    x = numbered(shape)
    inner = data.draw(ordinary_views(shape))(x)
    outer = data.draw(ordinary_views(inner.shape))(inner.contiguous())
    described = [View(tuple(each.shape), each.stride(), each.storage_offset()) for each in (inner, outer)]
    start = inner.contiguous().storage_offset()
    both = described[1].shifted(-start).through(described[0])
    assert torch.equal(take(x, both).flatten(), outer.flatten())
    anyhow = data.draw(views(inner.numel()))
    if both := anyhow.through(described[0]):
        assert torch.equal(take(x, both).flatten(), take(inner.flatten().clone(), anyhow).flatten())
