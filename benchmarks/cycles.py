"""Prints Qualcomm's estimate of each model's cycles on SA8255, in thousands, with and without etnpu, as Markdown.

    python benchmarks/cycles.py                          # every model, in fp16 and 8a8w
    python benchmarks/cycles.py vit --modes 16a8w
    python benchmarks/cycles.py resnet18 --boundaries    # what NHWC inputs, and quantized inputs and outputs, save

The estimate repeats to the cycle. It is the compiler's simulation, and no measurement on a device.
"""

from __future__ import annotations

import argparse

from cycle_models import MODELS
from estimates import SOC, cell, cycles, thousands
from sides import SIDES, start

import etnpu


def model_cycles(name: str, mode: str) -> int | str:
    return cycles(MODELS[name](), mode)


def cycles_by_lower(name: str, mode: str, has_boundaries: bool) -> int | str:
    """`etnpu.lower` has its own way to quantize, so it is compared with itself."""
    model, inputs = MODELS[name]()
    quantization = {} if mode == "fp16" else {"quantize": mode, "calibration": [inputs], "quantized_io": has_boundaries}
    options = {"soc": SOC, "nhwc_inputs": has_boundaries and inputs[0].dim() == 4, "estimate": True, "verify": False}
    return etnpu.lower(model.eval(), inputs, **options, **quantization).report.estimated_cycles or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--modes", nargs="+", choices=("fp16", "8a8w", "16a8w"), default=["fp16", "8a8w"])
    parser.add_argument("--boundaries", action="store_true", help="compare etnpu.lower without and with them")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(MODELS)}")

    start()
    titles = "Plain | With boundaries | Ratio" if args.boundaries else "Stock | etnpu | Ratio"
    print(f"| Model | Precision | {titles} |\n| --- | --- | ---: | ---: | ---: |", flush=True)
    for name in args.names or MODELS:
        MODELS[name]()  # Imports its code once for all children.
        for mode in args.modes:
            if args.boundaries:
                before, after = (cell("etnpu", cycles_by_lower, name, mode, each) for each in (False, True))
            else:
                before, after = (cell(side, model_cycles, name, mode) for side in SIDES)
            ratio = f"{before / after:.2f}" if isinstance(before, int) and isinstance(after, int) else ""
            print(f"| {name} | {mode} | {thousands(before)} | {thousands(after)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
