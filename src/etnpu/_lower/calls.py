"""Reads which methods the caller wants, what each of them runs, and with which example."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from etnpu._errors import InputError
from etnpu._inputs import Call, Sample
from etnpu._verify.eager import Model

Models: TypeAlias = Model | Mapping[str, Model]


def examples_of(model: Models, inputs: Any, kwargs: Any) -> dict[str, Sample | None]:
    """A dict that names no methods, such as a tokenizer's result, holds keyword arguments."""
    for each in (model.values() or [model]) if isinstance(model, Mapping) else [model]:
        if not isinstance(each, Model):
            raise TypeError(f"etnpu.lower takes a torch.nn.Module or an ExportedProgram, not a {type(each).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}.")
    named, inputs = dict(kwargs or {}), _by_method([inputs] if isinstance(inputs, Call) else inputs)
    if inputs is None:
        return dict.fromkeys(
            model if isinstance(model, Mapping) else ["forward"], None if kwargs is None else ((), named)
        )
    if not names_methods(model, inputs):
        return {"forward": _as_sample(inputs, named)}
    if not all(isinstance(name, str) and name for name in inputs):
        raise TypeError(f"The names of methods must be strings, and these are {list(inputs)}.")
    if isinstance(model, Mapping) and not (isinstance(inputs, Mapping) and inputs.keys() <= model.keys()):
        raise InputError(f"With a dict of models, `inputs` must be a dict with its keys: {', '.join(model)}.")
    examples: dict[str, Sample | None] = {name: _as_sample(each, named) for name, each in inputs.items()}
    return examples | {name: None for name in (model if isinstance(model, Mapping) else ()) if name not in examples}


def names_methods(model: Models, inputs: Any) -> bool:
    if isinstance(model, Mapping) or are_calls(inputs):
        return True
    if not isinstance(inputs, Mapping) or not inputs:
        return False
    return all(
        isinstance(each, tuple) or (isinstance(each, Mapping) and (name == "forward" or _own_method(model, name)))
        for name, each in inputs.items()
    )


def are_calls(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(each, Call) for each in data)


def model_for(model: Models, method: str) -> Model:
    """A module whose `forward` is the model's own method of that name, if it has one. It shares all else."""
    if isinstance(model, Mapping):
        return model[method]
    if not (own := _own_method(model, method)):
        return model
    twin = copy.copy(model)
    vars(twin).update(
        {name: {} for name in vars(torch.nn.Module()) if "forward" in name and "hooks" in name}, forward=own
    )
    return twin


def _own_method(model: Any, name: Any) -> Callable[..., Any] | None:
    is_candidate = isinstance(model, torch.nn.Module) and isinstance(name, str) and not hasattr(torch.nn.Module, name)
    return own if is_candidate and inspect.ismethod(own := getattr(model, name, None)) else None


def _by_method(inputs: Any) -> Any:
    """Of several calls of one method, the first is its example."""
    if not are_calls(inputs):
        return inputs
    return {name: next(each for each in inputs if each.method == name) for name, *_ in inputs}


def _as_sample(given: Any, named: dict[str, Any]) -> Sample:
    if isinstance(given, Call):
        return given.args, given.kwargs
    if isinstance(given, Mapping):
        return (), {**given, **named}
    if not isinstance(given, tuple | list | torch.Tensor):
        raise TypeError(f"inputs must be a tuple of the model's inputs, such as (x,), not a {type(given).__name__}.")
    return (given,) if isinstance(given, torch.Tensor) else tuple(given), named
