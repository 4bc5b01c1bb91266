"""Makes the methods to lower of the caller's model, inputs and samples."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram

from etnpu._errors import InputError, brief
from etnpu._inputs import Sample, flat_inputs
from etnpu._lower.job import Method
from etnpu._lower.progress import Announce
from etnpu._lower.settings import Settings
from etnpu._samples.samples import samples_for
from etnpu._state import cloned, keeping
from etnpu._verify.eager import Model
from etnpu.backends.transforms.rewrite.arguments import arguments


def methods_of(model: Model, inputs: Any, kwargs: Any, settings: Settings, announce: Announce) -> dict[str, Method]:
    if not isinstance(model, Model):
        raise TypeError(f"etnpu.lower takes a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}.")
    examples = _examples(inputs, kwargs)
    methods = {}
    for name, example in examples.items():
        if isinstance(model, ExportedProgram):
            program, example = model, example or model.example_inputs
            if example:
                flat_inputs(program, *example)
        else:
            announce("Exporting" if name == "forward" else f"Exporting {name}")
            program = _export(model, example)
        calibration = samples_for(program, _of_method(settings, "calibration", name, examples), "calibration data")
        evaluation = samples_for(program, _of_method(settings, "evaluation", name, examples), "evaluation data")
        methods[name] = Method(program, model, example, calibration, evaluation)
        if settings.verify and not methods[name].samples:
            raise InputError("The exported program holds no example inputs to verify with. Add `evaluation`.")
    if any(is_in_training_mode(method.program) for method in methods.values()):
        warnings.warn("The model was exported in training mode. Call model.eval() before exporting it.", stacklevel=1)
    return methods


def is_in_training_mode(program: ExportedProgram) -> bool:
    """Whether a dropout drops or a batch norm updates its statistics."""
    for node in program.graph.nodes:
        if isinstance(node.target, OpOverload) and re.search("dropout|batch_norm", node.target.name()):
            given = arguments(node)
            if (given.get("train") and given.get("p")) or (given.get("training") and given.get("running_mean")):
                return True
    return False


def _examples(inputs: Any, kwargs: Any) -> dict[str, Sample | None]:
    """A dict of tuples names methods. Any other dict, such as a tokenizer's result, holds keyword arguments."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}.")
    named = dict(kwargs or {})
    if inputs is None:
        return {"forward": None if kwargs is None else ((), named)}
    if isinstance(inputs, Mapping):
        if not inputs or not all(isinstance(each, tuple) for each in inputs.values()):
            return {"forward": ((), {**inputs, **named})}
        if not all(isinstance(name, str) and name for name in inputs):
            raise TypeError(f"The names of methods must be strings, and these are {list(inputs)}.")
        return {name: (args, named) for name, args in inputs.items()}
    if not isinstance(inputs, tuple | list | torch.Tensor):
        raise TypeError(f"inputs must be a tuple of the model's inputs, such as (x,), not a {type(inputs).__name__}.")
    return {"forward": ((inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), named)}


def _of_method(settings: Settings, option: str, method: str, methods: Mapping[str, Any]) -> Any:
    data = getattr(settings, option)
    if isinstance(data, Mapping) and data and set(data) <= set(methods):
        return data.get(method)
    if data is not None and len(methods) > 1:
        raise InputError(f"With several methods, `{option}` must be a dict with the keys {', '.join(methods)}.")
    return data


def _export(model: torch.nn.Module, example: Sample | None) -> ExportedProgram:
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
    raise InputError(f"torch.export cannot export the model, with or without strict: {brief(errors[0])}") from errors[0]
