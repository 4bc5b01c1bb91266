"""Random edge graphs of permutes, views and the ops they cross, built without tracing."""

import math
import operator

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Graph, GraphModule

aten = exir_ops.edge.aten
PERMUTE, VIEW = aten.permute_copy.default, aten.view_copy.default


class Builder:
    """Each node's `val` is its real value, so eager's answer is known as the graph grows."""

    def __init__(self):
        self.graph, self.root, self.inputs = Graph(), torch.nn.Module(), []

    def input(self, *shape):
        with self.graph.inserting_before(
            next((n for n in self.graph.nodes if n.op != "placeholder"), self.graph._root)
        ):
            node = self.graph.placeholder(f"x{len(self.inputs)}")
        node.meta["val"] = torch.randn(shape)
        self.inputs.append(node.meta["val"])
        return node

    def constant(self, *shape):
        name = f"c{len(self.graph.nodes)}"
        self.root.register_buffer(name, torch.randn(shape))
        node = self.graph.create_node("get_attr", name)
        node.meta["val"] = getattr(self.root, name)
        return node

    def __call__(self, op, *args, **kwargs):
        node = self.graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*torch.fx.node.map_arg(args, lambda n: n.meta["val"]), **kwargs)
        return node

    def permute(self, x, *order):
        return self(PERMUTE, x, list(order))

    def view(self, x, *shape):
        return self(VIEW, x, list(shape))

    def item(self, results, index):
        return self(operator.getitem, results, index)

    def fixed(self, x):
        """An op that nothing crosses, and whose result depends on the layout."""
        return self(aten.roll.default, x, [1])

    def finish(self, *outputs):
        self.graph.output(outputs)
        module = GraphModule(self.root, self.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module, self.inputs


def shape_of(node):
    return tuple(node.meta["val"].shape)


def random_shape(rng, count, max_rank=5):
    shape = [1] * rng.randint(1, max_rank)
    for prime in (2, 3, 5, 7, 11, 13):
        while count % prime == 0:
            shape[rng.randrange(len(shape))] *= prime
            count //= prime
    shape[0] *= count
    return tuple(shape)


def _partner(rng, build, pool, x):
    """A tensor that broadcasts with x: one from the graph if it can be rearranged to fit, or else a new one."""
    shape = shape_of(x)
    other = rng.choice(pool)
    if sorted(shape_of(other)) == sorted(shape):
        dims = rng.sample(range(len(shape)), len(shape))
        order = [dims.pop(next(i for i, d in enumerate(dims) if shape_of(other)[d] == size)) for size in shape]
        return build.permute(other, *order) if order != sorted(order) else other
    if math.prod(shape_of(other)) == math.prod(shape):
        return build.view(other, *shape)
    smaller = [size if rng.random() < 0.6 else 1 for size in shape[rng.choice([0, 0, 1, len(shape)]) :]]
    return rng.choice([build.input, build.constant])(*smaller)


def _grow(rng, build, pool, x):
    shape = shape_of(x)
    rank, dim = len(shape), rng.randrange(len(shape))
    signed, start = dim - rank * rng.randint(0, 1), rng.randrange(shape[dim])
    keepdim = rank == 1 or rng.random() < 0.6
    dims = rng.sample(range(rank), rng.randint(1, max(1, rank - 1)))
    permute = lambda: build.permute(x, *rng.sample(range(rank), rank))
    view = lambda: build.view(x, *random_shape(rng, math.prod(shape)))
    binary = lambda: build(rng.choice([aten.add.Tensor, aten.sub.Tensor]), x, _partner(rng, build, pool, x))
    same_shape = [other for other in pool if shape_of(other) == shape]
    sizes = [size for size in (start, shape[dim] - start) if size]
    item = lambda node: build.item(node, rng.randrange(len(node.meta["val"])))
    choices = [
        *[permute] * 9,
        *[view] * 4,
        *[binary] * 5,
        lambda: build(aten.tanh.default, x),
        lambda: build(aten.where.self, build(aten.gt.Scalar, x, 0.1), x, _partner(rng, build, pool, x)),
        lambda: build.fixed(x),
        lambda: build(aten.cat.default, [x, *rng.choices(same_shape, k=rng.randint(1, 2))], signed),
        lambda: build(
            aten.slice_copy.Tensor, x, signed, start - shape[dim] * rng.randint(0, 1), start + rng.randint(1, 4)
        ),
        lambda: build(aten.slice_copy.Tensor, x, dim, start, None, 2),
        lambda: item(build(aten.split_with_sizes_copy.default, x, sizes, signed)),
        lambda: build(aten.constant_pad_nd.default, x, [rng.randint(0, 1) for _ in range(2 * dim + 2)], 0.5),
        lambda: build(rng.choice([aten.mean.dim, aten.amax.default, aten.sum.dim_IntList]), x, dims, keepdim),
        lambda: build.item(build(aten.max.dim, x, signed, keepdim), 0),
        lambda: build(aten._softmax.default, x, signed, False),
        lambda: build(aten.cumsum.default, x, signed),
        lambda: build(aten.flip.default, x, dims),
        lambda: build(aten.repeat.default, x, [2 if d == dim else 1 for d in range(rank)]),
        lambda: build(aten.expand_copy.default, x, [2 if (d, s) == (dim, 1) else -1 for d, s in enumerate(shape)]),
        lambda: build(aten.select_copy.int, x, signed, start) if rank > 1 else x,
        lambda: build(aten.unsqueeze_copy.default, x, dim) if rank < 5 else x,
    ]
    return rng.choice(choices)()


def random_graph(rng, size=16):
    build = Builder()
    pool = [build.input(*random_shape(rng, rng.choice([12, 16, 24, 36]), 4)) for _ in range(rng.randint(1, 2))]
    for _ in range(size):
        node = _grow(rng, build, pool, rng.choice(pool[-3:] if rng.random() < 0.8 else pool))
        if node.meta["val"].numel() < 2000:
            pool.append(node)
    return build.finish(pool[-1], *rng.choices(pool, k=rng.randint(0, 3)))


def nodes_of(module, op):
    return module.graph.find_nodes(op="call_function", target=op)


def transposed_bytes(module):
    """Of permutes that move elements. It shares no code with the pass."""
    moves = lambda n: (real := [d for d in n.args[1] if shape_of(n.args[0])[d] != 1]) != sorted(real)
    return sum(n.meta["val"].numel() * n.meta["val"].element_size() for n in nodes_of(module, PERMUTE) if moves(n))
