"""Keeps the results of slow steps in the folder `cache_dir`, under a digest of all that the step reads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import io
import itertools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._compat.private.torch import FakeTensor
from etnpu._files import replacing
from etnpu.exir import options
from etnpu.exir.graph.stored import Stored

_Result = TypeVar("_Result")
_LIBRARIES = "torch", "torchao", "executorch"
# Where a node came from, which decides no result and differs from run to run.
_HISTORY = {
    "from_node",
    "stack_trace",
    "seq_nr",
    "source_fn_stack",
    "torch_fn",
    "tensor_meta",
    "example_value",
    "quantization_annotation",
}
_DIGEST_BYTES = hashlib.sha256().digest_size


def remembered(step: str, given: Any, compute: Callable[[], _Result]) -> _Result:
    """`compute` must depend on nothing but `given` and the options, and return only tensors and plain data."""
    if (folder := options.current().cache_dir) is None:
        return compute()
    settled = dataclasses.replace(options.current(), cache_dir=None, estimate=False)
    path = Path(folder, f"{step}-{_Digest().of((_code(), settled, given)).hex()}")
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return torch.load(io.BytesIO(content), weights_only=True)
    torch.save(result := compute(), written := io.BytesIO())
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines([hashlib.sha256(written.getbuffer()).digest(), written.getbuffer()])
    except OSError as error:
        warnings.warn(f"Cannot write to `cache_dir` {folder}: {error.strerror}.", stacklevel=1)
    return result


@functools.cache
def _code() -> list[Any]:
    package = Path(importlib.import_module("etnpu").__path__[0])
    sources = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    own = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources) if path.suffix == ".py")).digest()
    return [own, *map(metadata.version, _LIBRARIES)]


class _Digest:
    """What it does not know counts by its `repr`. Where that has an address, the result is computed anew."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            if id(value) not in self._tensors:
                content = (
                    value.detach()
                    .clone(memory_format=torch.contiguous_format)
                    .reshape(-1)
                    .view(torch.uint8)
                    .numpy()
                    .data
                )
                self._tensors[id(value)] = value, hashlib.sha256(content).digest()
            return self.of((value.dtype, value.shape, self._tensors[id(value)][1]))
        if (parts := _parts(value)) is None:
            return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).digest()
        return hashlib.sha256(b"".join([type(value).__name__.encode(), *map(self.of, parts)])).digest()


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, ExportedProgram):
        stored = Stored.of(value)
        return value.graph_module, str(value.graph_signature), list(map(stored.tensor, value.graph.nodes))
    if isinstance(value, GraphModule):
        return (_row(node, value) for node in value.graph.nodes)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value).items()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return itertools.chain(value, [getattr(value, "state", None)])  # A sample may start from state of its own.
    return None


def _row(node: Node, module: GraphModule) -> tuple[Any, ...]:
    read = operator.attrgetter(str(node.target))(module) if node.op in ("get_attr", "call_module") else None
    notes = {key: note for key, note in node.meta.items() if key not in _HISTORY}
    what = type(read).__name__ if node.op == "call_module" else read
    return node.name, node.op, str(node.target), node.args, node.kwargs, what, notes
