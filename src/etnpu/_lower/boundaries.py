"""The last step of `etnpu.lower` under `nhwc_inputs`, `quantized_io` or `state`: new forms for the inputs and outputs.

It edits a result that is already checked, so node ids, diagnoses and mending know nothing of it.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.passes.quantize_io_pass import get_config_method_name
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._backends import backend_of_delegate
from etnpu._compat.private.exir import constant_methods_of, set_constant_methods, set_programs
from etnpu._errors import CheckError, InputError, brief, suggestion
from etnpu._inputs import describe_input, flat_inputs
from etnpu._judge.error import relative_error
from etnpu._lower.callers_state import StateKeeper, with_callers_state
from etnpu._lower.compilation import Compiled
from etnpu._lower.job import Job
from etnpu._report.collect import BOUNDARIES
from etnpu._report.records import Boundary
from etnpu._verify.execution import Run, run_lowered
from etnpu._verify.result import percent
from etnpu.exir.backend.apart import Crash
from etnpu.exir.backend.compiling import compile_again
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.op import set_value
from etnpu.exir.graph.stored import user_inputs, user_results
from etnpu.exir.passes.boundaries import TO_NHWC, BoundaryEditor, is_delegate_result

_MOST_IMAGE_CHANNELS = 4


def nhwc_positions(job: Job) -> dict[str, list[int]]:
    """By method, the inputs that `nhwc_inputs` means. Raises InputError if it names one that cannot be NHWC."""
    wanted = job.settings.nhwc_inputs
    if not wanted:
        return {name: [] for name in job.methods}
    inputs = {name: user_inputs(method.program) for name, method in job.methods.items()}
    every = [slot for slots in inputs.values() for slot in slots]
    listed = ", ".join(dict.fromkeys(map(describe_input, every)))
    if wanted is True:
        chosen = {slot for slot in every if _is_image(slot.meta.get("val"))}
        if not chosen:
            raise InputError(f"`nhwc_inputs` found no image of up to four channels. Name the inputs, from {listed}.")
    else:
        names, known = [wanted] if isinstance(wanted, str) else list(wanted), [slot.name for slot in every]
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"The model has no input '{unknown[0]}'.{suggestion(unknown[0], known)} It has {listed}.")
        chosen = {slot for slot in every if slot.name in names}
    for slot in filter(chosen.__contains__, every):
        value = slot.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.dim() != len(TO_NHWC):
            raise InputError(f"An NHWC input has four dims, and {describe_input(slot)} has not.")
        if not value.is_contiguous():
            raise InputError(f"'{slot.name}' was exported with strides of its own. Export it as a contiguous tensor.")
    return {name: [at for at, slot in enumerate(slots) if slot in chosen] for name, slots in inputs.items()}


def with_boundaries(job: Job, plain: Compiled, tolerance: float | None) -> Compiled:
    """With a tolerance, the result must compute what `plain` does."""
    result, changed = plain, {name: list[Boundary]() for name in job.methods}
    if job.settings.nhwc_inputs or job.settings.quantized_io:
        result, changed = _with_new_forms(job, result)
    if job.settings.state == "caller":
        result = with_callers_state(result)
    if tolerance is not None and result is not plain:
        _check(job, plain, result, changed, tolerance)
    return result


def _with_new_forms(job: Job, plain: Compiled) -> tuple[Compiled, dict[str, list[Boundary]]]:
    job.announce("Compiling with the new inputs and outputs")
    edge, nhwc = copy.copy(plain.edge), nhwc_positions(job)
    editors = {name: BoundaryEditor(edge.exported_program(name), backend_of_delegate) for name in job.methods}
    changed = {name: list(_edit(name, each, nhwc[name], job.settings.quantized_io)) for name, each in editors.items()}
    scaled = [each for each in itertools.chain(*changed.values()) if each.scale is not None]
    if job.settings.quantized_io and not scaled:
        raise InputError("`quantized_io` has no effect, since no input or output is quantized. Add `quantize`.")
    if job.settings.quantized_io == "java":
        changed = {name: [_for_java(editors[name].program, each) for each in own] for name, own in changed.items()}
    set_programs(edge, {name: editor.finish() for name, editor in editors.items()})
    set_constant_methods(edge, {**(constant_methods_of(edge) or {}), **dict(_constant_methods(scaled))})
    for name, editor in editors.items():
        editor.program.graph_module.meta[BOUNDARIES] = tuple(changed[name])
    if any(editor.has_edited_a_delegate for editor in editors.values()):
        _compile(job, editors)
    return dataclasses.replace(plain, edge=edge), changed


def _is_image(value: Any) -> bool:
    is_pixels = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.dtype == torch.uint8)
    return is_pixels and value.dim() == len(TO_NHWC) and bool(value.shape[1] <= _MOST_IMAGE_CHANNELS)


def _edit(method: str, editor: BoundaryEditor, nhwc: Sequence[int], quantized: object) -> Iterator[Boundary]:
    written = set(editor.program.graph_signature.user_inputs_to_mutate.values())
    for index, slot in enumerate(user_inputs(editor.program)):
        if index in nhwc and slot.name in written:
            raise InputError(f"The model writes to its input '{slot.name}', which therefore cannot be NHWC.")
        if index in nhwc:
            editor.take_permuted(slot, TO_NHWC)
        is_float = isinstance(value := slot.meta.get("val"), torch.Tensor) and value.dtype == torch.float32
        encoding = editor.take_codes(slot) if quantized and is_float and slot.name not in written else None
        if encoding or index in nhwc:
            yield _record(method, "input", index, slot, encoding, is_nhwc=index in nhwc)
    for index, encoding in editor.return_codes().items() if quantized else ():
        yield _record(method, "output", index, user_results(editor.program)[index], encoding, is_nhwc=False)


def _for_java(program: ExportedProgram, boundary: Boundary) -> Boundary:
    """Java passes a `short[]` as a float16 tensor, and QNN takes the bytes as they are."""
    if boundary.dtype not in ("uint16", "int16"):
        return boundary
    node = (user_inputs if boundary.kind == "input" else user_results)(program)[boundary.index]
    others = [user for user in node.users if user.op != "output" and user.target is not executorch_call_delegate]
    if others or not (boundary.kind == "input" or is_delegate_result(node)):
        raise InputError(f'The CPU works on {boundary.kind} {boundary.index}, so `quantized_io="java"` cannot apply.')
    set_value(node, node.meta["val"].half())
    for call in node.all_input_nodes:
        set_value(call, [node.meta["val"] if at == node.args[1] else each for at, each in enumerate(call.meta["val"])])
    return dataclasses.replace(boundary, dtype="float16", holds=boundary.dtype)


def _record(method: str, kind: str, index: int, node: Node, encoding: Encoding | None, *, is_nhwc: bool) -> Boundary:
    value = node.meta["val"]
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    numbers = encoding.arguments[:4] if encoding else ()
    return Boundary(method, kind, index, str(value.dtype).removeprefix("torch."), shape, is_nhwc, *numbers)


def _constant_methods(scaled: Sequence[Boundary]) -> Iterator[tuple[str, Any]]:
    """An app reads these from the .pte, under the names that ExecuTorch's own passes use."""
    for each in scaled:
        numbers = {"scale": each.scale, "zp": each.zero_point, "quant_min": each.quant_min, "quant_max": each.quant_max}
        yield from ((get_config_method_name(each.method, each.kind, each.index, key), n) for key, n in numbers.items())


def _compile(job: Job, editors: dict[str, BoundaryEditor]) -> None:
    way_out = "Lower it without `nhwc_inputs` and `quantized_io`."
    try:
        compile_again({name: editor.delegates for name, editor in editors.items()})
    except (RuntimeError, Crash) as error:
        raise InputError(
            f"The compiler for {job.chip.name} fails on the new inputs and outputs: {brief(error)} {way_out}"
        ) from error


def _check(job: Job, plain: Compiled, result: Compiled, changed: dict[str, list[Boundary]], tolerance: float) -> None:
    job.announce("Verifying the new inputs and outputs")
    calls = [
        (name, flat_inputs(method.program, *sample))
        for name, method in job.methods.items()
        for sample in itertools.islice(method.samples, job.settings.max_checked_samples)
    ]
    converted = [(name, in_programs_form(values, changed[name], "input")) for name, values in calls]

    def keeping_state(run: Run) -> Run:
        keeper = StateKeeper(result.edge, run)
        return lambda method, inputs: keeper(method, *inputs)

    new = run_lowered(result.serialized, converted, through=keeping_state)
    runs = zip(calls, run_lowered(plain.serialized, calls), new)
    for (name, _), before, after in runs:
        for index, (wanted, got) in enumerate(zip(before, _as_the_model_gives(after, changed[name]), strict=True)):
            if (error := relative_error(got, wanted)) > tolerance:
                raise CheckError(
                    f"With the new inputs and outputs, output {index} of '{name}' is off by {percent(error)}. "
                    "Lower it without `nhwc_inputs`, `quantized_io` and `state`."
                )


def in_programs_form(values: Sequence[Any], boundaries: Iterable[Boundary], kind: str) -> list[Any]:
    values = list(values)
    for each in (each for each in boundaries if each.kind == kind):
        value = values[each.index]
        if each.scale is not None:
            codes = _encoding(each).encode(value).to(getattr(torch, each.holds or each.dtype))
            value = codes.view(getattr(torch, each.dtype))
        values[each.index] = value.permute(TO_NHWC).contiguous() if each.is_nhwc else value
    return values


def _as_the_model_gives(outputs: Sequence[Any], boundaries: Iterable[Boundary]) -> list[Any]:
    values = list(outputs)
    for each in (each for each in boundaries if each.kind == "output"):
        values[each.index] = _encoding(each).decode(values[each.index].view(getattr(torch, each.holds or each.dtype)))
    return values


def _encoding(each: Boundary) -> Encoding:
    return Encoding(each.scale, each.zero_point, each.quant_min, each.quant_max)  # type: ignore[arg-type]
