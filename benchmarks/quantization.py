"""Quantizes pretrained models in each scheme, beside stock's default quantizer, and prints a Markdown table.

    python benchmarks/quantization.py
    python benchmarks/quantization.py minilm --schemes auto --min-sqnr 25 --soc ethos-u85-256

SQNR and top-1 agreement are against float, on 32 samples that calibration did not see. They are those of the Q/DQ
model. "Run" is the SQNR of the compiled model on the first few of them, on the emulator or the TOSA reference model.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
import os

import torch
from pretrained_models import CLASSIFIERS, MODELS, Case
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu
from etnpu._judge.scores import sqnr
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk

SCHEMES = ("stock 8a8w", "stock 16a8w", "fp16", "8a8w", "16a8w", "auto")
_HEAD = "Model", "Scheme", "SQNR, dB", "Top-1", "Run, dB", "MB", "k cycles", "Delegates", "CPU s"


def stock(case: Case, scheme: str) -> torch.nn.Module:
    ensure_sdk()  # Or stock tries to download one.
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    model, calibration, _ = case
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype[f"use_{scheme}"], is_conv_per_channel=True)
    with contextlib.redirect_stdout(io.StringIO()):
        observed = prepare_pt2e(torch.export.export(copy.deepcopy(model), calibration[0]).module(), quantizer)
    for sample in calibration:
        observed(*sample)
    return convert_pt2e(observed)


def accuracy(name: str, quantized: torch.nn.Module | None, case: Case, wanted: torch.Tensor) -> list[str]:
    if quantized is None:
        return ["", ""]
    got = torch.cat([quantized(*sample) for sample in case[2]])
    agreement = (got.argmax(-1) == wanted.argmax(-1)).float().mean()
    return [f"{sqnr([[got]], [[wanted]]):.1f}", f"{agreement:.0%}" if name in CLASSIFIERS else ""]


def row(name: str, scheme: str, case: Case, wanted: torch.Tensor, arguments: argparse.Namespace) -> list[str]:
    model, calibration, scored = case
    if scheme.startswith("stock"):
        try:
            return [*accuracy(name, stock(case, scheme.split()[1]), case, wanted), *[""] * 5]
        except AssertionError:  # Its observers take a mask's minimum, and end at NaN.
            return ["aborts", *[""] * 6]
    options = {"fp16": {}, "auto": {"quantize": "auto", "min_sqnr": arguments.min_sqnr}}.get(
        scheme, {"quantize": scheme}
    )
    start = sum(os.times()[:4])
    try:
        result = etnpu.lower(model, scored[0], soc=arguments.soc, calibration=calibration, verify=False, **options)
    except etnpu.CheckError as error:
        return [str(error).partition("\n")[0], *[""] * 6]
    seconds = sum(os.times()[:4]) - start
    with etnpu.installed():
        run = etnpu.verify(result.program, model, scored[0], samples=scored[1 : arguments.run] or None, tolerance=1e9)
        cycles = etnpu.report(result.edge, estimate=True).estimated_cycles
    size, delegates = len(result.buffer) / 1e6, len(result.report.delegates)
    costs = [f"{size:.1f}", f"{cycles / 1000:,.0f}" if cycles else "", str(delegates), f"{seconds:.0f}"]
    return [*accuracy(name, result.quantized, case, wanted), f"{run.sqnr:.1f}", *costs]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--soc", default="SA8255")
    parser.add_argument("--min-sqnr", type=float, default=20)
    parser.add_argument("--run", type=int, default=2, metavar="N", help="how many samples the compiled model runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    print(f"| {' | '.join(_HEAD)} |\n| --- | --- |{' ---: |' * (len(_HEAD) - 2)}")
    for name in arguments.models or MODELS:
        torch.manual_seed(0)
        case = MODELS[name]()
        model = case[0].eval().requires_grad_(False)
        wanted = torch.cat([model(*sample) for sample in case[2]])
        for scheme in arguments.schemes:
            print(f"| {' | '.join([name, scheme, *row(name, scheme, case, wanted, arguments)])} |", flush=True)


if __name__ == "__main__":
    main()
