import io

import pytest
import torch
from hypothesis import given, settings, strategies as st

from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.strided_plan import Limits
from etnpu.backends.transforms.tests.rewriting import assert_same, calls, op_names, rewritten
from etnpu.backends.transforms.tests.strided_models import READS, WRITES
from etnpu.backends.transforms.tests.strided_strategies import numbered, ordinary_views, shapes, take, views
from etnpu.exir.graph.reasons import Cause, cpu_reason, is_pinned
from etnpu.exir.tests.toy import Fn, Net

ROWS = (({0: torch.export.Dim("rows", min=3, max=16)},),)


def strided_ops(module):
    graphs = [m for m in module.modules() if isinstance(m, torch.fx.GraphModule)]
    return [name for graph in graphs for name in op_names(graph) if "as_strided" in name or "unfold" in name]


def exported(model, x):
    return torch.export.export(model, (x,)).module(check_guards=False)


def check(model, *inputs):
    module = rewritten(model, inputs, DecomposeAsStrided())
    assert_same(model, module, inputs)
    assert not strided_ops(module)
    return module


@pytest.mark.parametrize("name", [*READS, *WRITES])
def test_eager_meaning(name):
    check({**READS, **WRITES}[name], numbered((4, 8)))


@settings(max_examples=40)
@given(st.data(), shapes(), st.booleans())
def test_random_views_of_views(data, shape, default_offset):
    x = numbered(shape)
    order = data.draw(st.permutations(range(len(shape))))
    inner = data.draw(ordinary_views([shape[dim] for dim in order]))
    offset = inner(x.permute(order)).storage_offset() if default_offset else 0
    view = data.draw(views(x.numel() - offset))

    def f(x):
        base = inner(x.permute(order) * 2)  # The product keeps the permuted strides.
        return base.as_strided(view.size, view.stride, None if default_offset else view.offset)

    check(f, x)


@settings(max_examples=25)
@given(st.data(), shapes(max_size=5))
def test_random_writes_reach_every_view(data, shape):
    x = numbered(shape)
    written = data.draw(views(x.numel(), 3, 4).filter(lambda view: not view.repeats_an_address()))
    read, ordinary = data.draw(views(x.numel(), 3, 4)), data.draw(ordinary_views(shape))

    def f(x):
        y = x + 1
        early, part = take(y, read), ordinary(y)
        snapshot = early * 1
        take(y, written).mul_(-2)
        return snapshot, early + 0, part + 0, y

    check(f, x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bool, torch.float16, torch.bfloat16, torch.uint8])
def test_any_dtype(dtype):
    f = lambda x: [g(x) for g in (READS["overlap"], READS["interleaved"], READS["scatter"])]
    check(f, torch.randint(0, 2 if dtype is torch.bool else 100, (4, 8)).to(dtype))


def test_a_channels_last_input_is_addressed_in_memory_order():
    x = numbered((2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    check(lambda x: (x.as_strided((6, 7), (11, 2), 3), x.relu().as_strided((30,), (4,)), x.unfold(2, 2, 1)), x)


def test_an_input_that_is_a_view_can_be_read_within_itself():
    f, x = lambda x: x.as_strided((2, 3), (16, 1)), numbered((4, 8))[1:, 2:6]
    module = exported(Fn(f), x)
    DecomposeAsStrided()(module)
    assert torch.equal(module(x.contiguous()), f(x))


def test_a_write_to_an_input_reaches_the_caller():
    check(lambda x: x.as_strided((4,), (9,)).add_(3) * 2, numbered((4, 8)))


def test_a_buffer_keeps_what_is_written_through_its_view():
    model = Net(lambda m, x: m.state.as_strided((4,), (9,)).add_(x) + m.state[0, :4], state=numbered((4, 8)))
    module = rewritten(model, (numbered((4,)),), DecomposeAsStrided())
    for _ in range(3):
        assert_same(model, module, (numbered((4,)),))


def test_a_buffer_that_is_a_view_reads_the_rest_of_its_storage():
    check(Net(lambda m, x: m.w.as_strided((4, 8), (6, 1), 1) + x, w=numbered((32,))[4:20]), numbered((4, 8)))


def test_a_saved_program_still_knows_its_views():
    f = lambda x: [g(x) for g in (WRITES["base_after_view"], READS["of_slice"], READS["of_chunk"])]
    inputs, file = (numbered((4, 8)),), io.BytesIO()
    torch.export.save(torch.export.export(Fn(f), inputs), file)
    module = torch.export.load(file).module(check_guards=False)
    DecomposeAsStrided()(module)
    assert_same(f, module, inputs)


def test_inside_a_branch():
    branch = lambda x: x.as_strided((8, 4), (1, 8)) + 1
    f = lambda x: torch.cond(x.sum() > 0, branch, lambda x: x.t() * 2, (x,))
    check(f, numbered((4, 8)))


def test_a_view_made_under_no_grad_reads_past_its_slice():
    def f(x):
        with torch.no_grad():
            row = (x * 2)[:1]
        return row.as_strided((4, 4), (8, 1))

    check(f, numbered((4, 8)))


def test_a_view_of_everything_costs_nothing():
    assert op_names(check(lambda x: x.as_strided((4, 8), (8, 1)).relu(), numbered((4, 8)))) == ["relu"]


def test_an_empty_view_is_left_to_the_cpu():
    f, inputs = lambda x: x.as_strided((0, 4), (4, 1), 99), (numbered((4, 8)),)
    module = rewritten(f, inputs, DecomposeAsStrided())
    assert_same(f, module, inputs)
    assert all(map(is_pinned, calls(module)))


DYNAMIC = {
    "read": lambda x: x.as_strided((x.shape[0], 4), (8, 2)),
    "of_transpose": lambda x: (x.t() * 2)[1:].as_strided((x.shape[0], 3), (8, 2)),
    "unfold": lambda x: x.unfold(0, 2, 1),
    "write": lambda x: (y := x * 2, y.as_strided((x.shape[0],), (8,), 1).add_(3))[0],
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes_stay_on_the_cpu_and_are_right_at_any_size(name):
    module = rewritten(DYNAMIC[name], (numbered((5, 8)),), DecomposeAsStrided(), dynamic_shapes=ROWS)
    for rows in (4, 5, 9):
        assert_same(DYNAMIC[name], module, (numbered((rows, 8)),))
    assert any("dynamic" in cpu_reason(node).detail for node in calls(module) if is_pinned(node))


@pytest.mark.parametrize("name", ["irregular", "scatter_interleaved"])
def test_a_table_over_the_limit_is_not_built(name):
    inputs = (numbered((4, 8)),)
    module = rewritten(READS[name], inputs, DecomposeAsStrided(limits=Limits(max_table=2, max_steps=4)))
    assert_same(READS[name], module, inputs)
    reasons = {cpu_reason(node) for node in calls(module) if is_pinned(node)}
    assert [(reason.cause, reason.detail.endswith("the limit is 2")) for reason in reasons] == [
        (Cause.SIZE_LIMIT, True)
    ]
    assert not list(module.buffers())


class Viewing(torch.nn.Module):
    def __init__(self, *geometry):
        super().__init__()
        self.geometry = geometry

    def forward(self, x):
        return x.as_strided(*self.geometry)


def refusal(module):
    line = r"node 'as_strided' .* at .*test_decompose_as_strided\.py:\d+: return x\.as_strided"
    with pytest.raises(ValueError, match=line) as caught:
        DecomposeAsStrided()(module)
    return str(caught.value)


@pytest.mark.parametrize(("size", "stride", "offset"), [([5, 8], [8, 1], 0), ([4], [1], 29), ([2], [-1], 4)])
def test_a_view_outside_its_storage_is_refused(size, stride, offset):
    module = exported(torch.nn.Sequential(torch.nn.ReLU(), Viewing((2,), (1,), 0)), numbered((4, 8)))
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    node.args = node.args[0], size, stride, offset  # Tracing refuses some of these itself.
    assert f"(size {size}, stride {stride}, offset {offset}) is outside the storage" in refusal(module)


@pytest.mark.parametrize("part", [lambda x: x[:2], lambda x: x[2:], lambda x: x[:, ::2]])
def test_memory_that_the_caller_will_not_pass_is_refused(part):
    message = refusal(exported(Viewing((3, 4), (8, 1), 0), part(numbered((4, 8)))))
    assert "size [3, 4], stride [8, 1], offset 0" in message
    assert "the caller will not pass" in message


def test_a_write_whose_elements_share_an_address_is_refused():
    module = exported(Fn(lambda x: (y := x * 2, y.as_strided((7, 8), (4, 1)).add_(1))[0]), numbered((4, 8)))
    with pytest.raises(ValueError, match=r"node 'add__write' .* several elements share one address"):
        DecomposeAsStrided()(module)
