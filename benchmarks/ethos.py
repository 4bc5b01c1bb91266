"""Prints Vela's cycles and scratch memory in int8, with and without etnpu, as Markdown. Needs the `arm` extra.

    python benchmarks/ethos.py          # the architectures of MLPerf Tiny, and three networks of sequences
    python benchmarks/ethos.py --ops    # single ops in 8 and 16 bits, from which the search's table of costs comes

The weights are random. The cycles are Vela's estimate for ExecuTorch's default memory, and no measurement.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from executorch import exir
from executorch.backends.arm import ethosu, quantizer as arm
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.output import captured
from etnpu.exir.tests.toy import Fn, Net

NPUS = "ethos-u55-128", "ethos-u85-256"
Example = tuple[nn.Module, tuple[int, ...]]


def conv(inputs: int, outputs: int, kernel: int | tuple[int, int], stride: int = 1, groups: int = 1) -> nn.Module:
    padding = kernel // 2 if isinstance(kernel, int) else (kernel[0] // 2, 1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups), nn.ReLU())


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1))


def classifier(body: list[nn.Module], width: int, classes: int) -> nn.Module:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def residual(inputs: int, outputs: int) -> nn.Module:
    stride = outputs // inputs
    main = nn.Sequential(conv(inputs, outputs, 3, stride), nn.Conv2d(outputs, outputs, 3, padding=1))
    side = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
    return Net(lambda m, x: (m.main(x) + m.side(x)).relu(), main=main, side=side)


def wake_words() -> Example:
    widths = itertools.pairwise([8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256])
    body = [separable(a, b, 2 if b > a > 8 else 1) for a, b in widths]
    return classifier([conv(3, 8, 3, 2), *body], 256, 2), (1, 3, 96, 96)


def autoencoder() -> Example:
    widths = itertools.pairwise([640, *[128] * 4, 8, *[128] * 4, 640])
    return nn.Sequential(*(each for a, b in widths for each in (nn.Linear(a, b), nn.ReLU())))[:-1], (1, 640)


def causal() -> Example:
    layers = [(nn.ZeroPad1d((2 * gap, 0)), nn.Conv1d(48, 48, 3, dilation=gap), nn.ReLU()) for gap in (1, 2, 4, 8, 16)]
    return nn.Sequential(*itertools.chain(*layers)), (1, 48, 128)


MODELS: dict[str, Callable[[], Example]] = {
    "Keyword spotting": lambda: (
        classifier([conv(1, 64, (10, 4), 2), *(separable(64, 64) for _ in range(4))], 64, 12),
        (1, 1, 49, 10),
    ),
    "Visual wake words": wake_words,
    "Image classification": lambda: (
        classifier([conv(3, 16, 3), residual(16, 16), residual(16, 32), residual(32, 64)], 64, 10),
        (1, 3, 32, 32),
    ),
    "Anomaly detection": autoencoder,
    "Causal 1-d network": causal,
    "GRU of 4 steps": lambda: (nn.GRU(40, 64, batch_first=True), (1, 4, 40)),
    "Transformer layer": lambda: (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (1, 32, 64)),
}
ROWS = 1, 128, 128
OPS: dict[str, Callable[[], Example]] = {
    "linear": lambda: (nn.Linear(128, 128), ROWS),
    "linear of one row": lambda: (nn.Linear(128, 128), (1, 128)),
    "matmul": lambda: (Fn(lambda x: x @ x), ROWS),
    "layer norm": lambda: (nn.LayerNorm(128), ROWS),
    "softmax": lambda: (nn.Softmax(-1), ROWS),
    "transpose": lambda: (Fn(lambda x: x.transpose(1, 2)), ROWS),
    "add": lambda: (Fn(lambda x: x + x), ROWS),
    "tanh": lambda: (nn.Tanh(), ROWS),
}


@torch.no_grad()
def measure(build: Callable[[], Example], npu: str, with_etnpu: bool, bits: int) -> str:
    torch.manual_seed(0)
    model, shape = build()
    inputs, spec = (torch.randn(shape),), ethosu.EthosUCompileSpec(npu)
    config = arm.get_symmetric_quantization_config if bits == 8 else arm.get_symmetric_a16w8_quantization_config
    with tempfile.TemporaryDirectory() as folder, etnpu.installed() if with_etnpu else contextlib.nullcontext():
        program = torch.export.export(model.eval(), inputs)
        observed = prepare_pt2e(program.module(check_guards=False), arm.EthosUQuantizer(spec).set_global(config()))
        observed(*inputs)
        partitioner = ethosu.EthosUPartitioner(spec.dump_intermediate_artifacts_to(folder))
        program = torch.export.export(convert_pt2e(observed), inputs)
        unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
        report = etnpu.report(exir.to_edge_transform_and_lower(program, None, [partitioner], None, unchecked))
        if len(report.delegates) != 1 or not report.fully_delegated:
            return "not whole"
        (row,) = csv.DictReader(next(Path(folder).glob("output/*summary*.csv")).read_text().splitlines())
        scratch = np.load(Path(folder, "output/out_vela.npz"))["scratch_shape"][0]
    return f"{float(row['cycles_total']) / 1000:,.1f} k, {scratch / 1024:,.0f} KiB"


def cell(*arguments: object) -> str:
    try:
        with captured():
            return apart(lambda: measure(*arguments))
    except Exception:
        return "raises"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ops", action="store_true")
    has_ops = parser.parse_args().ops
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sides = {"8 bits": (True, 8), "16 bits": (True, 16)} if has_ops else {"stock": (False, 8), "etnpu": (True, 8)}
    columns = list(itertools.product(NPUS, sides))
    print(f"| | {' | '.join(f'{npu}, {side}' for npu, side in columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name, build in (OPS if has_ops else MODELS).items():
        print(f"| {name} | {' | '.join(cell(build, npu, *sides[side]) for npu, side in columns)} |", flush=True)


if __name__ == "__main__":
    main()
