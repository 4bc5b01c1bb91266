"""Parses the command line, and turns every expected failure into a message and an exit code."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from etnpu._cli.errors import CommandError, Exit
from etnpu._cli.flags import add_generate_options, add_lower_options, with_flags
from etnpu._cli.generate import generate
from etnpu._cli.lower import lower
from etnpu._cli.run import run
from etnpu._errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments:
        arguments[0] = arguments[0].lower()
    try:
        # What follows the script is the script's, even where argparse would take it for its own.
        if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"]):
            run(arguments[1:])
        else:
            options = _parser().parse_args(arguments)
            (generate if arguments[0] == "generate" else lower)(options)
    except CommandError as error:
        print(f"etnpu: {with_flags(error.message)}", file=sys.stderr)
        return error.code
    except InputError as error:
        print(f"etnpu: {with_flags(str(error))}", file=sys.stderr)
        return Exit.BAD_INPUT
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
    add_lower_options(
        commands.add_parser(
            "lower",
            help="turn an exported model (.pt2) or a language model into a .pte for an NPU",
            description="Turn an exported model into a .pte for an NPU. Names are taken in any letter case.",
            epilog="Exit codes: 0 done, 1 lowering failed, 2 bad input, 3 a check failed, 130 interrupted.",
        )
    )
    about = "write text with a lowered language model, in ExecuTorch's runner on the emulator"
    add_generate_options(commands.add_parser("generate", help=about, description=f"{about[0].upper()}{about[1:]}."))
    commands.add_parser(
        "run",
        help="run an unchanged Python script or module with etnpu installed",
        usage="etnpu run SCRIPT [ARG ...]\n       etnpu run -m MODULE [ARG ...]",
        description="Run a Python script or module with etnpu installed, passing on its arguments and exit code.",
    )
    return parser
