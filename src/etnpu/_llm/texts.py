"""Reads calibration for a language model: texts, chats or token ids, from Python or from files."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etnpu._errors import InputError, brief
from etnpu._files import check_readable
from etnpu._samples.samples import MOST_ITEMS
from etnpu.exir.graph.op import is_integer

_SUFFIXES = ".txt", ".md", ".jsonl", ".json"
_TEXT_KEYS, _CHAT_KEYS = ("text", "content"), ("messages", "conversations")
_LONGEST_TEXT = 2**18  # Characters. No window of the calibration reaches further.
_LARGEST_FILE = 2**30


def token_ids(data: Any, tokenizer: Callable[[], Any], vocabulary: int, enough: int, role: str) -> list[Tensor]:
    """One tensor for each document, until there are `enough` tokens. `tokenizer` is asked for only if it is needed."""
    documents, count = [], 0
    for place, entry in itertools.islice(_entries(data, role), MOST_ITEMS):
        try:
            rows = _tokenized(entry, tokenizer)
        except ValueError as error:
            raise InputError(f"Cannot use {place}: {brief(error).rstrip('.')}.") from None
        if rows.numel() and not 0 <= rows.min() <= rows.max() < vocabulary:
            raise InputError(f"{place[0].upper()}{place[1:]} has ids beyond the model's {vocabulary:,} tokens.")
        documents += [row for row in rows if len(row)]
        if (count := count + rows.numel()) >= enough:
            break
    if not documents:
        raise InputError(f"The {role} holds no text.")
    return documents


def _entries(data: Any, role: str) -> Iterator[tuple[str, Any]]:
    """Each with what the user knows it as. A single string is a path."""
    if isinstance(data, str | os.PathLike):
        for path in _files(Path(data), role):
            yield from _entries_of_file(path, role)
    elif isinstance(data, Tensor | np.ndarray | Mapping) or _is_chat(data) or _are_ids(data):
        yield f"the {role}", data
    elif isinstance(data, Iterable):
        yield from ((f"item {at:,} of the {role}", each) for at, each in enumerate(data, 1))
    else:
        raise InputError(f"The {role} must be texts, token ids or a path, not a {type(data).__name__}.")


def _files(path: Path, role: str) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    visible = (
        each for each in path.rglob("*") if not any(part.startswith(".") for part in each.relative_to(path).parts)
    )
    files = sorted(each for each in visible if each.is_file() and each.stat().st_size)
    if others := [each for each in files if each.suffix.lower() not in _SUFFIXES]:
        raise InputError(
            f"The {role} in {path} has {others[0]}, which is none of {', '.join(_SUFFIXES)}. Move it away."
        )
    return files


def _entries_of_file(path: Path, role: str) -> Iterator[tuple[str, Any]]:
    check_readable(path, f"the {role}")
    if path.suffix.lower() not in _SUFFIXES or path.stat().st_size > _LARGEST_FILE:
        raise InputError(
            f"The {role} {path} must be a {', '.join(_SUFFIXES)} file of up to 1 GiB, or a folder of those."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        if path.suffix.lower() == ".jsonl":
            lines = ((at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip())
            yield from ((f"line {at:,} of {path}", _parsed(line, f"line {at:,} of {path}")) for at, line in lines)
        elif path.suffix.lower() == ".json":
            content = _parsed(text, str(path))
            yield from _entries([content] if isinstance(content, str) else content, f"{role} in {path}")
        else:
            yield str(path), text.strip()
    except UnicodeError:
        raise InputError(f"The {role} {path} is not in UTF-8. Save it in that encoding.") from None


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {place} as JSON: {error}.") from None


def _tokenized(entry: Any, tokenizer: Callable[[], Any]) -> Tensor:
    """As [documents, tokens]."""
    if isinstance(entry, Mapping):
        key = next((each for each in ("input_ids", *_CHAT_KEYS, *_TEXT_KEYS) if each in entry), None)
        if key is None:
            raise ValueError(
                f"it has the keys {', '.join(map(str, entry))}, and needs 'text', 'messages' or 'input_ids'"
            )
        entry = entry[key]
    if _is_chat(entry):
        if not tokenizer().chat_template:
            raise ValueError("it is a chat, and the tokenizer has no chat template")
        text = tokenizer().apply_chat_template(list(entry), tokenize=False)
        entry = tokenizer()(text[:_LONGEST_TEXT], add_special_tokens=False).input_ids
    elif isinstance(entry, str):
        entry = tokenizer()(entry[:_LONGEST_TEXT]).input_ids if entry.strip() else []
    is_listed = isinstance(entry, list | tuple) and (not entry or _are_ids(entry) or all(map(_are_ids, entry)))
    ids = (
        torch.tensor(entry, dtype=torch.int64)
        if is_listed
        else torch.as_tensor(entry)
        if isinstance(entry, Tensor | np.ndarray)
        else None
    )
    if ids is None or not is_integer(ids.dtype) or ids.dim() not in (1, 2):
        raise ValueError("it is no text, no list of messages with a role and content, and no token ids")
    return torch.atleast_2d(ids).long()


def _is_chat(entry: Any) -> bool:
    is_listed = isinstance(entry, list | tuple) and bool(entry)
    return is_listed and all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in entry)


def _are_ids(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and bool(entry) and all(type(each) is int for each in entry)
