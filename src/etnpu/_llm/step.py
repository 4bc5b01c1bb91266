"""Chooses how many tokens the one static step takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from etnpu._lower.settings import AUTO
from etnpu.backends.transforms.precision.formats import Format

if TYPE_CHECKING:
    from etnpu._llm.decoder import Decoder

_STEPS = 8, 16, 32
_UNNOTICED = 1.03  # What a longer step may cost a decoded token, for a prefill that is twice as fast.
_DDR_BYTES_A_CYCLE = 32
# Fitted to the compiler's estimates of attention over a cache, for each position and each head of keys.
_CYCLES_A_KEY, _CYCLES_A_SCORE = 7.0, 0.36
_CYCLES_A_VALUE = 1.0  # for each value that a layer gives


def best_step(decoder: Decoder, scheme: str | None) -> int:
    """The weights are read once however many tokens a step has, so a few more cost next to nothing."""
    weights = [
        each.weight for each in decoder.modules() if hasattr(each, "weight") and not isinstance(each, nn.Embedding)
    ]
    matrices = [each for each in weights if isinstance(each, torch.Tensor) and each.dim() == 2]
    bits = Format(scheme).weight_bits if scheme and scheme != AUTO else 16
    reading = sum(each.numel() for each in matrices) * (bits or 16) / 8 / _DDR_BYTES_A_CYCLE
    groups = [each.shape[1] for each in decoder.cache.buffers()][::2]
    heads = decoder.model.config.get_text_config().num_attention_heads * len(groups)
    values = sum(len(each) for each in matrices if each is not decoder.model.get_output_embeddings().weight)

    def cycles(step: int) -> float:
        attention = decoder.context * (sum(groups) * _CYCLES_A_KEY + heads * step * _CYCLES_A_SCORE)
        return reading + attention + step * values * _CYCLES_A_VALUE

    return min(max(step for step in _STEPS if cycles(step) <= _UNNOTICED * cycles(_STEPS[0])), decoder.context)
