"""`etnpu.lower` as its caller sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch

from etnpu._errors import suggestion
from etnpu._lower.calls import Models
from etnpu._lower.methods import methods_of
from etnpu._lower.pipeline import lower_with
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import Settings
from etnpu._lower.surroundings import our_warnings_only, quiet
from etnpu._progress import Announce, shown_stages
from etnpu.exir.speed.scope import turn

_P = ParamSpec("_P")
_Request = TypeVar("_Request", bound=Settings)


@dataclasses.dataclass(frozen=True)
class _Arguments(Settings):
    model: Models
    inputs: tuple | list | torch.Tensor | Mapping[str, Any] | None = None
    kwargs: Mapping[str, Any] | None = None


def taking(
    request: Callable[_P, _Request],
) -> Callable[[Callable[[_Request, Announce], LoweredModel]], Callable[_P, LoweredModel]]:
    """Makes a public function whose parameters, for `help()` and type checkers too, are the fields of `request`."""
    signature = inspect.signature(request).replace(return_annotation="LoweredModel")

    def publish(work: Callable[[_Request, Announce], LoweredModel]) -> Callable[_P, LoweredModel]:
        @functools.wraps(work)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> LoweredModel:
            if unknown := [name for name in kwargs if name not in signature.parameters]:
                hint = suggestion(unknown[0], signature.parameters)
                raise TypeError(f"etnpu.{work.__name__} has no option '{unknown[0]}'.{hint}")
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"etnpu.{work.__name__}: {error}.") from None
            settings = request(*args, **kwargs)
            with (
                turn(),
                our_warnings_only(settings.verbose),
                shown_stages(verbose=settings.verbose) as announce,
                contextlib.nullcontext() if settings.verbose else quiet(),
            ):
                return work(settings, announce)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return publish


@taking(_Arguments)
def lower(given: _Arguments, announce: Announce) -> LoweredModel:
    """Lowers a module or an exported program for an NPU, runs the result on the desktop, and mends what is wrong.

    Args:
        model: A module in eval mode, an `ExportedProgram`, or a dict of those by method.
        inputs: The arguments of one call. A dict of tuples, or a list of `etnpu.call(...)`, makes several methods.
            Each runs the model's own method of that name if there is one, and otherwise `forward`.
        kwargs: That call's keyword arguments.
        soc: The target, such as "SM8650", "ethos-u85-256" or "TOSA-1.0+INT".
        quantize: The bits of activations and weights, such as "16a8w", or "auto" to search for the cheapest mix.
        calibration: Samples from which value ranges are learned: any iterable, or the path of a file or a folder.
            For several methods, a dict of those or a list of `etnpu.call(...)` in order.
        evaluation: Other samples, by which the result is judged.
        skip_ops: Ops to leave on the CPU, such as "softmax" or `torch.ops.aten.add.Tensor`.
        skip_nodes: Nodes to leave on the CPU, by their ids in the report.
        require_full_delegation: Fail if the CPU has to compute anything.
        nhwc_inputs: The names of the inputs to take as [N, H, W, C], or True for every image.
        quantized_io: Take and return codes in place of floats. "java" declares 16-bit codes as float16,
            since Java has no uint16 tensor.
        share_weights: Let several methods share one copy of their weights.
        state: "caller" makes inputs of the state and returns its new rows, for a loader that shares none.
        constant_methods: Values by name, which the file returns from methods of those names.
        cpu_backend: "xnnpack" hands it the ops that the NPU leaves, in place of the portable kernels.
        etrecord: Keep what `save_etrecord` needs, which maps a device's profile to your source lines.
        min_sqnr: The decibels that each part of each output must reach. The default is 25 for "auto".
        metric: A function of the result's and the float outputs, each a list by sample. It replaces `tolerance`.
        min_metric: The least that `metric` must return.
        block_size: How many 4-bit weights share a scale. The default is 32.
        cache_bits: 8 or 16 for each cache of attention. By default it gets 8 where the samples show little loss.
        keep_float: Modules, classes of modules or ops that are not quantized.
        keep_16bit: Modules, classes of modules or ops that get 16-bit activations.
        plan: An earlier result's `plan`, or the path of a saved one, in place of `quantize`.
        bfloat16_as_float16: Run bfloat16 ops on HTP in fp16, and not on the CPU.
        verify: Run the result on the desktop, and compare it with `model`.
        device: An `etnpu.Device`, on which to run that check in place of the desktop.
        tolerance: The largest error that passes. The default is 0.02, or 0.1 if quantized.
        checked_outputs: The positions or names of the outputs that count. By default all do.
        max_checked_samples: How many samples of each method the check runs.
        mend: Leave a wrong op on the CPU and lower again, in place of failing.
        reproductions: A folder that gets a script for each op at fault, with none of the model's weights.
        system_config: Vela's system configuration, for an Ethos-U.
        memory_mode: Vela's memory mode, for an Ethos-U.
        vela_config: Your own .ini file of those.
        max_scratch_bytes: The memory that an Ethos-U may use while it runs. Vela's smaller schedules are tried first.
        fold_constants: False computes constants at run time.
        convert_state: False keeps state in the model's own type and order, and not as the NPU reads it.
        estimate: Add the compiler's estimate of the cycles to the report.
        max_delegate_ops: Cut an HTP partition of more ops than this. The default is 6,000.
        max_delegate_bytes: Cut an HTP partition with more bytes of weights than this. The default is 2 GiB.
        cache_dir: A folder for the results of slow stages, which a later run then repeats only if they would differ.
        disabled_rules: The names of rules to turn off, such as one for a fault that your device lacks.
        verbose: Show the logs and warnings of ExecuTorch and the vendor's compiler.

    Raises:
        InputError: An option, a file or a sample cannot be used, or the model cannot be exported.
        CheckError: The result is wrong, or not as was required. The error has it as `result`.
        CompilerCrashError: The vendor's compiler crashed, and no op is to blame.
        MemoryError: Memory ran out.
    """
    return lower_with(given, lambda: methods_of(given.model, given.inputs, given.kwargs, given, announce), announce)
