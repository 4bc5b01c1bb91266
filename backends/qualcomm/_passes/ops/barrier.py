"""Keeps HTP from fusing two ops that it gets wrong together."""

import torch
from torch.fx import Node

from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.op import Op


def barrier(build: Builder, node: Node) -> Node:
    """`max(x, x)`: the same values, by an op that HTP does not remove."""
    return build(torch.ops.aten.maximum.default, node, node)


def encoded_barrier(build: Builder, operand: Op) -> Node:
    """For the stages at which each op has its encoding."""
    return build.encode(barrier(build, operand.node), operand.encoding)
