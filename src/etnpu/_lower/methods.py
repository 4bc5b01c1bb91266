"""Makes the methods to lower of the caller's model, inputs and samples."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu._draws import is_random
from etnpu._errors import InputError, brief
from etnpu._inputs import Call, Sample, flat_inputs
from etnpu._lower.calls import Models, are_calls, examples_of, model_for, names_methods
from etnpu._lower.constants import with_written_constants_as_buffers
from etnpu._lower.job import Method
from etnpu._lower.settings import Settings
from etnpu._lower.shared_state import resumed_in_order, with_state_written_by_all
from etnpu._outputs import chosen_outputs
from etnpu._progress import Announce
from etnpu._runner import is_real
from etnpu._samples.samples import samples_for
from etnpu._state import cloned, keeping
from etnpu.backends.transforms.folding.unpack_checkpoint import UnpackCheckpoint, packed_weights
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import describe
from etnpu.exir.graph.stored import Stored

_SAMPLES = ("calibration", "evaluation")


def methods_of(model: Models, inputs: Any, kwargs: Any, settings: Settings, announce: Announce) -> dict[str, Method]:
    examples = examples_of(model, inputs, kwargs)
    is_made_static = (
        isinstance(model, ExportedProgram) and bool(model.range_constraints) and names_methods(model, inputs)
    )
    data = {option: _SampleData(settings, option, examples, model if is_made_static else None) for option in _SAMPLES}
    programs, models = {}, {name: model_for(model, name) for name in examples}
    for name, example in examples.items():
        if isinstance(own := models[name], ExportedProgram):
            program, example = own, example or own.example_inputs
            if example:
                flat_inputs(program, *example)
        if is_made_static or not isinstance(own, ExportedProgram):
            announce("Exporting" if name == "forward" else f"Exporting {name}")
            program = export(own.module() if isinstance(own, ExportedProgram) else own, example, name)
        refuse_training_mode(program)
        if packed_weights(program.graph_module, Stored.of(program)):
            rounds_inputs = any("choose_qparams" in str(node.target) for node in program.graph.nodes)
            UnpackCheckpoint(program := copy_without_weights(program)).call(program.graph_module)
            models[name] = program if rounds_inputs else own  # That rounding is noise, which the NPU leaves out.
        programs[name], examples[name] = program, example
    chosen, methods = chosen_outputs(programs, settings.checked_outputs), {}
    for name, marked in (with_state_written_by_all(programs) if len(programs) > 1 else programs).items():
        program = with_written_constants_as_buffers(marked)
        calibration, evaluation = (data[option].of(name, program) for option in _SAMPLES)
        turns = data["evaluation" if evaluation else "calibration"].turns(name)
        methods[name] = Method(program, models[name], examples[name], calibration, evaluation, chosen[name], turns)
        if settings.verify and not methods[name].samples:
            raise InputError("The exported program holds no example inputs to verify with. Add `evaluation`.")
    return resumed_in_order(methods, [each.method for each in data["calibration"].calls])


def refuse_training_mode(program: ExportedProgram) -> None:
    """A dropout that drops, or a batch norm that updates its statistics."""
    for module in program.graph_module.modules():
        for op in map(Op, module.graph.nodes) if isinstance(module, GraphModule) else ():
            drops = is_random(op.node) and bool(op.get("train") or op.get("dropout_p"))
            if drops or ("batch_norm" in op.name and op.get("training") and op.get("running_mean")):
                raise InputError(
                    f"The model is in training mode at {describe(op.node)}, so its results would vary from call to "
                    "call. Call model.eval() before exporting it, and give a functional op training=self.training."
                )


class _SampleData:
    """One option's samples. Those for a `dynamic` program need not name their method: each goes where it fits."""

    def __init__(self, settings: Settings, option: str, methods: Collection[str], dynamic: Any) -> None:
        self._data, self._role = getattr(settings, option), f"{option} data"
        self.calls: Sequence[Call] = self._data if are_calls(self._data) else ()
        if unknown := [each.method for each in self.calls if each.method not in methods]:
            raise InputError(f"`{option}` has a call of '{unknown[0]}', and the methods are {', '.join(methods)}.")
        self._is_by_method = isinstance(self._data, Mapping) and bool(self._data) and set(self._data) <= set(methods)
        self._pool: Sequence[Sample] = []
        if self._data is not None and not self._is_by_method and not self.calls:
            if dynamic:
                self._pool = samples_for(dynamic, self._data, self._role)
            elif len(methods) > 1:
                raise InputError(
                    f"With several methods, `{option}` must be a dict with the keys {', '.join(methods)}, "
                    "or a list of etnpu.call(...) in order."
                )

    def turns(self, method: str) -> list[int]:
        return [at for at, each in enumerate(self.calls) if each.method == method]

    def of(self, method: str, program: ExportedProgram) -> Sequence[Sample]:
        if self.calls:
            return [self._checked(program, at) for at in self.turns(method)]
        if fitting := [sample for sample in self._pool if _fits(program, sample)]:
            return fitting
        if self._pool:  # They may be batches of another size, which can be cut.
            is_file = isinstance(self._data, str | os.PathLike)
            again = self._data if is_file else [(*args, *kwargs.values()) for args, kwargs in self._pool]
            return samples_for(program, again, f"{self._role} for '{method}'")
        return samples_for(program, self._data.get(method) if self._is_by_method else self._data, self._role)

    def _checked(self, program: ExportedProgram, at: int) -> Sample:
        _, args, kwargs = self.calls[at]
        try:
            values = flat_inputs(program, args, kwargs)
        except InputError as error:
            raise InputError(f"Call {at + 1:,} of the {self._role} does not fit the model. {error}") from None
        if any(is_real(value) and (value.isnan() | value.isposinf()).any() for value in values):
            raise InputError(f"Call {at + 1:,} of the {self._role} holds a NaN or an infinity.")
        return args, kwargs


def _fits(program: ExportedProgram, sample: Sample) -> bool:
    try:
        flat_inputs(program, *sample)
    except InputError:
        return False
    return True


def export(model: torch.nn.Module, example: Sample | None, method: str, dynamic_shapes: Any = None) -> ExportedProgram:
    if example is None:
        raise TypeError("A module needs example inputs, as in etnpu.lower(model, (x,), soc=...).")
    errors = []
    for strict in (False, True):  # Dynamo traces some code that plain tracing cannot, such as calls into NumPy.
        try:
            with keeping([model]):
                return torch.export.export(model, *cloned(example), dynamic_shapes=dynamic_shapes, strict=strict)
        except MemoryError:
            raise
        except Exception as error:  # The model's own code raises every type.
            errors.append(error)
    what = "the model" if method == "forward" else f"the method '{method}'"
    raise InputError(f"torch.export cannot export {what}, with or without strict: {brief(errors[0])}") from errors[0]
