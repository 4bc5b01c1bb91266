"""Public architectures with random weights, cut to about two layers, each with a tiny example input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torchvision import models as torchvision

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VOCABULARY, _LENGTH = 128, 12


class _Hidden(nn.Module):
    """Takes positional tensors, and returns one output of a transformers model."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], output: str) -> None:
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors)))[self.output]


def _unit_gain(model: nn.Module) -> nn.Module:
    """With the libraries' tiny initial weights, a wrong attention layer would hardly change the output."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | transformers.pytorch_utils.Conv1D):
            inputs = layer.nx if hasattr(layer, "nx") else layer.weight[0].numel()
            nn.init.normal_(layer.weight, std=inputs**-0.5)
    return model.eval()


def _image(model: nn.Module, size: int = 32) -> Example:
    """Gives the batch norms real statistics, without which a random network's activations vanish."""
    for norm in _unit_gain(model).modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = None
            nn.init.ones_(norm.train().weight)
    model(torch.randn(16, 3, size, size))
    return model.eval(), (torch.randn(1, 3, size, size),)


def _timm(name: str, size: int = 32, **options: Any) -> Example:
    return _image(timm.create_model(name, num_classes=10, **options), size)


def _text(name: str, output: str = "last_hidden_state", **options: Any) -> Example:
    """A sentence with three tokens of padding."""
    model_class = getattr(transformers, name)
    config = model_class.config_class(**{**_SIZES, "vocab_size": _VOCABULARY, **options})
    config.use_cache = False
    tokens, mask = torch.randint(3, _VOCABULARY, (1, _LENGTH)), (torch.arange(_LENGTH) < _LENGTH - 3).long()[None]
    return _unit_gain(_Hidden(model_class(config), ("input_ids", "attention_mask"), output)), (tokens, mask)


def _mobilenet_v3() -> Example:
    block = torchvision.mobilenetv3.InvertedResidualConfig
    blocks = [block(16, 3, 16, 16, True, "RE", 2, 1, 1.0), block(16, 5, 48, 16, True, "HS", 1, 1, 1.0)]
    return _image(torchvision.MobileNetV3(blocks, 32, num_classes=10))


def _convnext() -> Example:
    block = torchvision.convnext.CNBlockConfig
    return _image(torchvision.ConvNeXt([block(16, 32, 1), block(32, None, 1)], layer_scale=1.0, num_classes=10))


def _maxvit() -> Example:
    return _image(torchvision.MaxVit((32, 32), 16, 2, [16], [1], 8, 0.0, num_classes=10))


def _whisper_encoder() -> Example:
    sizes = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=16)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return _unit_gain(_Hidden(model, ("input_features",), "last_hidden_state")), (torch.randn(1, 8, 32),)


def _segformer() -> Example:
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "num_attention_heads": [1, 2]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, num_labels=4, **stages)
    return _image(_Hidden(transformers.SegformerForSemanticSegmentation(config), ("pixel_values",), "logits"))


_TWO_BLOCKS = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
_VOLO = {"layers": (1, 1), "embed_dims": (16, 32), "num_heads": (2, 2), "post_layers": None, "stem_hidden_dim": 8}
_DEBERTA = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
_GEMMA = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4, "attn_implementation": "eager"}

ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "mobilenet_v3": _mobilenet_v3,
    "convnext": _convnext,
    "shufflenet_v2": lambda: _image(torchvision.ShuffleNetV2([2, 1, 1], [8, 16, 16, 32, 32], 10), 64),
    "maxvit": _maxvit,
    "xcit": lambda: _timm("xcit_nano_12_p8_224", **_TWO_BLOCKS, cls_attn_layers=1),
    "eva02": lambda: _timm("eva02_tiny_patch14_224", **_TWO_BLOCKS),
    "volo": lambda: _image(timm.models.volo.VOLO(img_size=32, num_classes=10, global_pool="avg", **_VOLO)),
    "gpt2": lambda: _text("GPT2Model"),
    "roberta": lambda: _text("RobertaModel"),
    "deberta_v2": lambda: _text("DebertaV2Model", **_DEBERTA),
    "bloom": lambda: _text("BloomModel"),
    "gemma2": lambda: _text("Gemma2Model", **_GEMMA),
    "clip_text": lambda: _text("CLIPTextModel", "pooler_output", eos_token_id=2),
    "mamba": lambda: _text("MambaModel", state_size=4, num_hidden_layers=1),
    "whisper_encoder": _whisper_encoder,
    "segformer": _segformer,
}
