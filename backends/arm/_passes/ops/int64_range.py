"""Keeps int64 constants that int32 cannot hold away from TOSA, where every int64 constant becomes int32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.arm import stock
from etnpu.exir.graph.provenance import describe

_INT32 = torch.iinfo(torch.int32)
_IS_WIDE = "etnpu_exceeds_int32"


def marking_wide_constants(make_fake: Callable[[ExportedProgram], ExportedProgram]) -> Callable[..., ExportedProgram]:
    """Extends `get_fake_program`, which makes the copy without data that a partitioner sees."""

    @functools.wraps(make_fake)
    def get_fake_program(program: ExportedProgram) -> ExportedProgram:
        fake, stored = make_fake(program), {**program.state_dict, **program.constants}
        for node, spec in zip(fake.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
            value = stored.get(spec.target or "")
            if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_wide(value):
                node.meta[_IS_WIDE] = True
        return fake

    return get_fake_program


def is_marked_wide(node: Node) -> bool:
    return bool(node.meta.get(_IS_WIDE))


class CastInt64BuffersToInt32Pass(stock.CastInt64BuffersToInt32Pass):
    """Names the reader of a buffer that does not fit, and the way out."""

    def _assert_within_int32(self, tensor: torch.Tensor, node: Node) -> None:
        if _is_wide(tensor):
            raise ValueError(
                f"The int64 buffer '{node.name}' holds {int(tensor.min())} to {int(tensor.max())}, and TOSA needs it "
                f"as int32 for {describe(next(iter(node.users)))}. Store it as a float, or bring it into int32's range."
            )


def _is_wide(tensor: Any) -> bool:
    if tensor.dtype != torch.int64 or tensor.is_meta or not tensor.numel():
        return False
    return int(tensor.min()) < _INT32.min or int(tensor.max()) > _INT32.max
