"""Prints Qualcomm's estimate of each model's cycles on SA8255, in thousands, with and without etnpu, as Markdown.

    python benchmarks/cycles.py                          # every model, in fp16 and 8a8w
    python benchmarks/cycles.py vit --modes 16a8w
    python benchmarks/cycles.py resnet18 --boundaries    # also with NHWC inputs, and quantized inputs and outputs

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


def cycles_with_boundaries(name: str, mode: str) -> int | str:
    model, inputs = MODELS[name]()
    quantization = {} if mode == "fp16" else {"quantize": mode, "calibration": [inputs], "quantized_io": True}
    options = {"soc": SOC, "nhwc_inputs": inputs[0].dim() == 4, "estimate": True, "verify": False}
    return etnpu.lower(model.eval(), inputs, **options, **quantization).report.estimated_cycles or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--modes", nargs="+", choices=("fp16", "8a8w", "16a8w"), default=["fp16", "8a8w"])
    parser.add_argument("--boundaries", action="store_true", help="add a column for the opt-in boundaries")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(MODELS)}")

    start()
    print(f"| Model | Precision | Stock | etnpu | Stock over etnpu |{' With boundaries |' * args.boundaries}")
    print(f"| --- | --- |{' ---: |' * (3 + args.boundaries)}", flush=True)
    for name in args.names or MODELS:
        MODELS[name]()  # Imports its code once for all children.
        for mode in args.modes:
            stock, ours = (cell(side, model_cycles, name, mode) for side in SIDES)
            ratio = f"{stock / ours:.2f}" if isinstance(stock, int) and isinstance(ours, int) else ""
            more = [thousands(cell("etnpu", cycles_with_boundaries, name, mode))] if args.boundaries else []
            print(f"| {' | '.join([name, mode, thousands(stock), thousands(ours), ratio, *more])} |", flush=True)


if __name__ == "__main__":
    main()
