"""State on ExecuTorch's own runtime, with no delegate: what happens to it does not depend on one."""

import copy

import pytest
import torch
from executorch import exir
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer
from executorch.runtime import Runtime
from hypothesis import example, given, reject, settings, strategies as st
from torch._export.verifier import SpecViolationError
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

from etnpu.exir.state.first_values import compact
from etnpu.exir.state.placement import keeping_state
from etnpu.exir.state.serialization import with_state
from etnpu.exir.tests.toy import Fn, Net, assert_matches


@torch.no_grad()
def lower(methods, dynamic_shapes=None, **config):
    programs = {name: export(*pair, dynamic_shapes=dynamic_shapes) for name, pair in methods.items()}
    edge = exir.to_edge(programs, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    edge = keeping_state(lambda edge, _: edge, methods)(edge, None)
    return with_state(exir.EdgeProgramManager.to_executorch)(edge, exir.ExecutorchBackendConfig(**config))


@torch.no_grad()
def check(methods, calls, **options):
    eager = copy.deepcopy(methods)
    result = lower(methods, **options)
    program = Runtime.get().load_program(result.buffer)
    for name, *inputs in calls:
        got = program.load_method(name).execute([x.clone() for x in inputs])
        assert_matches(got, tree_leaves(eager[name][0](*[x.clone() for x in inputs])), 1e-6)
    return result


def kernels(result):
    return {op.name for plan in result.executorch_program.execution_plan for op in plan.operators}


STEPS = {
    "add": lambda a, b, x, i: a.add_(x),
    "copy": lambda a, b, x, i: a.copy_(b * 1) if a is b else a.copy_(b),
    "rows": lambda a, b, x, i: a.index_put_((i,), x[:2]),
    "columns": lambda a, b, x, i: a.index_copy_(1, i % 4, b[:, :2] + x[:, :2]),
    "fill": lambda a, b, x, i: a.index_put_((i,), x[0]),
    "slice": lambda a, b, x, i: a[:, 1::2].copy_(x[:, :2]),
    "splice": lambda a, b, x, i: a.copy_(torch.cat([a[:1], x[:2], b[3:]])),
    "shift": lambda a, b, x, i: a.copy_(torch.cat([a[:, 1:], b[:, :1]], 1)),
    "select": lambda a, b, x, i: a[-1].copy_(x[1]),
    "clear": lambda a, b, x, i: a.zero_(),
    "read": lambda a, b, x, i: a.clone(),
}
steps = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), *[st.sampled_from("pq")] * 2), min_size=1, max_size=4)


def stepping(plan, parts):
    def forward(m, x, i):
        values = [STEPS[step](getattr(m, a), getattr(m, b), x, i) for step, a, b in plan]
        return [value for value, (step, *_) in zip(values, plan) if step == "read"], m.p, m.q + x

    return Net(forward, **parts)


def step_inputs():
    return torch.randn(4, 4), torch.randperm(4)[:2] - torch.tensor([4, 0])


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(steps, min_size=1, max_size=2))
@example([[("read", "p", "p"), ("copy", "p", "q"), ("add", "q", "q")]])
@example([[("read", "q", "q"), ("rows", "q", "q"), ("select", "q", "q"), ("slice", "p", "p"), ("fill", "p", "p")]])
@example([[("columns", "p", "q"), ("rows", "q", "q")], [("read", "q", "q")]])
@example([[("splice", "p", "p"), ("splice", "q", "p")], [("shift", "p", "p"), ("splice", "q", "q")]])
@example([[("add", "p", "p")], [("copy", "p", "q")]])
def test_methods_that_share_buffers_match_eager(plans):
    parts = {"p": torch.randn(4, 4), "q": torch.full((4, 4), 3.0)}
    methods = {f"m{n}": (stepping(plan, parts), step_inputs()) for n, plan in enumerate(plans)}
    try:
        for method, plan in zip(methods.values(), plans):
            if any(step == "copy" for step, *_ in plan):
                export(*method).run_decompositions({})
    except SpecViolationError:  # torch itself cannot give two buffers the same new value.
        reject()
    check(methods, [(name, *step_inputs()) for name in [*methods] * 3])


def test_buffers_can_swap():
    def swap(m, x):
        old = m.a.clone()
        m.a.copy_(m.b)
        m.b.copy_(old)
        return m.a + x

    x = torch.zeros(2)
    check({"forward": (Net(swap, a=torch.ones(2), b=torch.zeros(2)), (x,))}, [("forward", x)] * 3)


def test_a_written_input_is_still_returned_first():
    def forward(m, x, i):
        m.rows[i] = x.mul_(2)
        return m.rows.sum()

    x, i = torch.ones(1, 2), torch.tensor([1])
    result = lower({"forward": (Net(forward, rows=torch.ones(3, 2)), (x.clone(), i))})
    program = Runtime.get().load_program(result.buffer)
    assert [y.tolist() for y in program.load_method("forward").execute([x, i])] == [[[2, 2]], 8]


def cache(first=0.0, rows=4096):
    def forward(m, x, positions):
        return m.cache.index_copy_(0, positions, x)[:8].sum(0)

    return Net(forward, cache=torch.full((rows, 64), first)), (torch.randn(2, 64), torch.tensor([1, 2]))


@pytest.mark.parametrize("first", [0.0, -2.0])
def test_a_uniform_cache_is_neither_stored_nor_copied(first):
    calls = [("forward", torch.randn(n, 64), torch.arange(n) + n) for n in (2, 3)]
    length = Dim("length", max=4)
    result = check({"forward": cache(first)}, calls, dynamic_shapes=(({0: length}, {0: length}),))
    assert len(result.buffer) < 10_000
    assert "aten::index_put_" in kernels(result) and "aten::index_put" not in kernels(result)


def test_a_write_past_the_cache_fails_the_call():
    model, (x, positions) = cache(rows=8)
    program = Runtime.get().load_program(lower({"forward": (model, (x, positions))}).buffer)
    with pytest.raises(RuntimeError):
        program.load_method("forward").execute([x, positions + 6])


def counter():
    return Net(lambda m, x: m.total.add_(x) * 1, total=torch.ones(2)), (torch.ones(2),)


def test_two_models_keep_their_own_buffers_of_one_name():
    x = torch.ones(2)
    methods = {"a": counter(), "b": counter(), "stateless": (Fn(lambda x: (x * 7).exp() + 1), (x,))}
    check(methods, [(name, x) for name in [*methods] * 2])


def test_the_caller_can_share_buffers_by_name():
    result = lower(
        {"a": counter(), "b": counter()}, memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True)
    )
    program = Runtime.get().load_program(result.buffer)
    assert [program.load_method(name).execute([torch.ones(2)])[0][0] for name in "aba"] == [2, 3, 4]


def test_a_named_buffer_is_set_before_the_first_call():
    program = Runtime.get().load_program(lower({"forward": counter()}, emit_mutable_buffer_names=True).buffer)
    assert program.load_method("forward")._method.get_attribute("total").tolist() == [1, 1]


def test_one_method_does_not_count_on_zeroed_memory():
    (plan,) = lower({"forward": counter()}).executorch_program.execution_plan
    flag = plan.values[plan.chains[0].instructions[0].instr_args.cond_value_index].val
    assert flag.allocation_info is not None and flag.data_buffer_idx > 0


def test_a_loader_that_shares_no_memory_runs_only_one_of_the_methods_that_share_state():
    shared, x = counter(), torch.ones(2)
    data = lower({"a": shared, "b": shared, "c": shared, "alone": counter()}).buffer
    module = _load_for_executorch_from_buffer(data)
    assert [module.run_method(name, [x])[0][0] for name in ("a", "alone", "a")] == [2, 2, 3]
    for name in "bc":
        with pytest.raises(RuntimeError):
            module.run_method(name, [x])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("byte", [0x01, 0xFF])
def test_shared_state_does_not_count_on_zeroed_memory(byte):
    shared = counter()
    result = lower({"a": shared, "b": shared}, emit_mutable_buffer_names=True)
    program = Runtime.get().load_program(result.buffer)
    for name in result.exported_program("a").graph_signature.buffers_to_mutate.values():
        program.load_method("a")._method.get_attribute(name).view(torch.uint8).fill_(byte)
    assert [program.load_method(name).execute([torch.ones(2)])[0][0] for name in "bab"] == [2, 3, 4]


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=4), st.sampled_from([torch.float32, torch.int64]))
def test_compact_drops_exactly_the_repeats(dims, dtype):
    smallest = torch.Size(1 if repeats else size for size, repeats in dims)
    value = torch.arange(smallest.numel()).reshape(smallest).to(dtype).expand([size for size, _ in dims]).contiguous()
    assert compact(value).shape == smallest and torch.equal(compact(value).expand_as(value), value)


def test_constant_propagation_keeps_first_values_and_state_that_a_method_only_reads():
    parts = {"p": torch.randn(4, 4), "q": torch.zeros(4, 4)}
    methods = {"write": [("add", "p", "p"), ("rows", "q", "q")], "read": [("read", "p", "p")]}
    methods = {name: (stepping(plan, parts), step_inputs()) for name, plan in methods.items()}
    calls = [(name, *step_inputs()) for name in ("read", "write", "read")]
    check(methods, calls, do_quant_fusion_and_const_prop=True)
