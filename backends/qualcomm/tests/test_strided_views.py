"""Strided views and tensors of high rank on the emulator. Each model holds many, since compiling is the cost."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from etnpu.backends.qualcomm.tests.harness import check, lower
from etnpu.backends.transforms.strided_plan.strided_view import View
from etnpu.backends.transforms.tests.strided_models import READS, WRITES
from etnpu.backends.transforms.tests.strided_strategies import take
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, Net, cpu_nodes, delegated_ops

pytestmark = pytest.mark.usefixtures("installed")
MODES = ["fp16", "8a8w", "16a8w"]


def each(functions):
    return Fn(lambda x: [f(x) + 1 for f in functions])


def random_view(rng, storage_size):
    while True:
        dims = [(rng.randint(1, 5), rng.choice([0, 1, 2, 3, 6, 7, 12, 24, 30])) for _ in range(rng.randint(1, 4))]
        if (view := View.of_dims(dims, rng.randrange(storage_size))).fits(storage_size):
            return view


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", MODES)
def test_a_seeded_sample_of_views_of_views(mode):
    rng = random.Random(mode)
    bases = [lambda x: x, lambda x: x[1:, ::2], lambda x: x.transpose(0, 2) * 2, lambda x: x[:1].expand(3, -1, -1)]
    sample = [(base, random_view(rng, 120)) for base in bases * (2 if mode == "fp16" else 1)]
    check(Fn(lambda x: [take(base(x), view) + 1 for base, view in sample]), (torch.randn(4, 5, 6),), mode, whole=True)


@pytest.mark.slow
def test_every_kind_of_read():
    check(each(READS.values()), (torch.randn(4, 8),), whole=True, more_inputs=[(torch.randn(4, 8),)])


def test_every_kind_of_write():
    check(each(WRITES.values()), (torch.randn(4, 8),), whole=True, plain=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("mode", "name"), [("8a8w", "through_the_view"), ("16a8w", "through_unfold")])
def test_a_quantized_write(mode, name):
    check(each([WRITES[name]]), (torch.randn(4, 8),), mode, whole=True)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bool])
def test_integers_and_booleans_are_exact(dtype):
    f = lambda x: [READS[name](x) for name in ("transpose", "overlap", "interleaved", "expanded", "scatter")]
    x = torch.rand(4, 8) > 0.5 if dtype is torch.bool else torch.randint(-(2**30), 2**30, (4, 8), dtype=dtype)
    check(Fn(f), (x,), whole=dtype is not torch.bool)


def test_inputs_that_are_not_contiguous_are_addressed_in_memory_order():
    inputs = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(4, 8).t()
    f = lambda image, matrix: (image.as_strided((6, 7), (11, 2), 3) + 1, matrix.as_strided((3, 4), (5, 2), 3) + 1)
    check(Fn(f), inputs, whole=False)


def test_a_buffer_written_through_a_view_keeps_its_state():
    def f(m, x):  # A `.pte` holds no first value for a mutable buffer, so the first call sets one.
        diagonal = m.state.as_strided((4,), (9,))
        return diagonal.copy_(torch.where(x < 0, x, diagonal + x)) * 2

    check(Net(f, state=torch.zeros(4, 8)), (-torch.rand(4),), more_inputs=[(torch.rand(4),)] * 2)


def test_a_large_permutation_and_audio_frames_need_no_index_table():
    f = lambda x, audio: (x.as_strided((32, 32, 16), (32, 1, 1024)) + 1, audio.unfold(0, 400, 160) + 1)
    edge = check(Fn(f), (torch.randn(16, 32, 32), torch.randn(4000)), whole=True)
    assert not any("index" in op for op in delegated_ops(edge))
    assert len(edge.to_executorch().buffer) < 100_000


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_two_by_two_overlapping_windows_do_not_crash_the_compiler(mode):
    model = Net(lambda m, x: m.conv(x).unfold(2, 6, 4).unfold(3, 6, 4).reshape(8, 4, 36), conv=nn.Conv2d(4, 8, 1))
    check(model, (torch.randn(1, 4, 10, 10),), mode, whole=True)


def test_dynamic_sizes_are_right_on_the_cpu():
    def f(x):
        y = x.t() * 2
        y[1:].as_strided((x.shape[0],), (8,)).add_(3)
        return y.as_strided((x.shape[0], 3), (8, 2), 1), x.unfold(0, 2, 1)

    rows = (({0: torch.export.Dim("rows", min=4, max=16)},),)
    check(Fn(f), (torch.randn(5, 8),), dynamic_shapes=rows, more_inputs=[(torch.randn(9, 8),)], whole=False)


def test_a_view_that_needs_too_long_a_table_is_right_on_the_cpu_and_says_why():
    edge = check(Fn(lambda x: (x * 2).as_strided((1100, 1000), (101, 100), 3)), (torch.randn(220_000),), whole=False)
    (reason,) = {cpu_reason(node) for node in cpu_nodes(edge) if "as_strided" in node.name}
    assert reason.cause is Cause.SIZE_LIMIT
    assert "1,100,000 indices" in reason.detail


@pytest.mark.parametrize(("mode", "plain"), [("fp16", False), ("fp16", True), ("8a8w", False)])
def test_reading_past_an_input_is_refused_at_every_entry_point(mode, plain):
    model = Fn(lambda x: x.as_strided((4, 8), (8, 1)) + 1)
    with pytest.raises(ValueError, match=r"node 'as_strided' .*\.py:\d+.*size \[4, 8\], stride \[8, 1\], offset 0"):
        lower(model, (torch.randn(4, 8)[:2],), mode, plain=plain)


def high_rank(m, x):
    y = x.view(2, 3, 2, 4, 3, 2)
    windows = y.permute(0, 1, 3, 2, 4, 5).reshape(24, 12)
    shuffled = y.permute(5, 3, 1, 4, 2, 0).softmax(2).flatten(2)
    gated = (y * y[:1, :, :1, :, :1].sigmoid()).mean((1, 3))
    joined = torch.stack([y[0], m.fc(y)[1]], 2).flatten(1)
    return windows, shuffled, gated, joined, F.pad(y, (0, 0, 1, 1)).flatten(3)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_chains_of_rank_six_stay_in_one_delegate(mode):
    check(Net(high_rank, fc=nn.Linear(2, 2)), (torch.randn(12, 24),), mode, whole=True)


def test_a_window_partition_in_sixteen_bits():
    f = lambda x: x.relu().view(2, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(8, 16, 8) * 2
    check(Fn(f), (torch.randn(2, 8, 8, 8),), "16a8w", whole=True, plain=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "8a8w"])
def test_ranks_that_only_decomposition_shows(mode):
    f = lambda x: (x.repeat_interleave(2, 1) + 1, torch.einsum("abcde,abfdg->acfeg", x, x))
    check(Fn(f), (torch.randn(2, 3, 2, 4, 3),), mode, whole=True)


def test_ops_that_htp_runs_only_in_four_dims():
    def f(m, x):
        ops = torch.tanh, torch.sin, torch.neg, F.elu, F.hardswish, F.softplus, m.norm, lambda x: x.abs().sqrt()
        return [op(x) for op in ops], x.cumsum(1), x.log_softmax(2), x.maximum(x[0]), F.pixel_shuffle(x, 2)

    check(Net(f, norm=nn.LayerNorm(3)), (torch.randn(2, 3, 4, 2, 3),), whole=True)


def test_scaling_five_dims_and_then_reshaping_compiles():
    f = lambda x: ((x * 4).reshape(12, 12), (x / 3).tanh(), (0.5 * x).flatten(0, 1))
    check(Fn(f), (torch.randn(2, 3, 2, 4, 3),), whole=True)


def test_only_the_reshapes_of_inputs_and_outputs_of_rank_six_are_on_the_cpu():
    edge = check(Fn(lambda x: x.permute(5, 3, 1, 4, 2, 0).tanh()), (torch.randn(2, 3, 2, 4, 3, 2),), whole=False)
    assert [node.target.__name__ for node in cpu_nodes(edge)] == ["aten.view_copy.default"] * 2
