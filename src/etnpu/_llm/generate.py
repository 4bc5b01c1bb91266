"""Writes text with ExecuTorch's own LLM runner, on the emulator."""

from __future__ import annotations

import dataclasses
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import cast

from etnpu._backends import backend_running
from etnpu._errors import InputError
from etnpu._llm.checkpoint import load_tokenizer
from etnpu.exir.backend.backend import Backend
from etnpu.exir.backend.runtime import RunError


@dataclasses.dataclass(frozen=True)
class Generation:
    file: str
    tokenizer: str
    prompt: str
    chat: bool
    max_new_tokens: int
    temperature: float


def generate(wanted: Generation, write: Callable[[str], object]) -> None:
    """`write` gets each piece of text as it comes."""
    context, starts_with = _read_constants(wanted.file)
    tokenizer, prompt = load_tokenizer(wanted.tokenizer), wanted.prompt
    if wanted.chat:
        if not tokenizer.chat_template:
            raise InputError(f"{wanted.tokenizer} has no chat template. Leave out --chat.")
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    plain, whole = (tokenizer(prompt, add_special_tokens=adds).input_ids for adds in (False, not wanted.chat))
    if not 0 < len(whole) < context:
        raise InputError(f"The prompt has {len(whole):,} tokens, and {wanted.file} takes from 1 to {context - 1:,}.")
    runner = importlib.import_module("executorch.extension.llm.runner")
    config = runner.GenerationConfig(
        echo=False,
        max_new_tokens=min(wanted.max_new_tokens, context - len(whole)),
        temperature=wanted.temperature,
        num_bos=int(whole[:1] == [starts_with] != plain[:1]),
    )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        try:
            runner.TextLLMRunner(wanted.file, str(Path(folder, "tokenizer.json"))).generate(prompt, config, write)
        except RuntimeError as error:
            raise RunError(f"ExecuTorch's runner cannot run {wanted.file} on this machine: {error}") from error


def _read_constants(file: str) -> tuple[int, int | None]:
    """The context, and the id that starts a text."""
    cast(Backend, backend_running("QnnBackend")).load_runner()
    importlib.import_module("executorch.kernels.quantized")
    try:
        program = importlib.import_module("executorch.runtime").Runtime.get().load_program(Path(file))
    except RuntimeError:
        raise InputError(f"{file} is no .pte, or is damaged. Make one with etnpu lower.") from None
    if "get_max_context_len" not in program.method_names:
        raise InputError(f"{file} is no language model for ExecuTorch's runner. Make one with etnpu lower --context.")
    names = (name for name in ("get_max_context_len", "get_bos_id") if name in program.method_names)
    context, *start = (program.load_method(name).execute([])[0] for name in names)
    return context, next(iter(start), None)
