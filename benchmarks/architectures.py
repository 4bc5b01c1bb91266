"""Lowers public architectures with and without etnpu, runs them on the HTP emulator, and prints a Markdown table.

    python benchmarks/architectures.py                        # all of them, in fp16
    python benchmarks/architectures.py gpt2 --mode 16a8w --why

The error is the largest difference from eager PyTorch in fp32, over the largest output.
"""

from __future__ import annotations

import argparse
from concurrent.futures.process import BrokenProcessPool

from architecture_zoo import ARCHITECTURES, Example
from sides import SIDES, on_side, start

import etnpu
from etnpu.backends.qualcomm.tests import harness


def measure(example: Example, mode: str) -> tuple[str, str]:
    """The cells for delegates, CPU ops and error, and the report."""
    module, inputs = example
    wanted = module(*inputs)
    edge = harness.lower(module, inputs, mode)
    report = etnpu.report(edge)
    [[*_, got]] = harness.run(edge, inputs)
    error = (got - wanted).abs().max() / wanted.abs().max()
    return f"{len(report.delegates)} | {len(report.cpu_ops)} | {error:.3f}", str(report) if report.cpu_ops else ""


def _measure_by_name(name: str, mode: str) -> tuple[str, str]:
    return measure(ARCHITECTURES[name](), mode)


def in_own_process(name: str, mode: str, side: str) -> tuple[str, str]:
    try:
        return on_side(side, _measure_by_name, name, mode)
    except BrokenProcessPool:
        return "crashes | |", ""
    except Exception as error:
        return "raises | |", str(error.__cause__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--mode", choices=harness.TOLERANCE, default="fp16")
    parser.add_argument("--only", choices=SIDES, help="measure one side")
    parser.add_argument("--why", action="store_true", help="print the reason for each CPU op and failure")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ARCHITECTURES]:
        parser.error(f"unknown architecture {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")

    start()
    sides = [args.only] if args.only else SIDES
    print(f"| Model | {' | '.join(f'{side}: delegates | CPU ops | error' for side in sides)} |")
    print(f"| --- |{' ---: |' * 3 * len(sides)}", flush=True)
    for name in args.names or ARCHITECTURES:
        cells, reasons = zip(*(in_own_process(name, args.mode, side) for side in sides))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if args.why and any(reasons):
            print(*reasons, sep="\n", flush=True)


if __name__ == "__main__":
    main()
