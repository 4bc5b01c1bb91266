"""Pretrained models from Hugging Face, each with samples to calibrate on and others to score.

The sentences are model-written, except three public-domain openings by Dickens, Melville and Austen. The photos are
crops of scikit-learn's two. The speech is those sentences, spoken by the program `espeak-ng`.
"""

from __future__ import annotations

import io
import subprocess
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision.transforms import v2

Samples = list[tuple[torch.Tensor, ...]]
Case = tuple[nn.Module, Samples, Samples]

_SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
_CALIBRATION, _SCORED = _SENTENCES[::3], _SENTENCES[1::3]
_RATE, _SECONDS = 16_000, 2


class _Calls(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


def _text(name: str) -> tuple[Samples, Samples]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def sample(line: str) -> tuple[torch.Tensor, ...]:
        row = tokenizer(line, padding="max_length", truncation=True, max_length=32, return_tensors="pt")
        return row.input_ids, row.attention_mask

    return list(map(sample, _CALIBRATION)), list(map(sample, _SCORED))


def _photos(size: int) -> tuple[Samples, Samples]:
    steps = v2.ToImage(), v2.RandomResizedCrop(size, (0.1, 1)), v2.ToDtype(torch.float32, scale=True)
    crop = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), v2.ToPureTensor()])
    images = load_sample_images().images
    rows = [(crop(images[at % 2].copy())[None].contiguous(),) for at in range(48)]
    return rows[:16], rows[16:]


def _speech(features: Callable[[torch.Tensor], torch.Tensor]) -> tuple[Samples, Samples]:
    def sample(line: str) -> tuple[torch.Tensor, ...]:
        spoken = subprocess.run(["espeak-ng", "--stdout", line], capture_output=True, check=True).stdout
        rate, codes = wavfile.read(io.BytesIO(spoken))
        wave = torch.tensor(resample_poly(codes / 2**15, _RATE, rate), dtype=torch.float32)[: _RATE * _SECONDS]
        return (features(F.pad(wave, (0, _RATE * _SECONDS - len(wave)))).contiguous(),)

    return list(map(sample, _CALIBRATION[:16])), list(map(sample, _SCORED))


def minilm() -> Case:
    def embed(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask.unsqueeze(-1).float()
        return F.normalize((model(ids, mask)[0] * weights).sum(1) / weights.sum(1))

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return _Calls(transformers.AutoModel.from_pretrained(name, add_pooling_layer=False), embed), *_text(name)


def distilbert() -> Case:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return _Calls(model, lambda m, ids, mask: m(ids, mask).logits), *_text(name)


def flan_t5_encoder() -> Case:
    name = "google/flan-t5-small"
    model = transformers.T5EncoderModel.from_pretrained(name)
    return _Calls(model, lambda m, ids, mask: m(ids, mask)[0] * mask.unsqueeze(-1)), *_text(name)


def resnet18() -> Case:
    return timm.create_model("resnet18.a1_in1k", pretrained=True), *_photos(224)


def dinov2() -> Case:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return _Calls(model, lambda m, pixels: m(pixels).pooler_output), *_photos(112)


def whisper_encoder() -> Case:
    """For two seconds of speech, in place of thirty."""
    name, positions = "openai/whisper-tiny", 50 * _SECONDS
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    encoder.config.max_source_positions = positions
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)

    def features(wave: torch.Tensor) -> torch.Tensor:
        return extract(wave.numpy(), sampling_rate=_RATE, max_length=len(wave), return_tensors="pt").input_features

    return _Calls(encoder, lambda m, x: m(x)[0]), *_speech(features)


MODELS = {case.__name__: case for case in (minilm, distilbert, flan_t5_encoder, resnet18, dinov2, whisper_encoder)}
CLASSIFIERS = {"distilbert", "resnet18"}
