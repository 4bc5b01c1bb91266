"""`etnpu.lower_llm` as its caller sees it."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, cast

import torch

from etnpu._errors import CheckError, InputError
from etnpu._llm.checkpoint import Checkpoint, load_config, load_model, load_tokenizer, special_ids
from etnpu._llm.samples import CALIBRATED_TOKENS, calibration_calls, prompt_and_decode, written_by_the_model
from etnpu._llm.scoring import SCORED_TOKENS, cost, quality
from etnpu._llm.step import best_step
from etnpu._llm.texts import token_ids
from etnpu._lower.entry import taking
from etnpu._lower.job import Method
from etnpu._lower.methods import export, refuse_training_mode
from etnpu._lower.pipeline import lower_with
from etnpu._lower.result import LoweredModel
from etnpu._lower.settings import Settings
from etnpu._lower.surroundings import left_as_it_was
from etnpu._lower.targets import find_target
from etnpu._progress import Announce, counted
from etnpu._verify.result import Verification

_LONGEST_STEP, _UNSEEN_CALLS = 256, 8
_MOST_DIVERGENCE = 0.5  # In nats. A model that has lost its language is at several.
_NOT_FOR_THE_RUNNER = "nhwc_inputs", "quantized_io", "checked_outputs"


@dataclasses.dataclass(frozen=True)
class _Model(Settings):
    model: Checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(_Model):
    context: int
    step: int | None = None
    tokenizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.context) is not int or self.context < 2:
            raise InputError(f"`context` must be a whole number of tokens from 2 up, not {self.context!r}.")
        most = min(self.context, _LONGEST_STEP)
        if self.step is not None and (type(self.step) is not int or not 2 <= self.step <= most):
            raise InputError(f"`step` must be a whole number from 2 to {most}, not {self.step!r}.")
        if given := [name for name in _NOT_FOR_THE_RUNNER if getattr(self, name)] + ["state"] * (
            self.state != "program"
        ):
            raise InputError(f"`{given[0]}` does not apply to a language model, whose form ExecuTorch's runner fixes.")


@taking(Request)
def lower_llm(given: Request, announce: Announce) -> LoweredModel:
    """Lowers a causal language model to a file that ExecuTorch's `TextLLMRunner` and Android's `LlmModule` run.

    It takes the options of `etnpu.lower` too. `estimate` is on by default, unless `verify` is off.

    Args:
        model: A transformers causal model, a folder that holds one, or its name on the hub.
        context: How many tokens a prompt and its answer can have together.
        step: How many tokens each call computes. By default, the most that cost a decoded token next to nothing.
        tokenizer: A tokenizer, a folder or a name, for texts. By default it is the model's own.
        calibration: Texts, chats or token ids, or the path of a .txt file, a .jsonl file or a folder.
        evaluation: Other such text, on which the file is checked and scored.
    """
    return lower_language_model(given, announce)


def lower_language_model(given: Request, announce: Announce) -> LoweredModel:
    with left_as_it_was(), torch.no_grad():
        find_target(given)  # A wrong name fails before a download.
        announce("Reading the model")
        config = load_config(given.model).get_text_config()
        if given.context > (longest := getattr(config, "max_position_embeddings", None) or given.context):
            raise InputError(f"The model was made for up to {longest:,} tokens. Choose a `context` within that.")
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(
                "The model has an encoder. Lower its encoder and its decoder as methods, with etnpu.lower."
            )
        calibration, evaluation = _documents(given, config)
        return _lowered(given, load_model(given.model), calibration, evaluation, announce)


def _documents(given: Request, config: Any) -> list[list[torch.Tensor]]:
    @functools.cache
    def tokenizer() -> Any:
        own = given.model if isinstance(given.model, str | os.PathLike) else config.name_or_path
        if given.tokenizer is None and not own:
            raise InputError(
                "The model has no tokenizer to read texts with. Name one in `tokenizer`, or give token ids."
            )
        return load_tokenizer(own if given.tokenizer is None else given.tokenizer)

    enough = 4 * max(given.context, CALIBRATED_TOKENS)
    roles = {"calibration data": given.calibration, "evaluation data": given.evaluation}
    return [
        [] if data is None else token_ids(data, tokenizer, config.vocab_size, enough, role)
        for role, data in roles.items()
    ]


def _lowered(
    given: Request, model: Any, calibration: list[torch.Tensor], evaluation: list[torch.Tensor], announce: Announce
) -> LoweredModel:
    from etnpu._llm.decoder import decoder_of  # It imports transformers.

    decoder, (bos, eos) = decoder_of(model, given.context), special_ids(model)
    decoder.step = step = given.step or best_step(decoder, given.scheme)
    text = torch.cat(evaluation or calibration or [written_by_the_model(decoder, bos or 0, 2 * SCORED_TOKENS)])
    checked = prompt_and_decode(decoder, text.repeat(-(-2 * step // len(text)) + 1))

    def methods() -> dict[str, Method]:
        announce("Exporting")
        program = export(decoder, checked[0], "forward", ({1: torch.export.Dim("tokens", min=1, max=step)}, None))
        refuse_training_mode(program)
        announce(stage := "Running the text through the model")
        seen = calibration_calls(decoder, calibration or [text], lambda each: counted(each, announce, stage, "context"))
        unseen = calibration_calls(decoder, [text[: given.context]])[:_UNSEEN_CALLS] if evaluation else []
        return {"forward": Method(program, decoder, checked[0], seen, unseen, checked=checked)}

    constants: dict[str, Any] = {"get_max_seq_len": step, "get_max_context_len": given.context}
    constants |= {
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
        "get_vocab_size": len(model.get_input_embeddings().weight),
    }
    constants |= ({} if bos is None else {"get_bos_id": bos}) | ({"get_eos_ids": eos} if eos else {})
    estimate = given.verify if given.estimate is None else given.estimate
    settings = dataclasses.replace(
        given, constant_methods={**constants, **(given.constant_methods or {})}, estimate=estimate
    )
    source = "the evaluation text" if evaluation else "the calibration text" if calibration else "its own text"
    lowering = functools.partial(lower_with, settings, methods, announce)

    def score(result: LoweredModel) -> tuple[str, float]:
        announce("Scoring the text")
        return quality(result, decoder, text, source)

    result = _scored(lowering, score, given) if given.verify else lowering()
    return result.with_remarks([cost(result.report, step)])


def _scored(
    lowering: Callable[[], LoweredModel], score: Callable[[LoweredModel], tuple[str, float]], given: Request
) -> LoweredModel:
    """Quantizing moves the logits of unlikely tokens far. Unless the user sets a limit, the predictions decide."""
    try:
        result = lowering()
    except CheckError as error:
        has_own_limit = (given.tolerance, given.min_sqnr, given.metric, given.plan) != (None,) * 4
        if has_own_limit or error.result is None or getattr(error.verification, "cause", "") != "quantization":
            raise
        text, divergence = score(error.result)
        if not divergence <= _MOST_DIVERGENCE:
            raise CheckError(f"{error}\n{text} The limit is {_MOST_DIVERGENCE}.", error.result) from None
        accepted = dataclasses.replace(cast(Verification, error.verification), tolerance=math.inf)
        verdict = f"Its error comes from quantization, so the metric is a divergence of up to {_MOST_DIVERGENCE}."
        return dataclasses.replace(error.result, verification=accepted).with_remarks([verdict, text])
    return result.with_remarks(filter(None, score(result)[:1]))
