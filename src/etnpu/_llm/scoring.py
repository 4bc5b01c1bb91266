"""What the summary says of a language model: how well the file predicts a text, and what a token costs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from etnpu._llm.samples import successive_calls
from etnpu._lower.result import LoweredModel
from etnpu._report.result import Report
from etnpu._state import restoring
from etnpu._verify.execution import run_lowered
from etnpu._verify.result import percent

if TYPE_CHECKING:
    from etnpu._llm.decoder import Decoder

SCORED_TOKENS = 32


def quality(result: LoweredModel, decoder: Decoder, tokens: Tensor, source: str) -> tuple[str, float]:
    """In words, and as the mean KL divergence from the float model's predictions, in nats.

    A call predicts one token, so the calls are as long as the text allows, to reach late positions.
    """
    tokens = tokens[: decoder.context]
    size = min(max((len(tokens) - 1) // SCORED_TOKENS, 1), decoder.step)
    count = min((len(tokens) - 1) // size, SCORED_TOKENS)
    if not count:
        return "", math.inf
    calls, ends = successive_calls(tokens, [size] * count), torch.arange(1, count + 1) * size
    got = torch.cat([logits for (logits,) in run_lowered(result.program, [("forward", args) for args, _ in calls])])
    with restoring(decoder.cache.buffers()):
        wanted = decoder.logits(tokens[None, : ends[-1]], torch.arange(int(ends[-1])))[0, ends - 1]
    ours, theirs = (float(F.cross_entropy(each, tokens[ends]).exp()) for each in (got, wanted))
    agreement = float((got.argmax(-1) == wanted.argmax(-1)).double().mean())
    divergence = float(F.kl_div(got.log_softmax(-1), wanted.log_softmax(-1), reduction="batchmean", log_target=True))
    text = (
        f"On {count} tokens of {source}, up to position {int(ends[-1])}, the file's perplexity is {ours:,.2f} "
        f"and the float model's {theirs:,.2f}. Their top-1 agreement is {percent(agreement)}, "
        f"and their KL divergence {divergence:.2f} nats."
    )
    return text, divergence


def cost(report: Report, step: int) -> str:
    if (cycles := report.estimated_cycles) is None:
        return f"A call takes up to {step} tokens."
    return f"A token takes an estimated {cycles:,} cycles in decode, and {cycles // step:,} in a prefill by {step}."
