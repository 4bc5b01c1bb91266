"""Transcribes a recording with whisper-tiny on the HTP emulator. The encoder and the decoder are in one file.

    python examples/qualcomm/whisper.py speech.wav [--quantize 16a8w]

The recording is a 16-bit WAV file of up to 30 seconds. The caller keeps the caches, so any loader runs the file.
Needs the `llm` extra. The first run downloads the model from huggingface.co.
"""

from __future__ import annotations

import argparse
import wave
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import etnpu

NAME, RATE, MOST_TOKENS = "openai/whisper-tiny", 16000, 64
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Transcriber(nn.Module):
    """`encode` stores the keys and values of the speech, and `decode` gives the logits after one more token."""

    def __init__(self) -> None:
        super().__init__()
        self.whisper = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
        self.decoder, config = self.whisper.model.decoder, self.whisper.config
        self.heads = config.decoder_attention_heads
        for layer in self.decoder.layers:
            for attention, length in (
                (layer.self_attn, MOST_TOKENS),
                (layer.encoder_attn, config.max_source_positions),
            ):
                for name in ("keys", "values"):
                    attention.register_buffer(name, torch.zeros(1, self.heads, length, attention.head_dim))

    def encode(self, features: Tensor) -> None:
        speech = self.whisper.model.encoder(features).last_hidden_state
        for attention in (layer.encoder_attn for layer in self.decoder.layers):
            attention.keys.copy_(self._by_head(attention.k_proj(speech)))
            attention.values.copy_(self._by_head(attention.v_proj(speech)))

    def decode(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.decoder.embed_tokens(token) + F.embedding(position, self.decoder.embed_positions.weight)
        for layer in self.decoder.layers:
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            own.keys.index_copy_(2, position, self._by_head(own.k_proj(normed)))
            own.values.index_copy_(2, position, self._by_head(own.v_proj(normed)))
            x = x + self._attend(own, normed, torch.arange(MOST_TOKENS) <= position[:, None])
            x = x + self._attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), None)
            x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
        return self.whisper.proj_out(self.decoder.layer_norm(x))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _attend(self, attention: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        heads = F.scaled_dot_product_attention(
            self._by_head(attention.q_proj(x)), attention.keys, attention.values, mask
        )
        return attention.out_proj(heads.transpose(1, 2).flatten(2))


def read_recording(path: str) -> Tensor:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16 bits a sample.")
        frames = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
        mono, rate = frames.view(-1, file.getnchannels()).float().mean(1) / 2**15, file.getframerate()
    return F.interpolate(mono[None, None], scale_factor=RATE / rate, mode="linear")[0, 0]


def transcribe(run: Callable[..., Sequence[Tensor]], features: Tensor, tokenizer: Any) -> str:
    run("encode", features)
    tokens = tokenizer.convert_tokens_to_ids(PROMPT)
    for position in range(MOST_TOKENS):
        (logits,) = run("decode", torch.tensor([[tokens[position]]]), torch.tensor([position]))
        tokens += [int(logits.argmax())] * (position == len(tokens) - 1)
        if tokens[-1] == tokenizer.eos_token_id:
            break
    return tokenizer.decode(tokens, skip_special_tokens=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("--quantize", metavar="SCHEME", help="such as 16a8w. It calibrates on this one recording")
    options = parser.parse_args()
    processor, model, calls = WhisperProcessor.from_pretrained(NAME), Transcriber().eval(), []
    features = processor(read_recording(options.recording), sampling_rate=RATE, return_tensors="pt").input_features

    def in_pytorch(method: str, *inputs: Tensor) -> list[Tensor]:
        calls.append(etnpu.call(method, *inputs))
        return [getattr(model, method)(*inputs)]

    print(f"PyTorch: {transcribe(in_pytorch, features, processor.tokenizer)}", flush=True)
    result = etnpu.lower(
        Transcriber().eval(),
        calls[:2],
        soc="SM8650",
        quantize=options.quantize,
        calibration=calls,
        state="caller",
        verify=False,
    )
    print(result, flush=True)
    run = result.keeping_state(_load_for_executorch_from_buffer(result.buffer).run_method)
    print(f"HTP emulator: {transcribe(run, features, processor.tokenizer)}")


if __name__ == "__main__":
    main()
