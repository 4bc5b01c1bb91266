"""What etnpu asks of an NPU's backend: in exir's entry points, in `etnpu.lower` and in `etnpu.verify`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etnpu._compat.private.torch import OpOverload
from etnpu._errors import InputError
from etnpu.exir.backend.estimate import Estimate
from etnpu.exir.backend.lowering import Lower, Lowering
from etnpu.exir.backend.runtime import Site
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.op import Op


class Memory(NamedTuple):
    """The memory around an NPU, for a compiler that is told. None is that compiler's default."""

    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: str | os.PathLike[str] | None = None
    max_scratch_bytes: int | None = None


class Chip(Protocol):
    """One of a backend's targets, with the choices that `etnpu.lower` makes for it."""

    name: str
    memory: str = ""  # Its `Memory` in words, or nothing if it takes none.
    float_type: str | None  # None where it has only integers.
    schemes: tuple[str, ...]
    shares_weights: bool  # Whether the delegates of several methods can. No desktop runner then loads them.
    mixes_in_floats: bool = False  # Whether fp16 ops between quantized ones stay on the NPU.
    encodes_caches: bool = False  # Whether its quantizer gives a cache the width that is noted on it.
    most_bytes: tuple[int, int | None]  # Of weights: in one tensor, and in all together if it has a limit.
    costs: Any  # The `CostModel` of its ops in each format, which ranks mixes before any is compiled.

    def quantizer(self, scheme: str) -> Any:
        """It gives each op the format that is noted on it, and `scheme` to the others."""

    def has(self, op: Op, scheme: str) -> bool:
        """Whether it runs this op of a float graph in a scheme that it has."""
        return True

    def rewrite_for_formats(self, module: GraphModule) -> None:
        """Mends the ops that it mishandles in the format that is noted on them, before `quantizer` annotates."""

    def estimated_cycles(self, program: ExportedProgram) -> int | None:
        """Of a lowered method, by the vendor's compiler. None if that gives none."""

    def partitioner(
        self, *, quantized: bool, skipped_nodes: set[str], skipped_ops: set[str], share_weights: bool = False
    ) -> Partitioner: ...


class Backend(Protocol):
    """`methods` are those of a call that go to this backend, each with its partitioner."""

    speedups: Sequence[str]
    builds_own_runtime: bool  # Whether users choose their runtime's kernels, so that a missing one is only a warning.
    computes_in_fp16: bool  # Whether its delegates hold fp32 tensors in fp16.
    runner: str  # What runs its delegates on the desktop, for messages.
    runs_in_pte: bool  # Whether ExecuTorch's desktop runtime can call that.

    def lowering(self, call: Lowering, methods: Mapping[str, Any]) -> AbstractContextManager[Lowering]:
        """Surrounds `to_edge_transform_and_lower`, and gives the call to make. The caller's programs stay unchanged."""

    def partitioning(self, to_backend: Lower, methods: Mapping[str, Any]) -> Lower:
        """Extends one call of `EdgeProgramManager.to_backend`."""

    def own_ops(self) -> Collection[OpOverload]:
        """Ops that its passes make and that no CPU runtime has."""

    def finish(self, program: ExportedProgram) -> None:
        """Edits a lowered method, after its repair."""

    def fuse_floats(self, module: GraphModule) -> None:
        """Gives the ops whose inner values never meet fp16's range the form in which the NPU gets them."""

    def chip_names(self) -> Sequence[str]: ...

    def chip(self, name: str, memory: Memory | None = None) -> Chip:
        """Raises ValueError for a `memory` that its compiler does not know."""

    def compiler_version(self) -> str | None:
        """For the report, where a runtime must match it."""
        return None

    def estimate(self, delegate: LoweredBackendModule) -> Estimate | None:
        """The one that lowering kept, or else that of one more compile."""
        return None

    def load_runner(self) -> None:
        """Makes this process able to run its delegates."""

    def why_not_loadable(self, delegate: LoweredBackendModule) -> str | None:
        """What is known to keep its desktop runner from loading `delegate`, and the way out."""
        return None

    def device(self, serial: str, build_folder: Path, sdk_root: Path | None, chip: str) -> AbstractContextManager[Site]:
        """An Android device with this chip. Raises InputError if it cannot be used."""
        raise InputError(
            f"`device` is for Qualcomm's phones. For {chip or 'a board'}, save a .bpte, which checks itself."
        )

    def chip_of(self, delegate: LoweredBackendModule) -> str:
        return ""

    def runs_in_a_fork(self) -> bool:
        """Whether a child that is forked now could run them."""
        return True

    def encoding(self, node: Node, reader: Node | None = None) -> Encoding | None:
        """Quantization that it keeps outside a delegate's graph: of `node`, or what that becomes for `reader`."""

    def keep_codes(self, node: Node) -> None:
        """Has a delegate take or return the codes of a tensor that has such an encoding, and not its real values."""

    def run_delegate(self, delegate: LoweredBackendModule, inputs: Sequence[Any]) -> list[Any]: ...

    def run_part(self, delegate: LoweredBackendModule, part: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
        """Compiles `part` with the options of `delegate`, and runs it."""


BackendOf = Callable[[Partitioner], Backend | None]
