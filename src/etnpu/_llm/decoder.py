"""A transformers model in the form that ExecuTorch's LLM runner calls, with one static step behind it."""

from __future__ import annotations

import copy
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from etnpu._errors import InputError, brief, is_lack_of_memory
from etnpu._judge.error import relative_error
from etnpu._llm.experts import run_every_expert
from etnpu._mapping import mapped
from etnpu._state import restoring
from etnpu.backends.transforms.folding.unpack_checkpoint import is_packed, unpacked

_MOST_MISMATCH = 0.01
_TRIAL_TOKENS = 11


class Decoder(nn.Module):
    """`forward(tokens [1, n], start [1])` gives the logits after the last token, for any `n` up to `step`.

    A short call repeats its last token at that token's own position. The repeats store the same rows again, so the
    cache needs no spare ones, and the last row of the step always holds the result.
    """

    def __init__(self, model: Any, context: int, step: int) -> None:
        super().__init__()
        self.model, self.context, self.step = model, context, step
        self.cache = nn.Module()

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        picks = torch.arange(self.step).clamp(max=tokens.shape[1] - 1)
        return self.logits(tokens.index_select(1, picks), start + picks, keep=1)[:, -1]

    def logits(self, tokens: Tensor, positions: Tensor, keep: int = 0) -> Tensor:
        """Of the last `keep` tokens, or with 0, of all."""
        count = self.model.config.get_text_config().num_hidden_layers
        cache = Cache([_Layer(self.cache, index, self.context, positions) for index in range(count)])
        options = (
            {"logits_to_keep": keep} if "logits_to_keep" in inspect.signature(self.model.forward).parameters else {}
        )
        given = {"input_ids": tokens, "position_ids": positions[None], "past_key_values": cache, "use_cache": True}
        return self.model(**given, **options).logits.float()

    def state_after(self, tokens: Tensor) -> dict[str, Tensor]:
        """The cache after a text, by the buffers' names. Its own stays as it is."""
        with restoring(self.cache.buffers()):
            for positions in torch.arange(len(tokens)).split(256):
                self.logits(tokens[None, positions], positions, keep=1)
            return {name: each.clone() for name, each in self.cache.named_buffers("cache")}


class _Layer(CacheLayerMixin):
    """Keeps all positions, also for a layer with a sliding window, whose mask hides the old ones."""

    is_compileable, is_sliding = True, False

    def __init__(self, holder: nn.Module, index: int, context: int, positions: Tensor) -> None:
        super().__init__()
        self._holder, self._names = holder, (f"keys_{index}", f"values_{index}")
        self._context, self._positions = context, positions

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        for name, rows in zip(self._names, (key_states, value_states)):
            self._holder.register_buffer(name, rows.new_zeros(*rows.shape[:2], self._context, rows.shape[3]))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not hasattr(self._holder, self._names[0]):
            self.lazy_initialization(key_states, value_states)
        keys, values = map(self._holder.get_buffer, self._names)
        return keys.index_copy_(2, self._positions, key_states), values.index_copy_(2, self._positions, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._context, 0

    def get_seq_length(self) -> Any:
        """The model adds each token's place in the call to it, and so arrives at the token's position."""
        return self._positions - torch.arange(len(self._positions))

    def get_max_length(self) -> int:
        return self._context


def decoder_of(model: Any, context: int) -> Decoder:
    """Shares the model's weights, and leaves it as it is. Raises InputError unless it computes what the model does."""
    own = copy.deepcopy(
        model, {id(each): _widened(each, name) for name, each in (*model.named_parameters(), *model.named_buffers())}
    )
    decoder, name = Decoder(own, context, 1), type(model).__name__
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = torch.randint(vocabulary, (1, min(_TRIAL_TOKENS, context)), generator=torch.Generator().manual_seed(0))
    try:
        wanted = own(input_ids=tokens, use_cache=False).logits[0].float()
        own.set_attn_implementation("eager")  # The others decide by the positions' values whether to make a mask.
        run_every_expert(own)
        decoder.step, ends = 4, sorted({*range(3, tokens.shape[1], 4), tokens.shape[1] - 1, tokens.shape[1]})
        got = [decoder(tokens[:, a:b], torch.tensor([a]))[0] for a, b in itertools.pairwise([0, *filter(None, ends)])]
    except Exception as error:  # The model's own code raises every type.
        if is_lack_of_memory(error):
            raise
        raise InputError(f"{name} cannot run on a cache of keys and values alone: {brief(error)}") from error
    error_share = relative_error(torch.stack(got), wanted[[end - 1 for end in ends if end]])
    if not list(decoder.cache.buffers()) or error_share > _MOST_MISMATCH:
        raise InputError(
            f"{name} gives other logits when it runs in steps over a cache of keys and values. It may have other "
            "state, attend to later tokens, or be in training mode. Lower a module of your own with etnpu.lower."
        )
    for each in decoder.cache.buffers():
        each.zero_()
    return decoder


def _widened(tensor: Tensor, name: str) -> Tensor:
    """The NPU computes more finely than bfloat16 does, so the reference must too."""
    if not is_packed(tensor) and (not tensor.is_floating_point() or tensor.dtype == torch.float32):
        return tensor
    wide = mapped(unpacked(tensor, name) if is_packed(tensor) else tensor.detach().float())
    return nn.Parameter(wide, requires_grad=False) if isinstance(tensor, nn.Parameter) else wide
