"""The flags of `etnpu lower`. One whose `dest` is an option of `etnpu.lower` is passed on, unless it is None."""

from __future__ import annotations

import argparse
import math
import re

from etnpu._compat.private.standard import actions_of

_OPTION = re.compile(r"""`(\w+)(?:=["']?([^`"']+)["']?)?`""")


def add_lower_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .pt2 (trust it: loading can run code), or a language model's folder or name")
    add("--soc", required=True, help="a Qualcomm SoC such as SM8650, or ethos-u85-256, TOSA-1.0+INT and the like")
    add("-o", "--output", required=True, metavar="FILE.pte", help="or FILE.bpte, which holds the checked samples too")
    add("--report", metavar="FILE.json|.html", help="save what was delegated, what was not, and why")
    add("--etrecord", dest="save_etrecord", metavar="FILE", help="save what maps a device's profile to your source")
    add("--estimate", action=argparse.BooleanOptionalAction, help="add the compiler's estimate of the cycles")
    add("-v", "--verbose", action="store_true", help="show the logs of ExecuTorch and the vendor's compiler")

    add = parser.add_argument_group("language models").add_argument
    add("--context", type=int, metavar="N", help="how many tokens a prompt and its answer can have together")
    add("--step", type=int, metavar="N", help="how many tokens each call computes (default: by the estimate)")
    add("--tokenizer", metavar="NAME", help="a folder or a name on the hub, if it is not the model's own")

    add = parser.add_argument_group("quantization").add_argument
    add("--quantize", metavar="SCHEME", help="activation and weight bits, such as 8a8w or 16a8w, or auto to search")
    add("--calibration", metavar="PATH", help="real inputs (.npy, .npz, .pt, .safetensors) or text, or a folder")
    add("--evaluation", metavar="PATH", help="other real inputs, by which the result is judged")
    add("--min-sqnr", type=float, metavar="DB", help="what each output must reach (default for auto: 25)")
    add("--block-size", type=int, metavar="N", help="how many 4-bit weights share a scale (default: 32)")
    add("--cache-bits", type=int, metavar="8|16", help="the width of attention's caches (default: 8 where harmless)")
    for flag, bits in (("--keep-float", "in float"), ("--keep-16bit", "in 16 bits")):
        add(flag, nargs="+", action="extend", metavar="NAME", help=f"keep these modules or ops {bits}")
    add("--save-plan", metavar="FILE.json", help="save every choice of the quantization, to read, edit and pass back")
    add("--plan", metavar="FILE.json", help="quantize as a saved plan says, in place of --quantize")

    boundaries = parser.add_argument_group("inputs and outputs")
    add = boundaries.add_mutually_exclusive_group().add_argument
    add("--nhwc-input", dest="nhwc_inputs", action="append", metavar="NAME", help="take this input as [N, H, W, C]")
    add("--nhwc-inputs", action="store_const", const=True, help="the same for each image of up to four channels")
    add = boundaries.add_mutually_exclusive_group().add_argument
    add("--quantized-io", action="store_true", help="take and return codes in place of floats")
    add("--java-io", dest="quantized_io", action="store_const", const="java", help="the same, in types that Java has")

    add = parser.add_argument_group("checks").add_argument
    add("--verify", action=argparse.BooleanOptionalAction, help="compare the result with PyTorch and mend it (default)")
    add("--device", metavar="SERIAL", help="run the check on this phone, through adb")
    add("--device-build", metavar="FOLDER", help="ExecuTorch's build for Android, for --device")
    add("--check-output", dest="checked_outputs", nargs="+", action="extend", metavar="NAME", help="judge only these")
    add("--tolerance", type=_share, metavar="SHARE", help="the largest error (default: 0.02, or 0.1 if quantized)")
    add("--max-checked-samples", type=int, metavar="N", help="how many samples the check runs (default: 8)")
    add("--no-mend", dest="mend", action="store_false", help="fail on a wrong op, in place of moving it to the CPU")
    add("--reproductions", metavar="FOLDER", help="save a script for each wrong op, with none of the model's weights")
    add("--require-full-delegation", action="store_true", help="fail if the CPU has to compute anything")

    add = parser.add_argument_group("several methods, from a model with dynamic dims").add_argument
    add(
        "--shapes",
        type=_shapes,
        nargs="+",
        action="extend",
        metavar="[NAME=]SHAPES",
        help="one static method for each, with a shape for each tensor input: prefill=1x32,32 decode=1x1,1",
    )
    add("--no-share-weights", dest="share_weights", action="store_false", help="a copy for each, as the emulator needs")

    add("--state", choices=("program", "caller"), type=str.lower, help="who keeps it (default: the program)")

    add = parser.add_argument_group("lowering").add_argument
    for flag, dest, name, about in (
        ("--skip-op", "skip_ops", "OP", "leave these ops on the CPU, such as aten.add.Tensor or softmax"),
        ("--skip-node", "skip_nodes", "ID", "leave these nodes on the CPU, by the ids that the report gives"),
    ):
        add(flag, dest=dest, nargs="+", action="extend", metavar=name, help=about)
    add("--disable-rule", dest="disabled_rules", nargs="+", action="extend", metavar="NAME", help="turn these off")
    add("--no-fold-constants", dest="fold_constants", action="store_false", help="compute constants at run time")
    add("--no-convert-state", dest="convert_state", action="store_false", help="keep state in the model's own form")
    add("--no-bfloat16-as-float16", dest="bfloat16_as_float16", action="store_false", help="leave bfloat16 to the CPU")
    add("--cpu-backend", choices=("portable", "xnnpack"), type=str.lower, help="for the ops that the NPU leaves")
    add("--max-delegate-ops", type=int, metavar="N", help="cut an HTP partition of more ops (default: 6000)")
    add("--max-delegate-bytes", type=int, metavar="N", help="cut one with more bytes of weights (default: 2 GiB)")
    add("--cache-dir", metavar="FOLDER", help="keep the results of slow stages here, for later runs")

    add = parser.add_argument_group("Ethos-U").add_argument
    add("--system-config", metavar="NAME", help="Vela's system configuration, such as Ethos_U85_SYS_DRAM_High")
    add("--memory-mode", metavar="NAME", help="Vela's memory mode, such as Shared_Sram")
    add("--vela-config", metavar="FILE.ini", help="your own file of those, in place of Arm's")
    add("--max-scratch-bytes", type=int, metavar="N", help="the memory that the NPU may use while it runs")


def add_generate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE.pte", help="a language model from etnpu lower")
    add("--tokenizer", required=True, metavar="NAME", help="a folder or a name on the hub")
    add("--prompt", required=True, metavar="TEXT")
    add("--chat", action="store_true", help="put the prompt in the tokenizer's chat template, as the user's message")
    add("--max-new-tokens", type=int, default=32, metavar="N", help="stop after so many (default: 32)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest token (default)")
    add("-v", "--verbose", action="store_true", help="show the logs of ExecuTorch and the emulator")


def with_flags(text: str) -> str:
    """Turns the options that a text names in backticks into flags: `quantize="8a8w"` into --quantize 8a8w."""
    add_lower_options(parser := argparse.ArgumentParser())
    flags = {action.dest: action for action in actions_of(parser) if action.option_strings and action.const != "java"}

    def flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in flags:
            return found[0]
        if isinstance(flags[name], argparse.BooleanOptionalAction):
            return flags[name].option_strings[value == "False"]
        return flags[name].option_strings[-1] + (f" {value}" if value and flags[name].nargs != 0 else "")

    return _OPTION.sub(flag, text)


def _shapes(text: str) -> tuple[str, list[tuple[int, ...]]]:
    """A method's name and shapes."""
    name, equals, listed = (part.strip() for part in text.rpartition("="))
    shapes = [re.sub(r"\s", "", shape).lower().replace("\N{MULTIPLICATION SIGN}", "x") for shape in listed.split(",")]
    if (equals and not name) or not all(re.fullmatch(r"([1-9][0-9]*(x[1-9][0-9]*)*)?", shape) for shape in shapes):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of shapes such as 1x32,32 or prefill=1x32,32")
    sizes = [tuple(map(int, filter(None, shape.split("x")))) for shape in shapes]
    return name or "_".join(["forward", *shapes]), sizes


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share such as 0.05 or 5%")
    return share
