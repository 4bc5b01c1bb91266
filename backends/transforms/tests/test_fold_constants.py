import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu.backends.transforms.folding.fold_constants import (
    LARGEST_BROADCAST,
    FoldConstants,
    attributes,
    fold_constants,
)
from etnpu.backends.transforms.folding.fold_methods import fold_methods
from etnpu.exir.tests.toy import Fn, Net, param

_PURE = [
    lambda a, b: a + b,
    lambda a, b: a * b.sin(),
    lambda a, b: a.t(),
    lambda a, b: a.flip(0),
    lambda a, b: torch.ones_like(a) * 3,
    lambda a, b: a.new_full((3, 3), 2.0),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: torch.cat([a, b]).split(3)[1],
    lambda a, b: F.dropout(a, training=False),
    lambda a, b: torch.arange(9.0).view(3, 3),
]
_WRITES = [lambda a, b: a.add_(b.clone()), lambda a, b: (a[0].mul_(b[1].clone()), a)[1]]


def programs(ops):
    """Each step applies an op to two earlier values. The first three are an input and two buffers."""
    step = st.tuples(st.integers(0, len(ops) - 1), st.integers(0, 99), st.integers(0, 99))

    def build(steps):
        def forward(m, x):
            values = [x.clone(), m.first, m.second]
            for op, a, b in steps:
                values.append(ops[op](values[a % len(values)], values[b % len(values)]))
            return sum((i + 1) * value for i, value in enumerate(values))

        return Net(forward, first=torch.randn(3, 3), second=torch.randn(3, 3))

    return st.lists(step, min_size=2, max_size=8).map(build)


def folded(model, *inputs, dynamic_shapes=None, **options):
    program = torch.export.export(copy.deepcopy(model).eval(), inputs, dynamic_shapes=dynamic_shapes)
    module = program.module(check_guards=False)
    fold_constants(module, attributes(module), **options)
    module.graph.lint()
    module.recompile()
    return module


def ops(module):
    return [n.target.__name__.partition(".")[0] for n in module.graph.nodes if n.op == "call_function"]


def stored_bytes(module):
    return sum({n.target: tensor.nbytes for n, tensor in attributes(module).items()}.values())


@settings(max_examples=30)
@given(programs(_PURE + _WRITES * 3), st.sampled_from([0, 40, 1 << 20]))
def test_results_and_state_stay_the_same_over_several_calls(model, limit):
    module = folded(model, torch.randn(3, 3), growth_limit=limit)
    for x in torch.randn(3, 3, 3):
        torch.testing.assert_close(module(x), model(x))


@settings(max_examples=12)
@given(programs(_PURE))
def test_every_op_that_is_left_depends_on_the_input(model):
    module = folded(model, torch.randn(3, 3))
    varying = set(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        if node.op == "call_function":
            assert not varying.isdisjoint(node.all_input_nodes), node
            varying.add(node)
    assert not fold_constants(module, attributes(module))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 8000))
def test_growth_stays_within_the_limit(sizes, limit):
    table = lambda n: torch.outer(torch.arange(n * 1.0), torch.arange(n * 1.0)).sin()
    model, x = Fn(lambda x: [x + table(n) for n in sizes]), torch.randn(1)
    module = folded(model, x, growth_limit=limit)
    assert stored_bytes(module) <= limit
    assert ("sin" in ops(module)) == (sum(4 * n * n for n in sizes) > limit)
    torch.testing.assert_close(module(x), model(x))


def test_random_ops_stay():
    module = folded(Fn(lambda x: x + torch.rand(4) + F.dropout(torch.ones(4), 0.5, training=True)), torch.zeros(4))
    assert {"rand", "dropout"} <= set(ops(module))


def test_a_weights_dequantize_stays():
    import torch.ao.quantization.fx._decomposed

    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
    model = Net(lambda m, x: x @ dequantize(m.w, 0.1, 0, -128, 127, torch.int8).t(), w=torch.ones(4, 4).to(torch.int8))
    assert ops(folded(model, torch.randn(1, 4))) == ["dequantize_per_tensor", "t", "matmul"]


def test_a_large_integer_weight_is_not_expanded_to_floats():
    model = Net(lambda m, x: x @ (m.w.float() * 0.1), w=torch.ones(128, 128, dtype=torch.int8))
    assert stored_bytes(folded(model, torch.randn(1, 128))) == 128 * 128


def test_a_tied_weight_is_not_stored_twice():
    model = Net(lambda m, i: m.table(i) @ m.table.weight.t(), table=nn.Embedding(128, 32))
    assert stored_bytes(folded(model, torch.arange(4))) == 128 * 32 * 4


def test_a_large_fill_stays_an_op():
    size = LARGEST_BROADCAST // 4 + 1
    assert stored_bytes(folded(Fn(lambda x: x + torch.ones(size)), torch.randn(1))) == 0


def test_a_dynamic_shape_is_not_a_constant():
    model, shapes = Fn(lambda x: x + torch.ones_like(x).cumsum(0)), (({0: torch.export.Dim("n", max=9)},),)
    module = folded(model, torch.randn(4), dynamic_shapes=shapes)
    torch.testing.assert_close(module(torch.zeros(7)), torch.arange(1.0, 8))


def test_a_no_grad_region_is_folded():
    def forward(m, x):
        with torch.no_grad():
            angles = (m.frequencies * torch.arange(4)).cos()
        return x * angles

    assert ops(folded(Net(forward, frequencies=torch.randn(4)), torch.randn(4))) == ["mul"]


def test_an_op_that_raises_is_left_and_named(caplog):
    def forward(m, x):
        return x + m.table.index_select(0, torch.arange(4) + 9)

    model = Net(forward, table=torch.randn(4))
    with caplog.at_level(logging.WARNING):
        assert ops(folded(model, torch.randn(4))) == ["index_select", "add"]
    assert "Cannot fold node 'index_select'" in caplog.text
    assert "test_fold_constants.py" in caplog.text


def test_the_pass_leaves_parameters_to_be_trained():
    model = Net(lambda m, x: x * m.w.exp() + torch.arange(4.0).exp(), w=param(4))
    module = torch.export.export(model, (torch.randn(4),)).module(check_guards=False)
    assert ops(FoldConstants()(module).graph_module) == ["exp", "mul", "add"]


def methods(shared, **bodies):
    return {name: torch.export.export(Net(f, shared=shared), (torch.randn(64),)) for name, f in bodies.items()}


def test_programs_are_not_changed():
    programs = methods(nn.Linear(64, 64), only=lambda m, x: x @ m.shared.weight.exp())
    before, x = copy.deepcopy(programs["only"]), torch.randn(64)
    result = fold_methods(programs, ["only"])["only"]
    assert ops(result) == ["matmul"]
    assert str(programs["only"]) == str(before)
    torch.testing.assert_close(programs["only"].state_dict, before.state_dict, rtol=0, atol=0)
    torch.testing.assert_close(result.module()(x), before.module()(x))


def test_a_buffer_that_another_method_writes_stays():
    state = Net(None, count=torch.zeros(64))
    programs = methods(state, read=lambda m, x: x + m.shared.count.exp(), write=lambda m, x: m.shared.count.add_(x) * 2)
    assert fold_methods(programs, programs) == {}


@pytest.mark.parametrize("second, folds", [(torch.exp, True), (torch.sin, False), (lambda w: w, False)])
def test_a_shared_weight_stays_one_tensor(second, folds):
    bodies = {"a": lambda m, x: x @ m.shared.weight.exp(), "b": lambda m, x: x.relu() @ second(m.shared.weight)}
    programs = methods(nn.Linear(64, 64, bias=False), **bodies)
    result = {**programs, **fold_methods(programs, programs)}
    assert len({name for program in result.values() for name in program.state_dict}) == 1
    assert ("exp" not in ops(result["a"])) == folds
