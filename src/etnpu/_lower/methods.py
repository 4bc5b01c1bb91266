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
from etnpu._lower.constants import with_written_constants_as_buffers
from etnpu._lower.job import Method
from etnpu._lower.settings import Settings
from etnpu._lower.shared_state import with_state_written_by_all
from etnpu._outputs import chosen_outputs
from etnpu._progress import Announce
from etnpu._samples.samples import samples_for
from etnpu._state import cloned, keeping
from etnpu._verify.eager import Model
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.provenance import describe

_SAMPLES = ("calibration", "evaluation")


def methods_of(model: Model, inputs: Any, kwargs: Any, settings: Settings, announce: Announce) -> dict[str, Method]:
    if not isinstance(model, Model):
        raise TypeError(f"etnpu.lower takes a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}.")
    examples = _examples(inputs, kwargs)
    is_made_static = isinstance(model, ExportedProgram) and bool(model.range_constraints) and _names_methods(inputs)
    data = {option: _SampleData(settings, option, examples, model if is_made_static else None) for option in _SAMPLES}
    programs, methods = {}, {}
    for name, example in examples.items():
        if isinstance(model, ExportedProgram):
            program, example = model, example or model.example_inputs
            if example:
                flat_inputs(program, *example)
        if is_made_static or not isinstance(model, ExportedProgram):
            announce("Exporting" if name == "forward" else f"Exporting {name}")
            program = _export(model.module() if isinstance(model, ExportedProgram) else model, example, name)
        _refuse_training_mode(program)
        programs[name], examples[name] = program, example
    chosen = chosen_outputs(programs, settings.checked_outputs)
    for name, marked in (with_state_written_by_all(programs) if len(programs) > 1 else programs).items():
        program, example = with_written_constants_as_buffers(marked), examples[name]
        calibration, evaluation = (data[option].of(name, program) for option in _SAMPLES)
        methods[name] = Method(program, model, example, calibration, evaluation, chosen[name])
        if settings.verify and not methods[name].samples:
            raise InputError("The exported program holds no example inputs to verify with. Add `evaluation`.")
    return methods


def _refuse_training_mode(program: ExportedProgram) -> None:
    """A dropout that drops, or a batch norm that updates its statistics."""
    for module in program.graph_module.modules():
        for op in map(Op, module.graph.nodes) if isinstance(module, GraphModule) else ():
            drops = is_random(op.node) and bool(op.get("train") or op.get("dropout_p"))
            if drops or ("batch_norm" in op.name and op.get("training") and op.get("running_mean")):
                raise InputError(
                    f"The model is in training mode at {describe(op.node)}, so its results would vary from call to "
                    "call. Call model.eval() before exporting it, and give a functional op training=self.training."
                )


def _examples(inputs: Any, kwargs: Any) -> dict[str, Sample | None]:
    """A dict of tuples names methods. Any other dict, such as a tokenizer's result, holds keyword arguments."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}.")
    named = dict(kwargs or {})
    if inputs is None:
        return {"forward": None if kwargs is None else ((), named)}
    if isinstance(inputs, Mapping):
        if not _names_methods(inputs):
            return {"forward": ((), {**inputs, **named})}
        if not all(isinstance(name, str) and name for name in inputs):
            raise TypeError(f"The names of methods must be strings, and these are {list(inputs)}.")
        return {
            name: (each.args, each.kwargs) if isinstance(each, Call) else (each, named) for name, each in inputs.items()
        }
    if not isinstance(inputs, tuple | list | torch.Tensor):
        raise TypeError(f"inputs must be a tuple of the model's inputs, such as (x,), not a {type(inputs).__name__}.")
    return {"forward": ((inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), named)}


def _names_methods(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and bool(inputs) and all(isinstance(each, tuple) for each in inputs.values())


class _SampleData:
    """One option's samples. Those for a `dynamic` program need not name their method: each goes where it fits."""

    def __init__(self, settings: Settings, option: str, methods: Collection[str], dynamic: Any) -> None:
        self._data, self._role = getattr(settings, option), f"{option} data"
        self._is_by_method = isinstance(self._data, Mapping) and bool(self._data) and set(self._data) <= set(methods)
        self._pool: Sequence[Sample] = []
        if self._data is not None and not self._is_by_method:
            if dynamic:
                self._pool = samples_for(dynamic, self._data, self._role)
            elif len(methods) > 1:
                raise InputError(f"With several methods, `{option}` must be a dict with the keys {', '.join(methods)}.")

    def of(self, method: str, program: ExportedProgram) -> Sequence[Sample]:
        if fitting := [sample for sample in self._pool if _fits(program, sample)]:
            return fitting
        if self._pool:  # They may be batches of another size, which can be cut.
            is_file = isinstance(self._data, str | os.PathLike)
            again = self._data if is_file else [(*args, *kwargs.values()) for args, kwargs in self._pool]
            return samples_for(program, again, f"{self._role} for '{method}'")
        return samples_for(program, self._data.get(method) if self._is_by_method else self._data, self._role)


def _fits(program: ExportedProgram, sample: Sample) -> bool:
    try:
        flat_inputs(program, *sample)
    except InputError:
        return False
    return True


def _export(model: torch.nn.Module, example: Sample | None, method: str) -> ExportedProgram:
    if example is None:
        raise TypeError("A module needs example inputs, as in etnpu.lower(model, (x,), soc=...).")
    errors = []
    for strict in (False, True):  # Dynamo traces some code that plain tracing cannot, such as calls into NumPy.
        try:
            with keeping([model]):
                return torch.export.export(model, *cloned(example), strict=strict)
        except MemoryError:
            raise
        except Exception as error:  # The model's own code raises every type.
            errors.append(error)
    what = "the model" if method == "forward" else f"the method '{method}'"
    raise InputError(f"torch.export cannot export {what}, with or without strict: {brief(errors[0])}") from errors[0]
