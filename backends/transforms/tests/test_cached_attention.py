"""Attention over a cache is rewritten exactly: for any positions, masks and ways to write it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu.backends.transforms.attention.rewrite import AttendToCaches
from etnpu.backends.transforms.narrow_work import NarrowWork
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import shape_of
from etnpu.exir.tests.toy import Net

LENGTH, DEPTH = 7, 4


class Attention(nn.Module):
    def __init__(self, groups, repeats, is_fused, assigns, has_positions_first):
        super().__init__()
        self.repeats, self.is_fused, self.assigns, self.dim = repeats, is_fused, assigns, 2 - has_positions_first
        shape = (1, LENGTH, groups, DEPTH) if has_positions_first else (1, groups, LENGTH, DEPTH)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(shape))

    def stored(self, cache, rows, positions):
        rows = rows.transpose(2, self.dim)
        if self.assigns:
            cache[(*[slice(None)] * self.dim, positions)] = rows
        else:
            cache.index_copy_(self.dim, positions, rows)
        heads = cache.transpose(2, self.dim)[:, :, None]
        return heads.expand(-1, -1, self.repeats, -1, -1).flatten(1, 2)

    def forward(self, q, k, v, positions, mask):
        k, v = self.stored(self.keys, k, positions), self.stored(self.values, v, positions)
        if self.is_fused:
            return F.scaled_dot_product_attention(q, k, v, mask)
        return ((q @ k.mT).div(2).masked_fill(~mask, torch.finfo().min)).softmax(-1) @ v


class OneGroupAtATime(AttendToCaches):
    def groups_at_once(self, sizes):
        return 1


@pytest.mark.slow
@settings(max_examples=16)
@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 3), st.tuples(*[st.booleans()] * 4), st.randoms())
@torch.no_grad()
def test_it_is_exact_and_no_product_waits_for_the_write(groups, repeats, tokens, flags, random):
    def call():
        mask = torch.rand(tokens, LENGTH) > 0.5
        mask[:, random.randrange(LENGTH)] = True
        positions = torch.tensor([random.randrange(LENGTH) for _ in range(tokens)])  # They may repeat.
        return *(torch.randn(1, n, tokens, DEPTH) for n in (groups * repeats, groups, groups)), positions, mask

    model = Attention(groups, repeats, *flags[:3])
    module = torch.export.export(copy.deepcopy(model), call()).module(check_guards=False)
    (OneGroupAtATime if flags[3] else AttendToCaches)().call(module)
    writes = [n for n in module.graph.nodes if is_op(n, torch.ops.aten.index_put, torch.ops.aten.index_copy)]
    writes = [node for node in writes if len(shape_of(node)) == 4]
    for node in writes:
        writes += [user for user in node.users if user not in writes]
    assert writes and not any(is_op(n, Kind.MATMUL, torch.ops.aten.scaled_dot_product_attention) for n in writes)
    for inputs in (call() for _ in range(3)):
        torch.testing.assert_close(module(*inputs), model(*inputs), atol=1e-5, rtol=0)


@settings(max_examples=10)
@given(st.integers(0, 5), st.integers(1, 2), st.booleans())
@torch.no_grad()
def test_only_the_rows_that_are_kept_are_computed(start, count, selects):
    def last_rows(m, x):
        logits = m.head(m.norm(x.cumsum(1) * x[:, :1])).tanh()
        return logits[:, start] if selects else logits[:, start : start + count]

    model, x = Net(last_rows, norm=nn.LayerNorm(16), head=nn.Linear(16, 64)), torch.randn(1, 8, 16)
    module = torch.export.export(model, (x,)).module(check_guards=False)
    NarrowWork().call(module)
    (head,) = (node for node in module.graph.nodes if is_op(node, torch.ops.aten.linear))
    assert shape_of(head)[1] == (1 if selects else count)
    torch.testing.assert_close(module(x), model(x))
