"""Makes calls of a `Decoder` from token ids."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from etnpu._inputs import Resumed, Sample
from etnpu._state import restoring

if TYPE_CHECKING:
    from etnpu._llm.decoder import Decoder

CALIBRATED_TOKENS = 1024
_MOST_WINDOWS = 4
_MOST_STATE_BYTES = 2**29
_DECODE_STEPS = 3


def calibration_calls(
    decoder: Decoder, documents: Sequence[Tensor], counting: Callable[[Any], Iterable[int]] = iter
) -> list[Sample]:
    """Steps from the first position to the last of a few full contexts. A short text is repeated to fill one.

    Each starts from the cache of its whole context, whose later rows it does not see, so that any steps can be picked.
    `counting` shows the progress through the contexts.
    """
    context, step, stream = decoder.context, decoder.step, torch.cat(list(documents))
    affordable = max(_MOST_STATE_BYTES // sum(each.nbytes for each in decoder.cache.buffers()), 1)
    count = min(-(-len(stream) // context), max(_MOST_WINDOWS, CALIBRATED_TOKENS // context), affordable)
    starts = torch.tensor([0, *map(len, documents[:-1])]).cumsum(0)
    places = torch.linspace(0, len(stream), count + 1)[:-1].long()
    if len(documents) >= count:  # The first token of a text is like no other, so windows start with one.
        places = starts[torch.searchsorted(starts, places, right=True) - 1].unique()
    steps = min(max(min(len(stream), CALIBRATED_TOKENS) // step // len(places), 4), -(-context // step))
    calls = []
    for number, place in enumerate(counting(places.tolist())):
        window = stream.roll(-place).repeat(-(-context // len(stream)))[:context]
        state = decoder.state_after(window)
        inner = torch.linspace(0, context - step, steps).long()
        inner[1:-1] += number * step % max((context - step) // steps, 1)
        calls += [Resumed.of(_call(window, start, step), state) for start in inner.tolist()]
    # The first few are those on which the noise is measured, so they come from all over.
    return [calls[at] for at in torch.randperm(len(calls), generator=torch.Generator().manual_seed(0))]


def prompt_and_decode(decoder: Decoder, tokens: Tensor) -> list[Sample]:
    """A whole step, a part of one, and single tokens."""
    return successive_calls(tokens[: decoder.context], [decoder.step, decoder.step // 2 - 1 or 1, *[1] * _DECODE_STEPS])


def successive_calls(tokens: Tensor, counts: Sequence[int]) -> list[Sample]:
    ends = itertools.takewhile(lambda end: end < len(tokens), itertools.accumulate(counts, initial=0))
    return [_call(tokens, start, count) for start, count in zip(ends, counts)]


def written_by_the_model(decoder: Decoder, first: int, count: int) -> Tensor:
    """A text that stands in where the user gives none."""
    tokens, random = [first], torch.Generator().manual_seed(0)
    with restoring(decoder.cache.buffers()):
        for position in range(min(count, decoder.context) - 1):
            logits = decoder.logits(torch.tensor([tokens[-1:]]), torch.tensor([position]))[0, -1]
            tokens.append(int(torch.multinomial(logits.softmax(-1), 1, generator=random)))
    return torch.tensor(tokens)


def _call(tokens: Tensor, start: int, count: int) -> Sample:
    return (tokens[None, start : start + count].clone(), torch.tensor([start])), {}
