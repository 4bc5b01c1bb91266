"""The tensors that hold the values of a cache, and so need one encoding."""

from __future__ import annotations

import dataclasses

import torch
from torch.fx import GraphModule, Node

from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.kinds import Kind, is_op
from etnpu.exir.graph.op import Op, is_float_tensor

aten = torch.ops.aten

CACHE_BITS = "etnpu_cache_bits"  # The note on the state of a cache that says how wide its codes are.
_MOVES = Kind.MOVE | Kind.COPY
_WRITES = aten.index_put.default, aten.index_copy.default, aten.slice_scatter.default, aten.cat.default


@dataclasses.dataclass
class Cache:
    """State that is only moved, written to, and read as the second operand of products."""

    state: Node
    members: set[Node]  # The ops that move its values or its new rows.
    entries: list[tuple[Node, Node]]  # Each tensor of new values, with the op through which it comes in.
    products: list[Node]


def find_caches(module: GraphModule) -> list[Cache]:
    stored = stored_values(module)
    states = (
        node for node in module.graph.find_nodes(op="get_attr") if is_float_tensor(node) and stored.is_state(node)
    )
    return list(filter(None, map(_cache_of, states)))


def _cache_of(state: Node) -> Cache | None:
    if not (followers := _followers(state)):
        return None
    members, products = followers
    entries = []
    for write in [node for node in sorted(members) if is_op(node, *_WRITES, aten.copy_.default)]:
        for rows in [each for each in write.all_input_nodes if is_float_tensor(each) and each is not state]:
            first = write
            while rows not in members and is_op(rows, _MOVES) and _followers(rows):
                rows, first = rows.all_input_nodes[0], rows
            if rows in members or rows is state:
                continue
            for user in [user for user in rows.users if user not in members or user is first]:
                if _is_product(user, rows):
                    products.add(user)
                elif user is not first and not (is_op(user, _MOVES) and _followers(user)):
                    continue
                elif user is not write:
                    further, readers = _followers(user) or (set(), set())
                    members, products = members | further | {user}, products | readers
                entries.append((rows, user))
    return Cache(state, members, list(dict.fromkeys(entries)), sorted(products))


def _followers(start: Node) -> tuple[set[Node], set[Node]] | None:
    """The ops that move the values of `start`, and the products that read those. None if anything else does."""
    members, products, pending = set[Node](), set[Node](), [start]
    while pending:
        for user in (node := pending.pop()).users:
            if _is_product(user, node):
                products.add(user)
            elif not is_op(user, _MOVES, *_WRITES, aten.copy_.default) or Op(user).get("accumulate"):
                return None
            elif user not in members:
                members.add(user)
                pending.append(user)
    return members, products


def _is_product(user: Node, operand: Node) -> bool:
    return is_op(user, Kind.MATMUL) and user.args[1] is operand and user.args[0] is not operand
