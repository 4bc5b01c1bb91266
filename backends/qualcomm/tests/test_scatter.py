"""The scatter family on the HTP emulator. One model holds many scatters, since each lowering costs a second or two."""

import pytest
import torch
from torch import nn

import etnpu
from etnpu.backends.qualcomm._passes import choose_layouts
from etnpu.backends.qualcomm._passes.ops import scatter_reduction
from etnpu.backends.qualcomm.tests.harness import check, qnn, quantize, run, specs
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_nodes, cpu_ops, delegates

pytestmark = pytest.mark.usefixtures("installed")


def distinct():
    return torch.rand(4, 8), torch.rand(4, 8).argsort(1)[:, :3].contiguous(), torch.rand(4, 3) * 10 - 5


def repeated():
    return torch.randn(4, 8), torch.randint(3, (4, 6)), torch.randn(4, 6)


def lower_quantized_by_stock(f, inputs):
    specs()  # Finds the SDK, which ExecuTorch's quantizer needs too.
    etnpu.uninstall()
    quantized = quantize(Fn(f), inputs, "8a8w")
    etnpu.install()
    return qnn.to_edge_transform_and_lower_to_qnn(torch.export.export(quantized, inputs), None, specs("8a8w"))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "8a8w", "16a8w"])
def test_overwrites_keep_values_outside_the_datas_range(mode):
    def f(x, i, s):
        y = x.relu()
        return y.scatter(1, i, 5.0), y.scatter(-1, i, -3.0), x.sigmoid().scatter_(1, i[:2], s)

    check(Fn(f), distinct(), mode, whole=True)


def test_other_consumers_keep_their_own_encoding():
    check(Fn(lambda x, i, s: (x.scatter(1, i, 100.0), x * 2)), distinct(), "8a8w", whole=True, tolerance=0.01)


def test_masks_before_a_softmax():
    def f(x, i, s):
        return x.scatter(1, i, -1e9).softmax(1), torch.full_like(x, -torch.inf).scatter(1, i, s / 2).softmax(1)

    check(Fn(f), distinct(), "8a8w", whole=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w", "16a8w"])
def test_every_reduction(mode):
    def f(x, i, s):
        reductions = ("sum", "prod", "mean", "amax", "amin")
        return [x.scatter_reduce(1, i, s, r, include_self=own) for r in reductions for own in (True, False)]

    check(Fn(f), repeated(), mode, whole=True, more_inputs=[repeated()] if mode == "fp16" else ())


def test_integers_and_bools_are_exact():
    def f(x, i, s):
        reduced = [x.scatter_reduce(1, i, s, r, include_self=False) for r in ("sum", "amin")]
        return *reduced, x.scatter(1, i, 70_001), (x > 0).scatter_add(1, i, s > 0)

    x, i, s = repeated()
    check(Fn(f), ((x * 1e5).long(), i, (s * 1e5).long()), whole=True, plain=True)


def test_an_fp16_sum_counts_past_2048():
    inputs = torch.zeros(3000, dtype=torch.long), torch.ones(3000)
    check(Fn(lambda i, s: torch.zeros(2).scatter_add(0, i, s)), inputs, whole=True)


def test_quantized_sums_of_one_source():
    """The data sets the range, so both get the same encoding."""
    x, i, s = repeated()
    x[0, 6:] = torch.tensor([-9.0, 9.0])
    f = lambda x, i, s: (x.scatter_add(1, i, s), x.flip(0).scatter_add(1, 2 - i, s).view(-1) * 2)
    check(Fn(f), (x, i, s), "8a8w", whole=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("mode", "stock_layouts"), [("fp16", True), ("8a8w", False)])
def test_an_int64_index_between_convolutions(monkeypatch, mode, stock_layouts):
    """ExecuTorch's choice of layouts, which runs where shapes are dynamic, transposes the index before its cast."""
    monkeypatch.setattr(choose_layouts, "has_symbolic_shapes", lambda _: stock_layouts)
    f = lambda m, x, i: m.c(m.a(x).scatter_reduce(1, i, m.b(x), "sum", include_self=False))
    net = Net(f, **{name: nn.Conv2d(4, 4, 1) for name in "abc"})
    check(net, (torch.randn(1, 4, 5, 6), torch.randint(4, (1, 4, 5, 6))), mode, whole=True)


def test_rank_5():
    inputs = torch.randn(2, 2, 3, 2, 2), torch.randint(3, (2, 1, 4, 2, 2)).int(), torch.randn(2, 1, 4, 2, 2)
    check(Fn(lambda x, i, s: x.scatter_add(2, i, s)), inputs, whole=True)


def test_index_put_covers_the_cache_and_the_new_values():
    def f(x, cache, position):
        return [torch.ops.aten.index_put(cache, [None, position], new) for new in (x.tanh(), x * 9)]

    check(Fn(f), (torch.randn(1, 1, 8), torch.randn(1, 6, 8), torch.tensor([2])), "8a8w", whole=True)


def test_a_buffer_keeps_what_was_scattered_into_it():
    net = Net(lambda m, i, s: m.cache.scatter_(0, i, s) * 2, cache=torch.zeros(4))
    everywhere, one_slot = (torch.arange(4), torch.randn(4)), (torch.ones(4, dtype=torch.long), torch.ones(4))
    check(net, everywhere, "8a8w", whole=True, more_inputs=[(one_slot[0], one_slot[1] * everywhere[1][0])])


def test_scalars_in_a_model_that_stock_quantized():
    x, i, _ = distinct()
    with pytest.warns(
        UserWarning, match=r"toy\.py.* writes 50, outside its quantized range .* Quantize the model again"
    ):
        edge = lower_quantized_by_stock(lambda x, i: (x.scatter(1, i, 0.5), x.scatter(1, i, 50.0)), (x, i))
    (got,) = run(edge, (x, i))
    assert_matches(got[:1], [x.scatter(1, i, 0.5)], 0.01)
    assert (got[1].gather(1, i) >= x.max() - 0.01).all(), "it must saturate, not wrap"


def test_an_infinite_scale_from_stock_is_refused():
    with pytest.raises(ValueError, match=r"aten.scatter.value.*toy\.py.* calibrated with an infinite value"):
        lower_quantized_by_stock(lambda x, i: x.scatter(1, i, -torch.inf).softmax(1), distinct()[:2])


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("f", "op"),
    [
        (lambda x, i, s: (x * 2).scatter_reduce(1, i, s, "mean") + 1, "aten.scatter_reduce.two"),
        (lambda x, i, s: (x * 2).scatter_(1, i, 0.5, reduce="add") + 1, "aten.scatter.value_reduce"),
    ],
    ids=["mean", "in_place_legacy"],
)
def test_a_skip_of_the_original_op_keeps_it_on_the_cpu(f, op):
    edge = check(Fn(f), repeated(), skip_node_op_set={op}, whole=False)
    assert "aten.scatter_add.default" in cpu_ops(edge) and len(delegates(edge)) == 2


def test_a_reduction_over_the_dense_limit_says_why_it_is_on_the_cpu(monkeypatch):
    monkeypatch.setattr(scatter_reduction, "DENSE_LIMIT", 10)
    inputs = torch.randn(4), torch.randint(4, (4,)), torch.randn(4)
    edge = check(Fn(lambda x, i, s: x.scatter_reduce(0, i, s, "amax") + 1), inputs, whole=False)
    assert {cpu_reason(node).cause for node in cpu_nodes(edge)} == {Cause.SIZE_LIMIT}


def test_inputs_that_no_qnn_op_reads():
    def f(x, unread, unread_index, y):
        copy = torch.ops.aten.copy
        return torch.zeros_like(x) + y, copy(unread, y * 2), copy(unread_index, y.argmax(1))

    inputs = torch.rand(4, 8), torch.rand(4, 8), torch.zeros(4, dtype=torch.long), torch.rand(4, 8)
    with etnpu.installed(fold_constants=False):
        check(Fn(f), inputs, whole=True)


def test_a_buffer_that_is_only_overwritten():
    net = Net(lambda m, x: m.last.copy_(x * 2) + 1, last=torch.zeros(4))
    check(net, (torch.randn(4),), whole=True, more_inputs=[(torch.randn(4),)])
