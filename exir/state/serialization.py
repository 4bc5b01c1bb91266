"""Extends `EdgeProgramManager.to_executorch`, so that state starts right and methods share it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.quant_fusion_pass import quant_fusion_and_const_prop_pass
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.exir import programs_of, set_programs
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.state.buffers import Buffer, buffers, is_stateful, set_new_values, state
from etnpu.exir.state.first_values import Start, add_start_branch, add_start_inputs
from etnpu.exir.state.placement import is_for_an_npu
from etnpu.exir.state.write_back import write_back

_FIRST_FREE_ARENA = 2  # Constants have 0 and activations 1.
_TOO_FEW_BYTES = 16  # For any shared state, which has a flag and a mark beside it.

Serialize = Callable[..., ExecutorchProgramManager]


def with_state(stock: Serialize) -> Serialize:
    @functools.wraps(stock)
    def to_executorch(self: EdgeProgramManager, config: ExecutorchBackendConfig | None = None) -> Any:
        originals = programs_of(self).values()
        if not any(map(is_for_an_npu, originals)) or not any(map(is_stateful, originals)):
            return stock(self, config)
        config = config or ExecutorchBackendConfig()
        edge = copy.copy(self)
        set_programs(edge, {method: copy_without_weights(p) for method, p in programs_of(self).items()})
        config = _prepare(programs_of(edge), config)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Mutation on a buffer in the model is detected")
            return stock(edge, config)

    return to_executorch


def _prepare(programs: dict[str, ExportedProgram], config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Edits the programs, and returns `config` with the memory planning that completes them."""
    for program in programs.values():
        write_back(program)
    given = config.memory_planning_pass
    passes = {m: given.get(m, MemoryPlanningPass()) if isinstance(given, dict) else given for m in programs}
    if not all(getattr(each, "alloc_mutable_buffers", True) for each in passes.values()):
        return config  # The caller brings the memory, with its contents.

    by_name = any(getattr(each, "share_mutable_buffers", False) for each in passes.values())
    for group in _groups(programs, by_name):
        for method, members in group.items():
            set_new_values(programs[method], {each.name: each.node for each in members if not each.new_value})
    if config.do_quant_fusion_and_const_prop:  # Now, or it would drop the first values, which nothing reads yet.
        programs.update({method: quant_fusion_and_const_prop_pass(each) for method, each in programs.items()})

    arena = _StateArena() if len(programs) > 1 else None
    planners = {method: _Planner(each, arena) for method, each in passes.items()}
    for number, group in enumerate(_groups(programs, by_name)):
        is_shared = len(group) > 1
        for method, members in group.items():
            planner = planners[method]
            planner.identities.update({each.name: each.identity(by_name) for each in members})
            if config.emit_mutable_buffer_names and not is_shared:  # The caller may use them before the first call.
                planner.set_at_load.update(each.name for each in members)
                continue
            start = add_start_inputs(programs[method], members, is_shared=is_shared)
            planner.starts.append(start)
            planner.identities[start.flag] = number
            if start.mark:
                planner.identities[start.mark] = number, "mark"
            else:
                planner.set_at_load.add(start.flag)
    return dataclasses.replace(config, memory_planning_pass=planners, do_quant_fusion_and_const_prop=False)


def _groups(programs: Mapping[str, ExportedProgram], by_name: bool) -> list[dict[str, list[Buffer]]]:
    """The buffers that any method writes to, grouped by the methods that have them."""
    holders: dict[Hashable, list[tuple[str, Buffer]]] = {
        buffer.identity(by_name): [] for program in programs.values() for buffer in state(program)
    }
    for method, program in programs.items():
        for buffer in buffers(program):
            holders.get(buffer.identity(by_name), []).append((method, buffer))
    groups: dict[frozenset[str], dict[str, list[Buffer]]] = defaultdict(lambda: defaultdict(list))
    for pairs in holders.values():
        for method, buffer in pairs:
            groups[frozenset(method for method, _ in pairs)][method].append(buffer)
    return list(groups.values())


class _StateArena:
    """The state of several methods, apart from their activations: a runtime that shares one arena shares both.

    Such a runtime gives the arena the largest size that any method declares. So only one of the methods that share
    state declares the true size, and a runtime that would give each its own copy cannot load the others.
    """

    def __init__(self) -> None:
        self.specs: dict[Hashable, list[Any]] = defaultdict(list)
        self.arena_sizes: list[tuple[list[int], bool]] = []  # Of each method, and whether it shares state.

    def place(self) -> None:
        arena, end = max(_FIRST_FREE_ARENA, *(len(sizes) for sizes, _ in self.arena_sizes), 0), 0
        while self.specs:
            _, specs = self.specs.popitem()
            for spec in specs:
                spec.mem_id, spec.mem_offset = arena, end
            end += max(spec.allocated_memory for spec in specs)
        while self.arena_sizes:
            sizes, shares = self.arena_sizes.pop()
            is_guarded = shares and any(earlier_shares for _, earlier_shares in self.arena_sizes)
            sizes += [*[0] * (arena - len(sizes)), _TOO_FEW_BYTES if is_guarded else end]


class _Planner:
    """One method's memory planning: the caller's pass, and then what needs planned memory."""

    enable_non_cpu_memory_planning = False  # exir sets it.

    def __init__(self, inner: Any, arena: _StateArena | None) -> None:
        if arena and isinstance(inner, MemoryPlanningPass):
            inner = copy.copy(inner)
            inner.alloc_mutable_buffers = inner.share_mutable_buffers = False
        self._inner, self._arena = inner, arena
        self.starts: list[Start] = []
        self.identities: dict[str, Hashable] = {}
        self.set_at_load: set[str] = set()

    def run(self, module: GraphModule, signature: ExportGraphSignature) -> PassResult:
        if hasattr(self._inner, "enable_non_cpu_memory_planning"):
            self._inner.enable_non_cpu_memory_planning = self.enable_non_cpu_memory_planning
        result = self._inner.run(module, signature) if hasattr(self._inner, "run") else self._inner(module)
        module, names = result.graph_module, signature.inputs_to_buffers
        placeholders = {names[n.target]: n for n in module.graph.find_nodes(op="placeholder") if n.target in names}
        for name in self.set_at_load:
            placeholders[name].meta["et_init_buffer"] = True
        for start in self.starts:
            add_start_branch(module, start, placeholders)
        if self._arena:
            shares = any(start.mark for start in self.starts)
            self._arena.arena_sizes.append((module.meta["non_const_buffer_sizes"], shares))
            for name, identity in self.identities.items():
                spec = placeholders[name].meta["spec"]
                spec.realign(getattr(self._inner, "alignment", spec.alignment))
                self._arena.specs[identity].append(spec)
        return result

    def run_multimethod(self) -> None:
        if hasattr(self._inner, "run_multimethod"):
            self._inner.run_multimethod()
        if self._arena:
            self._arena.place()
