"""Parses the command line, and turns every expected failure into a message and an exit code."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence

from etnpu._cli.errors import CommandError, Exit
from etnpu._cli.lower import lower
from etnpu._cli.run import run


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments:
        arguments[0] = arguments[0].lower()
    try:
        # What follows the script is the script's, even where argparse would take it for its own.
        if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"]):
            run(arguments[1:])
        else:
            lower(_parser().parse_args(arguments))
    except CommandError as error:
        print(f"etnpu: {error.message}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        print("etnpu: Interrupted.", file=sys.stderr)
        return Exit.INTERRUPTED
    return Exit.OK


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        try:
            print(f"etnpu {metadata.version('etnpu')}")
        except metadata.PackageNotFoundError:
            print("etnpu, run from its source")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="etnpu", description="Lower PyTorch models to Qualcomm HTP and Arm Ethos-U with ExecuTorch."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show etnpu's version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_lower_options(
        commands.add_parser(
            "lower",
            help="turn an exported model (.pt2) into a .pte for an NPU",
            description="Turn an exported model into a .pte for an NPU. Names are taken in any letter case.",
            epilog="Exit codes: 0 done, 1 lowering failed, 2 bad input, 3 a check failed, 130 interrupted.",
        )
    )
    commands.add_parser(
        "run",
        help="run an unchanged Python script or module with etnpu installed",
        usage="etnpu run SCRIPT [ARG ...]\n       etnpu run -m MODULE [ARG ...]",
        description="Run a Python script or module with etnpu installed, passing on its arguments and exit code.",
    )
    return parser


def _add_lower_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.pt2", help="a file from torch.export.save; loading it can run code, so trust it")
    add("--soc", required=True, help="a Qualcomm SoC such as SM8650, or ethos-u85-256, TOSA-1.0+INT and the like")
    add("-o", "--output", required=True, metavar="FILE.pte", help="replaced only if every step and check succeeds")
    add("--quantize", type=str.lower, metavar="SCHEME", help="activation and weight bits, such as 8a8w or 16a8w")
    add("--calibration", metavar="FILE", help="real inputs for --quantize and --verify: .npy, .npz or .pt")
    for flag, name, about in (
        ("--skip-op", "OP", "leave these ops on the CPU, such as aten.add.Tensor or softmax"),
        ("--skip-node", "ID", "leave these nodes on the CPU, by the ids that the report gives"),
    ):
        add(flag, nargs="+", action="extend", default=[], metavar=name, help=about)
    add("--verify", action="store_true", help="run the result on the desktop and compare it with eager PyTorch")
    add("--tolerance", type=_share, metavar="SHARE", help="for --verify (default: 0.02, or 0.1 if quantized)")
    add("--report", metavar="FILE.json|.html", help="save what was delegated, what was not, and why")
    add("--require-full-delegation", action="store_true", help="fail if the CPU has to compute anything")
    add("-v", "--verbose", action="store_true", help="show the logs of ExecuTorch and the vendor's compiler")


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share such as 0.05 or 5%")
    return share
