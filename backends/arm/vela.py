"""Runs Vela in a child process, within the board's memory, and keeps its figures."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import csv
import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.exir.sym_util import eval_upper_bound
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.exir import set_delegate_info
from etnpu.backends.arm.vela_config import VelaConfig
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.estimate import Estimate, OverBudget
from etnpu.exir.graph.kinds import Kind, is_op, is_quantize
from etnpu.exir.graph.op import is_tensor, shape_of
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import Stored
from etnpu.exir.partition import constant_only_nodes

_MOST_NAMED = 4
_figures: contextvars.ContextVar[list[Estimate]] = contextvars.ContextVar("figures")


def keeping_figures(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `EthosUBackend.preprocess`."""

    @functools.wraps(preprocess)
    def with_estimate(edge_program: ExportedProgram, compile_specs: list[Any]) -> Any:
        peak, figures = _at_the_peak(edge_program), list[Estimate]()  # Preprocessing edits the graph.
        token = _figures.set(figures)
        try:
            result = preprocess(edge_program, compile_specs)
        except OverBudget as error:
            raise OverBudget(f"{error} These tensors are alive at the peak:{peak}") from None
        finally:
            _figures.reset(token)
        set_delegate_info(result, next(iter(figures), None))
        return result

    return with_estimate


def within_budget(run_vela: Callable[..., Any]) -> Callable[..., Any]:
    """Extends `EthosUBackend._compile_tosa_flatbuffer`. Vela has a native core, which can crash."""

    def compile_tosa(tosa: bytes, spec: EthosUCompileSpec) -> Any:
        flags = re.split(r" (?=--)", " ".join(spec.compiler_flags))  # Stock cuts a path at its spaces.
        given = dict(flag.partition("=")[::2] for flag in flags)
        config = VelaConfig.read(given["--config"], [given["--system-config"], given["--memory-mode"]])
        flags.remove(f"--config={given['--config']}")
        budget, needs = spec.max_scratch_size, []
        for schedule in _schedules(budget, config):
            result, estimate = apart(functools.partial(_run, run_vela, tosa, spec, [*flags, *schedule], config))
            needs.append(estimate.scratch_bytes or 0)
            if budget is None or needs[-1] <= budget:
                _figures.get([]).append(estimate)
                return result
        raise OverBudget(
            f"A delegate needs {min(needs):,} bytes of scratch in Vela's smallest schedule, and the limit is "
            f"{budget:,}. Use a smaller input or narrower layers, or a `memory_mode` with its scratch in DRAM."
        )

    return compile_tosa


def _schedules(budget: int | None, config: VelaConfig) -> Iterator[list[str]]:
    """Vela's flags, the fastest first. It takes a size as a target, which it can miss."""
    yield []
    if budget and config.has_scratch_in_sram:
        yield from ([f"--arena-cache-size={int(budget * share)}"] for share in (1, 0.85))
    yield ["--optimise=Size"]


def _run(
    run_vela: Callable[..., Any], tosa: bytes, spec: EthosUCompileSpec, flags: list[str], config: VelaConfig
) -> tuple[Any, Estimate]:
    """In its folder, so that no path in Vela's arguments has a space."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(spec.path_for_intermediates or scratch):
        Path("applied.ini").write_text(config.text, encoding="utf-8")
        spec = copy.copy(spec).dump_intermediate_artifacts_to(".")
        spec.compiler_flags, spec.max_scratch_size = [*flags, "--config=./applied.ini"], None
        try:
            result = run_vela(tosa, spec)
        except SystemExit as error:
            raise RuntimeError(f"Vela refused its arguments: {' '.join(flags)}") from error
        (row,) = csv.DictReader(Path(f"output/out_summary_{config.names[0]}.csv").read_text().splitlines())
        with np.load("output/out_vela.npz") as compiled:
            scratch_bytes = int(compiled["scratch_shape"][0])
    traffic = sum(float(row[f"{area}_total_bytes"]) for area in ("dram", "off_chip_flash"))
    return result, Estimate(
        round(float(row["cycles_total"])), round(traffic), spec.target, spec.target, scratch_bytes=scratch_bytes
    )


def _at_the_peak(program: ExportedProgram) -> str:
    """By the graph's own order, which Vela keeps except where it runs several layers in stripes."""
    constants = constant_only_nodes(program.graph.nodes, Stored.of(program).is_weight)
    nodes = [node for node in program.graph.nodes if node not in constants and not is_op(node, Kind.CONVERSION)]
    place, sizes, ends = {node: at for at, node in enumerate(nodes)}, {}, {}
    for node in filter(is_tensor, nodes):
        stored = next(filter(is_quantize, node.users), node).meta["val"]
        sizes[node] = eval_upper_bound(stored.numel()) * stored.element_size()
        ends[node] = max((place[reader] for reader in _readers(node)), default=place[node])
    changes = [0] * (len(nodes) + 1)
    for node, size in sizes.items():
        changes[place[node]] += size
        changes[ends[node] + 1] -= size
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    alive = sorted((node for node in sizes if place[node] <= peak <= ends[node]), key=sizes.__getitem__, reverse=True)
    names = (describe(node) if node.op == "call_function" else "an input" for node in alive[:_MOST_NAMED])
    return "".join(f"\n  {sizes[node]:,} bytes, {shape_of(node)}: {name}" for node, name in zip(alive, names))


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_op(user, Kind.CONVERSION) else [user]
