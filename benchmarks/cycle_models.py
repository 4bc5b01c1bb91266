"""Models at real widths, with random weights. Transformers have two layers, and text has 128 tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from estimates import Example
from torch import nn
from torchvision import models as torchvision

from etnpu.exir.tests.toy import Net

_SIZES = {"hidden_size": 384, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 1536}
_VOCABULARY, _LENGTH = 2048, 128


def _image(model: nn.Module, size: int = 224) -> Example:
    return model, (torch.randn(1, 3, size, size),)


def _text(name: str, **options: Any) -> Example:
    model_class = getattr(transformers, name)
    config = model_class.config_class(**_SIZES, vocab_size=_VOCABULARY, **options)
    config.use_cache = False
    net = Net(lambda m, tokens, mask: m.model(input_ids=tokens, attention_mask=mask)[0], model=model_class(config))
    return net, (torch.randint(3, _VOCABULARY, (1, _LENGTH)), (torch.arange(_LENGTH) < _LENGTH - 3).long()[None])


def _multihead() -> Example:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), (torch.randn(1, _LENGTH, 256),)


def _whisper_encoder() -> Example:
    sizes = {"d_model": 384, "encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
    config = transformers.WhisperConfig(**sizes, max_source_positions=250)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Net(lambda m, features: m.model(features)[0], model=model), (torch.randn(1, 80, 500),)


MODELS: dict[str, Callable[[], Example]] = {
    "bert": lambda: _text("BertModel"),
    "gpt2": lambda: _text("GPT2Model"),
    "llama": lambda: _text("LlamaModel", num_key_value_heads=2),
    "transformer_encoder": _multihead,
    "whisper_encoder": _whisper_encoder,
    "vit": lambda: _image(timm.create_model("vit_small_patch16_224", depth=2, num_classes=10)),
    "eva02": lambda: _image(timm.create_model("eva02_small_patch14_224", depth=2, num_classes=10)),
    "swin": lambda: _image(torchvision.SwinTransformer([4, 4], 96, [2], [3], [7, 7], num_classes=10), 112),
    "maxvit": lambda: _image(torchvision.MaxVit((112, 112), 64, 7, [64], [1], 32, 0.0, num_classes=10), 112),
    "shufflenet_v2": lambda: _image(torchvision.ShuffleNetV2([3, 2, 1], [24, 116, 232, 464, 512], 10)),
    "resnet18": lambda: _image(torchvision.resnet18(num_classes=10)),
}
