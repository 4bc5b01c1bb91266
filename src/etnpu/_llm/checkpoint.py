"""Loads a causal model and its tokenizer, without running any code that comes with them."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

import torch

from etnpu._compat.private.torch import tree_leaves
from etnpu._errors import InputError, brief, is_lack_of_memory

Checkpoint: TypeAlias = torch.nn.Module | str | os.PathLike[str]


def transformers() -> ModuleType:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise InputError("Language models need transformers. Install it with: pip install 'etnpu[llm]'") from error


def load_config(model: Checkpoint) -> Any:
    library = transformers()
    if isinstance(model, str | os.PathLike):
        with _loading("the model", model):
            return library.AutoConfig.from_pretrained(model, trust_remote_code=False)
    if not isinstance(model, library.PreTrainedModel):
        raise TypeError(
            f"etnpu.lower_llm takes a transformers model, a folder or a name, not a {type(model).__name__}."
        )
    return model.config


def load_model(model: Checkpoint) -> Any:
    if not isinstance(model, str | os.PathLike):
        return model
    with _loading("the model", model):
        loaded, info = transformers().AutoModelForCausalLM.from_pretrained(
            model, trust_remote_code=False, dtype="auto", output_loading_info=True
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{model} has no values for {missing[0]}, which would be random. It is no whole causal model.")
    return loaded


def load_tokenizer(source: Any) -> Any:
    """`source` is a tokenizer, a folder or a name."""
    if not isinstance(source, str | os.PathLike):
        return source
    with _loading("a tokenizer", source):
        tokenizer = transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one of a bare configuration.
        raise InputError(f"{source} holds no tokenizer. Name one in `tokenizer`.")
    return tokenizer


def special_ids(model: Any) -> tuple[int | None, list[int]]:
    """The id that starts a text, and those that end one."""
    configs = getattr(model, "generation_config", None), model.config.get_text_config()
    starts, ends = ([getattr(each, name, None) for each in configs] for name in ("bos_token_id", "eos_token_id"))
    ids = (each for each in tree_leaves(ends) if each is not None)
    return next((each for each in starts if each is not None), None), list(dict.fromkeys(ids))


@contextlib.contextmanager
def _loading(what: str, source: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the hub raise every type.
        if is_lack_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source} needs code of its own, which etnpu does not run. If you trust it, load the model yourself "
                "and pass it to etnpu.lower_llm."
            ) from None
        raise InputError(f"Cannot load {what} from {source}: {brief(error)}") from error
