import random

import pytest
import torch
from executorch import exir
from hypothesis import given, settings, strategies as st

from etnpu.backends.transforms.propagate_view_copy_permute_pass import (
    PropagateViewCopyPermuteDownPass,
    PropagateViewCopyPermutePass,
    PropagateViewCopyPermuteUpPass,
)
from etnpu.backends.transforms.tests.random_graphs import (
    PERMUTE,
    VIEW,
    Builder,
    aten,
    nodes_of,
    random_graph,
    shape_of,
    transposed_bytes,
)
from etnpu.exir.tests.toy import Fn, Net, param

FORMS = [PropagateViewCopyPermutePass, PropagateViewCopyPermuteUpPass, PropagateViewCopyPermuteDownPass]


class ShapeChecker(torch.fx.Interpreter):
    def run_node(self, node):
        value = super().run_node(node)
        if isinstance(value, torch.Tensor):
            assert value.shape == node.meta["val"].shape
        return value


def propagate(module, inputs, form=PropagateViewCopyPermutePass):
    """Asserts eager's values, true fake shapes and no more bytes moved. Returns the permutes that are left."""
    wanted, before = module(*inputs), transposed_bytes(module)
    form()(module)
    module.graph.lint()
    torch.testing.assert_close(tuple(ShapeChecker(module).run(*inputs)), tuple(wanted), atol=1e-4, rtol=1e-4)
    assert transposed_bytes(module) <= before
    return nodes_of(module, PERMUTE)


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.sampled_from(FORMS))
def test_random_graphs_keep_their_values_and_move_no_more_bytes(seed, form):
    torch.manual_seed(seed)
    module, inputs = random_graph(random.Random(seed))
    distinct_outputs = len(module.graph.output_node().all_input_nodes)
    for permute in propagate(module, inputs, form):
        source = permute.args[0]
        real_dims = [dim for dim in permute.args[1] if shape_of(source)[dim] != 1]
        assert real_dims != sorted(real_dims)
        assert source.op != "get_attr"
    assert len(module.graph.output_node().all_input_nodes) == distinct_outputs


CROSSED = {
    "broadcast": lambda b, x: b(aten.mul.Tensor, x, b.constant(3)),
    "cast": lambda b, x: b(aten._to_copy.default, x, dtype=torch.float64),
    "slice": lambda b, x: b(aten.slice_copy.Tensor, x, -1, 1, None, 1),
    "cat": lambda b, x: b(aten.cat.default, [x, x, b(aten.neg.default, x)], 1),
    "split": lambda b, x: b.item(b(aten.split_with_sizes_copy.default, x, [1, 2], 3), 1),
    "pad": lambda b, x: b(aten.constant_pad_nd.default, x, [1, 0, 0, 2], 0.5),
    "mean": lambda b, x: b(aten.mean.dim, x, [1], True),
    "argmax": lambda b, x: b(aten.argmax.default, x, 2, True),
    "softmax": lambda b, x: b(aten._softmax.default, x, -1, False),
    "scatter": lambda b, x: b(aten.scatter.value, x, 1, b(aten.argmax.default, x, 1, True), 7.0),
}


@pytest.mark.parametrize("op", CROSSED)
def test_permutes_cancel_across(op):
    b = Builder()
    inner = CROSSED[op](b, b.permute(b.input(2, 3, 4, 5), 0, 2, 3, 1))
    assert propagate(*b.finish(b.permute(inner, 0, 3, 1, 2))) == []


def test_a_residual_trunk_is_decided_as_a_whole():
    b = Builder()
    x = b.input(1, 3, 4, 5)
    for _ in range(40):
        branch = b.permute(b.fixed(b.permute(x, 0, 2, 3, 1)), 0, 3, 1, 2)
        x = b(aten.relu.default, b(aten.add.Tensor, x, branch))
    assert len(propagate(*b.finish(x))) == 2


def test_a_permute_goes_to_the_tensor_with_the_fewest_bytes():
    b = Builder()
    narrow = b(aten._to_copy.default, b.permute(b.input(4, 5), 1, 0), dtype=torch.float16)
    (permute,) = propagate(*b.finish(b(aten.repeat.default, narrow, [2, 1])))
    assert (permute.meta["val"].dtype, permute.meta["val"].numel()) == (torch.float16, 20)


@pytest.mark.parametrize("form, place", zip(FORMS, [1, 0, 2]))
def test_the_form_breaks_ties(form, place):
    b = Builder()
    module, inputs = b.finish(b(aten.exp.default, b.permute(b(aten.neg.default, b.input(4, 5)), 1, 0)))
    propagate(module, inputs, form)
    assert [node.target for node in module.graph.nodes if node.op == "call_function"].index(PERMUTE) == place


def test_views_cancel_across_pointwise_ops():
    b = Builder()
    module, inputs = b.finish(b.view(b(aten.tanh.default, b.view(b.input(4, 6), 24)), 4, 6))
    propagate(module, inputs)
    assert nodes_of(module, VIEW) == []


def test_permutes_of_parameters_fold_into_the_program():
    net = Net(lambda m, x: (x.t() * m.gain + m.shift.t()).t(), gain=param(4), shift=torch.randn(4, 5))
    x = torch.randn(4, 5)
    program = exir.to_edge(torch.export.export(net, (x,))).exported_program()
    assert PropagateViewCopyPermutePass(program)(program.graph_module).modified
    program.validate()
    assert nodes_of(program, PERMUTE) == []
    torch.testing.assert_close(program.module()(x), net(x))


def test_a_mutated_buffer_is_not_folded():
    def count(m, x):
        y = x + m.total.t()
        m.total.add_(1)
        return y

    net = Net(count, total=torch.zeros(5, 4))
    program = exir.to_edge(torch.export.export(net, (torch.randn(4, 5),))).exported_program()
    PropagateViewCopyPermutePass(program)(program.graph_module)
    assert [permute.args[0].name for permute in nodes_of(program, PERMUTE)] == ["b_total"]


def test_dynamic_shapes_are_left_alone():
    shapes = {"inputs": ({0: torch.export.Dim("rows", max=64)},)}
    exported = torch.export.export(Fn(lambda x: x.t().relu().t()), (torch.randn(4, 5),), dynamic_shapes=shapes)
    program = exir.to_edge(exported).exported_program()
    assert not PropagateViewCopyPermutePass(program)(program.graph_module).modified


def rank_five_is_dear(stage):
    return 1000 if len(stage.sizes) > 4 else len(stage.sizes)


@settings(max_examples=40)
@given(st.integers(2, 6).flatmap(lambda rank: st.permutations(range(rank))))
def test_a_permute_with_a_price_is_written_as_cheaper_ones(order):
    class Priced(PropagateViewCopyPermutePass):
        max_written_rank = 4

        def price(self, tensor):
            return rank_five_is_dear

    build = Builder()
    module, inputs = build.finish(build.fixed(build.permute(build.input(*(2, 3, 2, 4, 3, 2)[: len(order)]), *order)))
    wanted = module(*inputs)
    Priced()(module)
    assert torch.equal(ShapeChecker(module).run(*inputs)[0], wanted[0])
    assert all(len(shape_of(permute)) <= 4 for permute in nodes_of(module, PERMUTE))
