"""Programs to lower with and without the speed-ups, and a backend that takes any op."""

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data, tag_mutated_buffer
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from etnpu.exir.partition import find_partitions
from etnpu.exir.tests.toy import Net, param

SHAPE = (2, 4, 4)


def _without_gradients(m, a, b):
    with torch.no_grad():
        return a.cos() * b


# Each takes the module and two tensors of SHAPE, and gives another.
PURE = {
    "add": lambda m, a, b: a + b,
    "scalars": lambda m, a, b: 2 - a * 0.5,
    "promotion": lambda m, a, b: a + b.int(),
    "transpose": lambda m, a, b: a.transpose(1, 2),
    "reshape": lambda m, a, b: a.reshape(8, 4).view(SHAPE),
    "contiguous": lambda m, a, b: a.contiguous(),
    "same_dtype": lambda m, a, b: a.float(),
    "detach": lambda m, a, b: a.detach(),
    "dropout": lambda m, a, b: F.dropout(a, training=False),
    "matmul": lambda m, a, b: a @ b,
    "weight_view": lambda m, a, b: a @ m.weight.t(),
    "weight_first": lambda m, a, b: m.weight[None, :][0] @ a + m.weight.detach() @ b,
    "linear": lambda m, a, b: m.linear(a),
    "tied": lambda m, a, b: m.tied(a),
    "layer_norm": lambda m, a, b: m.norm(a),
    "batch_norm": lambda m, a, b: m.batch_norm(a),
    "conv": lambda m, a, b: m.conv(a),
    "attention": lambda m, a, b: F.scaled_dot_product_attention(a, b, b, is_causal=True),
    "einsum": lambda m, a, b: torch.einsum("bij,bkj->bik", a, b),
    "chunks": lambda m, a, b: torch.cat(a.chunk(2, -1)[::-1], -1),
    "unbind": lambda m, a, b: torch.stack(a.unbind(1), 2),
    "maximum": lambda m, a, b: a.max(1, keepdim=True).values + b,
    "pool": lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    "resize": lambda m, a, b: F.interpolate(a[None, :, ::2, ::2], scale_factor=2.0)[0],
    "channels_last": lambda m, a, b: a[None].contiguous(memory_format=torch.channels_last).sin()[0],
    "mask": lambda m, a, b: a.masked_fill(b > 0, -1.5),
    "factories": lambda m, a, b: torch.ones_like(a) + torch.arange(4) + b.new_zeros(4),
    "buffer": lambda m, a, b: a * m.state,
    "buffer_view": lambda m, a, b: m.state.transpose(1, 2),
    "constant": lambda m, a, b: a + torch.tensor([1.0, 2.0, 3.0, 4.0]),
    "no_grad": _without_gradients,
    "local_write": lambda m, a, b: (a + 1).relu_().mul_(b),
}
WRITING = {
    "write": lambda m, a, b: a.mul_(2),
    "write_row": lambda m, a, b: (a[0].add_(1), a)[1],
    "write_buffer": lambda m, a, b: m.state.add_(a.detach()) + b,
    "write_buffer_row": lambda m, a, b: m.state[0].add_(1) + b,
    "write_cache": lambda m, a, b: m.state.float().index_copy_(1, torch.arange(2), a[:, :2].detach())[0] + b,
    "overwrite_buffer": lambda m, a, b: m.state.copy_(a.detach().sin()) + b,
}
STEPS = {**PURE, **WRITING}


def export(steps, **options):
    """Each step is a name in STEPS and how far back its two operands are. Also returns the value before last."""

    def forward(m, x, y):
        values = [x, y.transpose(1, 2)]
        for name, *back in steps:
            values.append(STEPS[name](m, *(values[-1 - distance % len(values)] for distance in back)))
        return values[-1], values[-2].sum()

    torch.manual_seed(0)
    linear, tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    tied.weight = linear.weight
    layers = {"norm": nn.LayerNorm(4), "batch_norm": nn.BatchNorm1d(4), "conv": nn.Conv1d(4, 4, 1)}
    model = Net(forward, linear=linear, tied=tied, weight=param(4, 4), state=torch.randn(SHAPE), **layers)
    return torch.export.export(model.eval(), (torch.randn(SHAPE), torch.randn(SHAPE)), **options)


def chain(*names):
    return [(name, 0, 1) for name in names]


def steps_of(names, most):
    return st.lists(
        st.tuples(st.sampled_from(list(names)), st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=most
    )


class ListingBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(str(edge_program.graph).encode())


class AllBut(Partitioner):
    """Takes every op except those whose position in the graph is in `positions`, modulo 16."""

    def __init__(self, positions):
        self.positions = positions

    def partition(self, exported_program):
        graph = exported_program.graph
        refused = {node for index, node in enumerate(graph.nodes) if index % 16 in self.positions}
        tags = {}
        for number, nodes in enumerate(find_partitions(graph, lambda node: node not in refused)):
            tags[f"part{number}"] = DelegationSpec(ListingBackend.__name__, [])
            for node in nodes:
                node.meta["delegation_tag"] = f"part{number}"
        tag_constant_data(exported_program)
        tag_mutated_buffer(exported_program)
        return PartitionResult(exported_program, tags)
