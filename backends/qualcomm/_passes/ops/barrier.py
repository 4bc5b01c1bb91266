"""Keeps HTP from fusing two ops that it gets wrong together."""

import torch
from torch.fx import Node

from etnpu.exir.graph.builder import Builder


def barrier(build: Builder, node: Node) -> Node:
    """`max(x, x)`: the same values, by an op that HTP does not remove."""
    return build(torch.ops.aten.maximum.default, node, node)
