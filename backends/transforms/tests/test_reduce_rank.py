import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from hypothesis import given, settings, strategies as st
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.reduce_rank import ReduceRank
from etnpu.backends.transforms.tests.rewriting import assert_same, calls, op_names, rewritten
from etnpu.exir.tests.toy import Fn, Net

SHAPE = (2, 3, 2, 4, 3, 2)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def high(x):
    return x.view(SHAPE)


def top_rank(module):
    values = [value for node in calls(module) for value in tree_leaves(node.meta.get("val"))]
    return max((value.dim() for value in values if isinstance(value, torch.Tensor)), default=0)


def flat(f):
    return lambda x: [y.reshape(-1) for y in tree_leaves(f(high(x)))]


def written_through_a_slice(x):
    y = x * 2
    before = y.permute(5, 4, 3, 2, 1, 0)
    y[:, 1:, :, ::2].mul_(3)
    y[..., 0] = 7
    return before.relu_(), y


OPS = {
    "views": lambda x: x.unsqueeze(2).squeeze(2).flatten(1, 2).unflatten(1, (2, 3)).contiguous().clone().view_as(x),
    "permutes": lambda x: (x.permute(5, 3, 1, 4, 2, 0), x.transpose(1, -1), x.movedim((0, 2), (4, 1)), x.mT),
    "expand": lambda x: (
        x[:1, :, :1, :, :1].expand(3, -1, 2, -1, 4, -1),
        x[0, 0].expand_as(x),
        x.repeat(2, 1, 2, 1, 1, 2),
    ),
    "slices": lambda x: (x[:, 1:, :, 1::2], x[..., -1], x.narrow(3, -3, 2), x.select(-3, -1), x[:, :, :, -9:9]),
    "splits": lambda x: (x.unbind(1), x.split(3, 3), x.split([1, 2], -2), x.chunk(2, 3), x.tensor_split(2, 1)),
    "joins": lambda x: (torch.cat([x, x[:, :1] * 2], 1), torch.stack([x[0], x[1] + 1], -1), torch.stack([x, -x], 3)),
    "scatters": lambda x: (x.slice_scatter(-x[:, :, :, :2], 3, 1, None, 2), x.select_scatter(-x[:, 0], 1, -1)),
    "roll_flip": lambda x: (x.roll((1, -1), (3, 1)), x.roll(5), x.flip(0, 3, -1)),
    "pad": lambda x: (F.pad(x, (1, 0, 0, 0, 2, -1), value=3.0), F.pad(x, (1,) * 12)),
    "unary": lambda x: (x.tanh(), F.gelu(x), F.leaky_relu(x, 0.3), x.clamp(-1, 1), 2 - x, x.to(torch.int32), ~(x > 0)),
    "broadcast": lambda x: (x + x[0, 0, 0, 0], x * x[:1, :, :1, :, :1], x[:, :1, :, :1, :, :1] - x[:1, :, :1, :, :1]),
    "select": lambda x: (torch.where(x[:, :1] > 0, x, x[0, 0]), x.masked_fill(x[..., :1] > 0, 2), torch.max(x, -x[0])),
    "zero_dim_operand": lambda x: x.half() * x.flatten()[0].double(),
    "reductions": lambda x: (x.sum((1, 3)), x.mean((0, 2, 4), True), x.amax(-1), x.sum(), x.var((2, 3)), x.norm(dim=1)),
    "indices": lambda x: (x.max(3), x.argmin(1, keepdim=True), x.argmax(), x.topk(2, 3), x.sort(1)),
    "one_dim": lambda x: (x.softmax(-1), x.log_softmax(2), x.cumsum(1), F.glu(x, 3)),
    "last_dims": lambda x: (F.linear(x, x[0, 0, 0, 0]), F.layer_norm(x, (3, 2)), F.rms_norm(x, (2,))),
    "matmul": lambda x: (x @ x.mT, x @ x[0, 0, 0, 0].t(), x[:, :1, :, :1] @ x[:1, :, :1].mT, x @ x[0, 0, 0, 0, 0]),
    "interleave": lambda x: (x.repeat_interleave(2, -2), x.repeat_interleave(3)),
    "lookups": lambda x: (x[:, :, :, torch.tensor([[2], [-1]])], x.gather(3, (x[:1, :, :, :3, 1:] > 0).long())),
    "images": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x.transpose(1, 4).transpose(2, 4), 2)),
    "filled": lambda x: (x + torch.ones(SHAPE), x + torch.full_like(x, 3), x * x.new_full(SHAPE, 2)),
    "in_place": written_through_a_slice,
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", OPS)
def test_each_kind_of_op_is_done_in_five_dims(name):
    f, inputs = flat(OPS[name]), (torch.randn(12, 24),)
    module = rewritten(f, inputs, ReduceRank())
    assert_same(f, module, inputs, **CLOSE)
    assert top_rank(module) <= 5


def test_an_edge_graph_gets_edge_ops():
    f = lambda x: (flat(OPS["broadcast"])(x), flat(OPS["splits"])(x))
    inputs = (torch.randn(12, 24),)
    program = exir.to_edge(torch.export.export(Fn(f), inputs)).transform([ReduceRank()]).exported_program()
    assert_same(f, program.module(), inputs, **CLOSE)
    assert top_rank(program) <= 5


@st.composite
def chains(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 2, 3]), min_size=6, max_size=8))
    dims = st.integers(-len(shape), len(shape) - 1)
    orders, masks = st.permutations(range(len(shape))), st.lists(st.booleans(), min_size=8, max_size=8)
    narrowed = lambda x, mask: x[tuple(slice(1 if cut else None) for cut in mask[: x.dim()])]
    link = st.one_of(
        orders.map(lambda order: lambda x: x.permute(order)),
        orders.map(lambda order: lambda x: x.reshape([x.shape[dim] for dim in order])),
        masks.map(lambda mask: lambda x: x * narrowed(x, mask).cos()),
        masks.map(lambda mask: lambda x: narrowed(x, mask).expand(x.shape) + x),
        st.sets(st.integers(0, 5), min_size=1).map(lambda over: lambda x: x - x.mean(tuple(over), keepdim=True)),
        dims.map(lambda dim: lambda x: torch.cat([x, x.narrow(dim, 0, 1) + 1], dim)),
        dims.map(lambda dim: lambda x: x.softmax(dim)),
        dims.map(lambda dim: lambda x: (y := x.clone(), y.select(dim, 0).add_(1))[0]),
    )
    return shape, draw(st.lists(link, min_size=1, max_size=5))


@settings(max_examples=25)
@given(chains(), st.integers(4, 5))
def test_random_chains(chain, max_rank):
    shape, links = chain

    def f(x):
        x = x.view(shape)
        for link in links:
            x = link(x)
        return x.reshape(-1)

    inputs = (torch.randn(shape).flatten(),)
    module = rewritten(f, inputs, ReduceRank(max_rank))
    assert_same(f, module, inputs, **CLOSE)
    assert top_rank(module) <= max_rank


def test_an_op_can_have_a_lower_limit_than_the_rest():
    class TanhInFour(ReduceRank):
        def max_rank_of(self, node):
            return 4 if node.target is torch.ops.aten.tanh.default else 5

    f, inputs = lambda x: x.relu().tanh().tanh() + x, (torch.randn(2, 3, 2, 4, 3),)
    module = rewritten(f, inputs, TanhInFour())
    assert_same(f, module, inputs)
    ranks = [(name, node.meta["val"].dim()) for name, node in zip(op_names(module), calls(module))]
    assert ranks == [("relu", 5), ("reshape", 4), ("tanh", 4), ("tanh", 4), ("reshape", 5), ("add", 5)]


def test_window_partition_is_one_permute():
    f = lambda x: x.view(2, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(8, 16, 8)
    assert op_names(rewritten(f, (torch.randn(2, 8, 8, 8),), ReduceRank())) == ["reshape", "permute", "reshape"]


def test_permutes_that_cancel_leave_nothing():
    f = lambda x: high(x).permute(5, 3, 1, 4, 2, 0).permute(5, 2, 4, 1, 3, 0).reshape(12, 24).relu()
    assert op_names(rewritten(f, (torch.randn(12, 24),), ReduceRank())) == ["relu"]


def test_inputs_outputs_and_ops_without_a_rule_keep_their_shapes():
    f, inputs = lambda x: (x.transpose(0, 3).relu().tril() + 1).transpose(1, 2), (torch.randn(SHAPE),)
    module = rewritten(f, inputs, ReduceRank())
    assert_same(f, module, inputs)
    assert {name for name, node in zip(op_names(module), calls(module)) if node.meta["val"].dim() > 5} == {
        "reshape",
        "tril",
    }


def test_a_view_that_the_new_strides_forbid_becomes_a_reshape():
    f = lambda x: (high(x).permute(0, 1, 2, 3, 5, 4).contiguous().view(48, 2, 3) * 2).view(-1)
    inputs = (torch.randn(12, 24),)
    assert_same(f, rewritten(f, inputs, ReduceRank()), inputs)


def test_a_copy_of_a_buffer_does_not_see_a_later_write():
    def f(m, x):
        old = high(m.state).clone()
        high(m.state)[:, 1].add_(high(x)[:, 0])
        return old.reshape(12, 24)

    model, inputs = Net(f, state=torch.randn(12, 24)), (torch.randn(12, 24),)
    module = rewritten(model, inputs, ReduceRank())
    for _ in range(2):
        assert_same(model, module, inputs)
    assert top_rank(module) <= 5


def test_true_pixel_patterns_are_left_for_fusion_and_near_misses_are_not():
    def fold(order):
        return lambda x: x.view(1, 2, 3, 2, 3, 2).permute(order).reshape(1, 8, 3, 3)

    inputs = (torch.randn(1, 2, 6, 6),)
    assert op_names(rewritten(fold((0, 1, 3, 5, 2, 4)), inputs, ReduceRank())) == ["view", "permute", "reshape"]
    assert top_rank(rewritten(fold((0, 1, 3, 5, 2, 4)), inputs, ReduceRank())) == 6
    assert top_rank(rewritten(fold((0, 3, 5, 1, 2, 4)), inputs, ReduceRank())) <= 5


def test_dynamic_sizes_are_left_alone():
    f = lambda x: x.view(-1, 3, 2, 2, 2, 1).transpose(1, 3).reshape(-1, 24)
    rows = (({0: torch.export.Dim("rows", min=2, max=9)},),)
    module = rewritten(f, (torch.randn(4, 24),), ReduceRank(), dynamic_shapes=rows)
    assert_same(f, module, (torch.randn(7, 24),))
