"""The shared formulas equal eager for any shapes and dims, and the tracer declines what it cannot build."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.ops.spectral import LONGEST_TRANSFORM
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.rewrite.tracing import Untraceable, traced
from etnpu.backends.transforms.tests.rewriting import assert_same, calls, op_names, rewritten
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.options import Options
from etnpu.exir.tests.toy import Fn, Net


def with_rules(model, inputs):
    module = rewritten(model, inputs)
    apply_rules(module, SHARED.rules_for({"every backend"}, Options(), Stage.EXPORT))
    module.graph.lint()
    return module


def assert_rewritten(model, inputs, *gone):
    module = with_rules(model, inputs)
    assert set(gone).isdisjoint(op_names(module))
    assert_same(model, module, inputs, rtol=1e-4, atol=1e-4)


# `x` has rank 3 and many ties, `d` is one of its dims, and `n` is from 1 to 6.
CALLS = {
    "prod cumprod logcumsumexp cummax cummin": lambda x, d, n: (
        *(x.prod(d, n > 3), x.long().cumprod(d), x.logcumsumexp(d), x.cummax(d), (x > 0).cummin(d)),
    ),
    "median mode quantile": lambda x, d, n: (x.median(d, n > 3), x.mode(d), x.quantile(n / 7, d)),
    "histc bucketize isin": lambda x, d, n: (
        *(x.histc(n), x.long().float().histc(n, -1, 2), torch.bucketize(x, torch.arange(n) - 2.0, right=d < 0)),
        torch.isin(x, x[0, 0] + n),
    ),
    "adaptive_max_pool2d max_pool2d_with_indices": lambda x, d, n: (
        F.adaptive_max_pool2d(x, (n, 2), True),
        F.max_pool2d(x.repeat(1, 5, 5), (2, 3), n, 1, (1, 2), d < 0, return_indices=True),
    ),
    "fft_rfft fft_irfft fft_ifft2 fft_hfft complex": lambda x, d, n: (
        torch.fft.irfft(torch.fft.rfft(x, n, d, "ortho"), n + 2, d),
        torch.view_as_real(torch.fft.ifft2(torch.complex(x, x * x), (n, 3), norm="forward")),
        torch.fft.hfft(x, n + 1, d),
    ),
    "stft istft": lambda x, d, n: torch.istft(
        torch.stft(x.flatten().repeat(20), 14 + 2 * d, n, normalized=n > 3, return_complex=True) * 2j,
        *(14 + 2 * d, n),
        length=20 * x.numel() - 3,
    ),
    "index_fill masked_scatter diag_embed pad": lambda x, d, n: (
        *(x.index_fill(d, torch.tensor([-1]), n), x.masked_scatter(x[0] > 0, x + n), x.diag_embed(d)),
        F.pad(x, (n, 0, 1, 2), "replicate"),
    ),
}


@pytest.mark.one_in(3)
@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("names", CALLS)
@settings(max_examples=3)
@given(st.lists(st.integers(1, 5), min_size=3, max_size=3), st.integers(-3, 2), st.integers(1, 6), st.integers(0, 99))
def test_a_formula_equals_eager(names, shape, dim, number, seed):
    torch.manual_seed(seed)
    x = torch.randint(-2, 3, shape).float()
    assert_rewritten(lambda x: CALLS[names](x, dim, number), (x,), *names.split())


@settings(max_examples=3)
@given(st.sampled_from([nn.GRU, nn.LSTM, nn.RNN]), st.integers(1, 2), st.lists(st.booleans(), min_size=3, max_size=3))
@torch.no_grad()
def test_recurrent_layers_equal_eager(kind, layers, flags):
    layer = kind(3, 4, layers, **dict(zip(("bias", "batch_first", "bidirectional"), flags)))
    assert_rewritten(layer, (torch.randn(2, 3, 3),), "gru", "lstm", "rnn_tanh")


def test_a_complex_weight_is_split():
    mixed = lambda m, x: torch.fft.irfft(torch.einsum("bik,iok->bok", torch.fft.rfft(x), m.weight))
    model = Net(mixed, weight=torch.randn(3, 2, 5, dtype=torch.complex64))
    assert_rewritten(model, (torch.randn(2, 3, 8),), "fft_rfft", "complex")


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: torch.fft.rfft(x) * 2, 8),
        (lambda x: torch.fft.rfft(x).log().real, 8),
        (lambda x: torch.fft.rfft(x).abs(), LONGEST_TRANSFORM + 1),
    ],
)
def test_complex_ops_are_rewritten_all_or_none(function, size):
    inputs = (torch.randn(size),)
    assert op_names(with_rules(function, inputs)) == op_names(rewritten(function, inputs))


def test_a_bincount_of_an_asserted_length():
    def counted(i):
        counts = i.bincount(minlength=5)
        torch._check(counts.shape[0] == 5)
        return counts * 2

    assert_rewritten(counted, (torch.tensor([3, 0, 3]),), "bincount", "sym_size")


def test_a_rewrite_that_is_too_large_leaves_the_op_with_the_reason():
    [isin] = calls(with_rules(torch.isin, (torch.arange(3000), torch.arange(3000))))
    assert cpu_reason(isin).cause == Cause.SIZE_LIMIT


def trace_in_place_of_tanh(function):
    module = rewritten(torch.tanh, (torch.randn(4),))
    [node] = calls(module)
    build = Builder(node)
    build.replace_with(traced(Op(node), build, function, node.args[0]))
    module.recompile()
    return module


def test_a_write_to_a_temporary_becomes_a_functional_op():
    function = lambda x: x.clone().add_(torch.arange(4.0) * 2).relu_() + x
    module = trace_in_place_of_tanh(function)
    assert op_names(module) == ["add", "relu", "add"]
    assert_same(Fn(function), module, (torch.randn(4),))


@pytest.mark.parametrize("function", [lambda x: x.add_(1), lambda x: ((y := x * 2)[:2].add_(1), y)[1]])
def test_a_write_that_another_tensor_sees_is_not_traced(function):
    with pytest.raises(Untraceable):
        trace_in_place_of_tanh(function)
