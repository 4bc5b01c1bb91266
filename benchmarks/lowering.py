"""Times lowering to HTP with stock ExecuTorch and with etnpu, and prints Markdown tables.

    python benchmarks/lowering.py --plot docs/speed.svg    # everything
    python benchmarks/lowering.py stack:12 resnet50

    stack:N        N transformer blocks in fp16, every fourth with an `erf`, which stock leaves on the CPU
    split:N        the same with an `erf` in every block and in the skip set, which makes N + 1 partitions
    quantized:N    stack:N in 8a8w, with `prepare_pt2e` timed too
    search:N       the partition search alone on the graph of split:N, beside torch's and exir's
    resnet50, mobilenet_v2, distilbert

Times are CPU seconds. Each measurement has a process of its own, which first lowers one block to warm up.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from executorch.exir.backend.canonical_partitioners.group_partitioner import GroupBasedPartitioner
from lowering_models import ARCHITECTURES, Example, stack
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu
from etnpu._compat.seam import Seam, applied
from etnpu.backends.qualcomm.tests.harness import SOC, specs
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.partition import find_partitions
from etnpu.exir.tests.toy import delegates

Figures = dict[str, float]

SIZES = {"stack": (12, 48, 128, 1075), "split": (24, 240), "quantized": (8, 80), "search": (12, 48)}
EVERYTHING = [*(f"{kind}:{blocks}" for kind, sizes in SIZES.items() for blocks in sizes), *ARCHITECTURES]
MOST_BLOCKS_FOR_STOCK = {"stack": 128, "split": 48, "quantized": 24}  # It needs many minutes for more.
LOWERING_COLUMNS = ("nodes", "delegates", "export", "prepare_pt2e", "lower", "compiler", "peak MB", "added MB")


def usages() -> list[resource.struct_rusage]:
    """etnpu runs the compiler in a forked child, whose time and memory count too."""
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]


def cpu_seconds() -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in usages())


@contextlib.contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    start = cpu_seconds()
    yield
    figures[name] = figures.get(name, 0) + cpu_seconds() - start


def peak_megabytes() -> int:
    return max(usage.ru_maxrss for usage in usages()) // 1024  # A fork's size includes what it shares with us.


def quantized(example: Example, figures: Figures) -> Example:
    model, inputs = example
    module = torch.export.export(model, inputs).module()
    with timed(figures, "prepare_pt2e"):
        observed = prepare_pt2e(module, QnnQuantizer(soc_model=SOC))
    observed(*inputs)
    return convert_pt2e(observed), inputs


def lower(example: Example, kind: str) -> Figures:
    figures: Figures = {}
    mode = "8a8w" if kind == "quantized" else "fp16"
    skipped = {"aten.erf.default"} if kind == "split" else None
    before = peak_megabytes()
    if mode != "fp16":
        example = quantized(example, figures)
    with timed(figures, "export"):
        program = torch.export.export(*example)
    figures["nodes"] = len(program.graph.nodes)
    compiler = Seam(
        "executorch.backends.qualcomm.qnn_preprocess:QnnBackend._get_compile_func",
        lambda get: lambda *args: timed(figures, "compiler")(get(*args)),
    )
    with applied([compiler]), timed(figures, "lower"):
        edge = to_edge_transform_and_lower_to_qnn(program, None, specs(mode), skip_node_op_set=skipped)
    peak = peak_megabytes()
    return {**figures, "delegates": len(delegates(edge)), "peak MB": peak, "added MB": peak - before}


def measure_lowering(kind: str, blocks: int, side: str) -> Figures:
    ensure_sdk()
    if side == "etnpu":
        etnpu.install()
    torch.manual_seed(0)
    lower(stack(1, erf_every=1), kind)
    example = ARCHITECTURES[kind]() if kind in ARCHITECTURES else stack(blocks, 1 if kind == "split" else 4)
    return lower(example, kind)


def measure_searches(blocks: int) -> list[list[Any]]:
    module = torch.export.export(*stack(blocks, erf_every=1)).graph_module

    def is_supported(node: torch.fx.Node) -> bool:
        return node.op == "call_function" and node.target is not torch.ops.aten.erf.default

    support = create_op_support(lambda _modules, node: is_supported(node))
    searches: dict[str, Callable[[], list[Any]]] = {
        "CapabilityBasedPartitioner": lambda: CapabilityBasedPartitioner(module, support, True).propose_partitions(),
        "GroupBasedPartitioner": lambda: GroupBasedPartitioner(module, support, True).propose_partitions(),
        "etnpu": lambda: find_partitions(module.graph, is_supported),
    }
    rows, seconds = [], {}
    for name, search in searches.items():
        with timed(seconds, name):
            partitions = search()
        rows.append([len(module.graph.nodes), name, len(partitions), f"{seconds[name]:.3f}"])
    return rows


def _silence() -> None:
    """Qualcomm's libraries write to both streams."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence) as pool:
        return pool.submit(function, *args).result()


def print_row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def compare(kind: str, blocks: int, with_stock: bool) -> dict[str, Figures]:
    sides = ["stock", "etnpu"] if with_stock and blocks <= MOST_BLOCKS_FOR_STOCK.get(kind, 0) else ["etnpu"]
    measured = {side: in_own_process(measure_lowering, kind, blocks, side) for side in sides}
    for side, figures in measured.items():
        is_compared = side == "etnpu" and "stock" in measured
        ratio = f"{measured['stock']['lower'] / figures['lower']:.1f}x" if is_compared else ""
        cells = (figures.get(column, "") for column in LOWERING_COLUMNS)
        print_row(f"{kind}:{blocks}" if blocks else kind, side, *cells, ratio)
    return measured


def plot(stacks: list[dict[str, Figures]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = {"stock": ("stock", "lower"), "etnpu": ("etnpu", "lower"), "torch.export": ("etnpu", "export")}
    for label, (side, column) in lines.items():
        if points := sorted((sides[side]["nodes"], sides[side][column]) for sides in stacks if side in sides):
            axes.loglog(*zip(*points), "o--" if column == "export" else "o-", label=label)
    axes.set(xlabel="nodes", ylabel="CPU seconds", title="Lowering a transformer stack to HTP")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def workload(text: str) -> tuple[str, int]:
    kind, _, blocks = text.partition(":")
    if text in ARCHITECTURES or (kind in SIZES and blocks.isdecimal() and int(blocks)):
        return kind, int(blocks or 0)
    raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join([*(f'{k}:N' for k in SIZES), *ARCHITECTURES])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=workload, default=list(map(workload, EVERYTHING)))
    parser.add_argument("--no-stock", action="store_true", help="time only etnpu's lowering")
    parser.add_argument("--plot", type=Path, help="draw the stack:N rows into this SVG or PNG file")
    args = parser.parse_args()
    if args.plot and not (args.plot.parent.is_dir() and any(kind == "stack" for kind, _ in args.workloads)):
        parser.error("--plot needs a stack:N workload and a file in an existing folder")
    torch.set_num_threads(1)

    if lowerings := [(kind, blocks) for kind, blocks in args.workloads if kind != "search"]:
        print_header("model", "with", *LOWERING_COLUMNS, "faster")
        measured = [(kind, compare(kind, blocks, not args.no_stock)) for kind, blocks in lowerings]
        if args.plot:
            plot([sides for kind, sides in measured if kind == "stack"], args.plot)
    if searches := [blocks for kind, blocks in args.workloads if kind == "search"]:
        print_header("nodes", "search", "partitions", "seconds")
        for blocks in searches:
            for row in in_own_process(measure_searches, blocks):
                print_row(*row)


if __name__ == "__main__":
    main()
