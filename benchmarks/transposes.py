"""Counts the transposes that stock ExecuTorch and etnpu hand to each vendor's compiler, and prints Markdown tables.

    python benchmarks/transposes.py                        # everything
    python benchmarks/transposes.py mobilevit_s --targets u85
    python benchmarks/transposes.py diamonds               # the time that propagation takes

HTP is lowered in fp16. u85 is ethos-u85-256 in int8, with Vela's estimate of its cycles. Weights are random.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import csv
import logging
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from executorch import exir
from executorch.backends.arm import _passes as arm_passes
from executorch.backends.arm.tosa.specification import TosaLoweringContext
from torch.export import ExportedProgram
from tosa import Op, TosaGraph

import etnpu
from etnpu._compat.seam import Seam, applied
from etnpu.backends.arm._passes.propagate_view_copy_permute_pass import PropagateTosaViewCopyPermutePass
from etnpu.backends.arm.tests import harness as arm
from etnpu.backends.qualcomm.tests import harness as htp
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.backends.transforms.propagate_view_copy_permute_pass import PERMUTE
from etnpu.backends.transforms.tests import layout_models
from etnpu.exir.tests.toy import Fn, delegates

Example = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]
Figures = collections.Counter

BLOCKS = ("convnext_block", "channel_layer_norm", "residual_trunk", "conv_gru", "channel_shuffle", "vector_scale")
NETWORKS: dict[str, tuple[Callable[[], torch.nn.Module], int]] = {
    "resnet18": (torchvision.models.resnet18, 224),
    "squeezenet1_1": (torchvision.models.squeezenet1_1, 224),
    "shufflenet_v2_x0_5": (torchvision.models.shufflenet_v2_x0_5, 224),
    "convnext_atto": (lambda: timm.create_model("convnext_atto"), 224),
    "mobilevit_s": (lambda: timm.create_model("mobilevit_s"), 256),
}
COLUMNS = {"htp": ("delegates", "transposes", "elements"), "u85": ("delegates", "transposes", "elements", "cycles")}


def example(name: str) -> Example:
    torch.manual_seed(0)
    if name in BLOCKS:
        return getattr(layout_models, name)()
    build, size = NETWORKS[name]
    return build().eval(), (torch.randn(1, 3, size, size),)


def count_for_htp(figures: Figures) -> Seam:
    def extend(build: Callable[..., Any]) -> Callable[..., Any]:
        def counting(*args: Any, **kwargs: Any) -> Any:
            ops = build(*args, **kwargs)
            for config in (op.GetOpWrapper().GetOpConfig() for op in ops):
                if config["typeName"] == "Transpose":
                    figures.update(transposes=1, elements=math.prod(config["outputTensors"][0].v2.dimensions))
            return ops

        return counting

    return Seam("executorch.backends.qualcomm.qnn_preprocess:QnnBackend._build_op_wrappers", extend)


def lower_for_vela(program: ExportedProgram, figures: Figures) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        edge = arm.lower_program(program, "u85", compile_spec=arm.spec("u85").dump_intermediate_artifacts_to(folder))
        block = TosaGraph.TosaGraph.GetRootAs(Path(folder, "out.tosa").read_bytes(), 0).Regions(0).Blocks(0)
        (summary,) = Path(folder).glob("output/*summary*.csv")
        figures.update(cycles=round(float(next(csv.DictReader(summary.read_text().splitlines()))["cycles_total"])))
    tensors = {block.Tensors(i).Name(): block.Tensors(i) for i in range(block.TensorsLength())}
    for op in map(block.Operators, range(block.OperatorsLength())):
        if op.Op() == Op.Op.TRANSPOSE:
            figures.update(transposes=1, elements=int(tensors[op.Outputs(0)].ShapeAsNumpy().prod()))
    return edge


def compare(name: str, target: str, sides: list[str]) -> list[Figures]:
    module, inputs = example(name)
    program = arm.export(module, inputs, target) if target == "u85" else None  # Both sides get the same encodings.
    results = []
    for side in sides:
        figures = Figures()
        with etnpu.installed() if side == "etnpu" else contextlib.nullcontext(), applied([count_for_htp(figures)]):
            edge = lower_for_vela(copy.deepcopy(program), figures) if program else htp.lower(module, inputs)
        figures["delegates"] = len(delegates(edge))
        results.append(figures)
    return results


def time_diamonds(count: int, is_undone: bool) -> None:
    """A permute, `count` diamonds of three pointwise ops, and perhaps the inverse permute."""

    def diamonds(x: torch.Tensor) -> torch.Tensor:
        x = x.permute(0, 2, 3, 1)
        for _ in range(count):
            x = x.sigmoid() + x.tanh()
        return x.permute(0, 3, 1, 2) if is_undone else x

    spec = arm.spec("tosa-fp")
    sides = {
        "stock": lambda program: [
            arm_passes.PropagateViewCopyPermuteDownPass(spec, program),
            arm_passes.PropagateViewCopyPermuteUpPass(spec, program),
        ],
        "etnpu": lambda program: [PropagateTosaViewCopyPermutePass(spec.tosa_spec, program)],
    }
    edge = exir.to_edge(torch.export.export(Fn(diamonds), layout_models.image())).exported_program()
    print(f"\n| {count} diamonds, permutes: {1 + is_undone} | CPU seconds | permutes left |\n| --- | --- | --- |")
    for side, passes in sides.items():
        program = copy.deepcopy(edge)
        module, start = program.graph_module, time.process_time()
        with TosaLoweringContext(spec.tosa_spec):
            for each in passes(program):
                module = each(module).graph_module
        left = len(module.graph.find_nodes(op="call_function", target=PERMUTE))
        print(f"| {side} | {time.process_time() - start:.2f} | {left} |", flush=True)


def main() -> None:
    everything = [*BLOCKS, *NETWORKS, "diamonds"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=everything, help=", ".join(everything))
    parser.add_argument("--targets", nargs="+", choices=list(COLUMNS), default=list(COLUMNS))
    parser.add_argument("--sides", nargs="+", choices=["stock", "etnpu"], default=["stock", "etnpu"])
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in everything]:
        parser.error(f"unknown model {unknown[0]}: choose from {', '.join(everything)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ensure_sdk()

    models = [name for name in args.models if name != "diamonds"]
    for target in args.targets if models else ():
        columns = COLUMNS[target]
        print(f"\n| {target}, {' → '.join(args.sides)} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
        for name in models:
            with contextlib.redirect_stdout(sys.stderr):
                results = compare(name, target, args.sides)
            cells = (" → ".join(f"{figures[column]:,}" for figures in results) for column in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if "diamonds" in args.models:
        time_diamonds(166, is_undone=False)
        time_diamonds(166, is_undone=True)


if __name__ == "__main__":
    main()
