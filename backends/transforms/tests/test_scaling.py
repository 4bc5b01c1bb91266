"""Folding a scale never changes a model's result, and is free where weights or norms can absorb it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch import nn

from etnpu.backends.transforms.precision.scaling import Scaler
from etnpu.exir.graph.op import is_tensor

WIDTH = 4


def written_out_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-2).sqrt()


def heads(x):
    return x.reshape(1, WIDTH, 2, -1).transpose(1, 2)


def write_through_a_view(x, y):
    z = x + y
    z[..., :2].mul_(3)
    return z


def randomized(module):
    for tensor in (*module.parameters(), *(b for b in module.buffers() if b.is_floating_point())):
        tensor.data = torch.rand_like(tensor) + 0.5 if tensor.dim() == 1 else torch.randn_like(tensor) / 2
    return module.eval()


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2),
    lambda: nn.ConvTranspose1d(WIDTH, WIDTH, 1),
    lambda: nn.LayerNorm(WIDTH, eps=0.1),
    lambda: nn.LayerNorm(WIDTH, eps=0.1, elementwise_affine=False),
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.GroupNorm(2, WIDTH, eps=0.1),
    lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    lambda: nn.PReLU(WIDTH),
]
FUNCTIONS = [
    lambda x, y: x + y,
    lambda x, y: torch.sub(x, y, alpha=2),
    lambda x, y: x * y,
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: x @ y / 4,
    lambda x, y: torch.where(y > 0, x, y),
    lambda x, y: x.masked_fill(y > 0, 2.0),
    lambda x, y: torch.cat([x, y], -1).chunk(4, -1)[1].repeat(1, 1, 2),
    lambda x, y: F.scaled_dot_product_attention(heads(x), heads(y), heads(x + y)).transpose(1, 2).flatten(2),
    lambda x, y: (x + y).relu_().add_(y),
    lambda x, y: F.gelu(x),
    lambda x, y: F.leaky_relu(x),
    lambda x, y: F.relu6(x * 4),
    lambda x, y: 1 - x,
    lambda x, y: x.transpose(1, 2),
    lambda x, y: x.flip(-1),
    lambda x, y: F.max_pool1d(F.pad(x, (1, 1), value=0.5), 3, 1),
    lambda x, y: x + y.sum(1, keepdim=True),
    lambda x, y: F.normalize(x + 3, dim=-1),
    lambda x, y: written_out_norm(x),
    write_through_a_view,
]


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(randomized(step()) if step in LAYERS else nn.Identity() for step, _ in steps)

    def forward(self, x):
        values = [x]
        for layer, (step, back) in zip(self.layers, self.steps):
            values.append(layer(values[-1]) if step in LAYERS else step(values[-1], values[-1 - back % len(values)]))
        return values[-1], values[len(values) // 2]


def traced(model, *inputs):
    return torch.export.export(model.eval(), inputs).module(check_guards=False)


def values_of(module, *inputs):
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    return interpreter.env


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(LAYERS + FUNCTIONS), st.integers(0, 3)), min_size=2, max_size=7))
@torch.no_grad()
def test_scaling_any_tensor_leaves_the_result(steps):
    torch.manual_seed(0)
    model, x = Chain(steps).double(), torch.randn(1, WIDTH, WIDTH).double()
    wanted, module = model(x), traced(model, x)
    seeds = [n for n in module.graph.nodes if n.op == "call_function" and is_tensor(n)]
    for at in torch.randperm(len(seeds))[:6].tolist():
        seed, scaler = seeds[at], Scaler(module)
        scale = (torch.tensor(-3.0), torch.arange(WIDTH) - 1.0, torch.arange(WIDTH)[:, None] - 2.0)[at % 3]
        if scaling := scaler.plan(seed, scale):
            before = values_of(module, x)[seed]
            scaler.apply(scaling)
            module.recompile()
            torch.testing.assert_close(module(x), wanted)
            if not scaler.is_overwritten(seed):
                torch.testing.assert_close(values_of(module, x)[seed], before * 2**scale)
    torch.testing.assert_close(model(x), wanted, rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, WIDTH), norm
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, ids):
        stream = self.table(ids)
        x = self.norm(stream)
        return self.norm(stream + self.down(F.silu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize("norm", [nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), written_out_norm])
@torch.no_grad()
def test_a_residual_stream_is_scaled_for_free_and_to_the_bit(norm):
    model, ids = Block(norm), torch.arange(8)[None]
    module = traced(model, ids)
    scaler = Scaler(module)
    stream = next(n for n in module.graph.nodes if n.target is torch.ops.aten.embedding.default)
    scaler.apply(scaler.plan(stream, -4, only_free=True))
    module.recompile()
    assert torch.equal(values_of(module, ids)[stream], model.table(ids) / 16)
    assert torch.equal(module(ids), model(ids))


@pytest.mark.parametrize(
    ("between", "is_free"),
    [
        (torch.relu, True),
        (lambda x: F.scaled_dot_product_attention(*[torch.eye(WIDTH).expand(1, 2, -1, -1)] * 2, heads(x)), True),
        (F.gelu, False),
    ],
)
def test_channels_are_scaled_for_free_only_through_ops_that_commute(between, is_free):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            y = between(self.first(x))
            return self.second(y.transpose(1, 2).flatten(2) if y.dim() == 4 else y)

    module = traced(Pair(), torch.randn(1, WIDTH, WIDTH))
    hidden = module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[-1].args[0]
    assert (Scaler(module).plan(hidden, torch.arange(WIDTH), only_free=True) is not None) == is_free
