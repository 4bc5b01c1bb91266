"""Public architectures with random weights, cut to about two layers, each with a tiny example input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import transformers
from diffusers.models.autoencoders.vae import Decoder
from torch import nn
from torchvision import models as torchvision
from torchvision.ops import FeaturePyramidNetwork

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_ONE_LAYER = {**_SIZES, "num_hidden_layers": 1}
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
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | transformers.pytorch_utils.Conv1D):
            inputs = layer.nx if hasattr(layer, "nx") else layer.weight[0].numel()
            nn.init.normal_(layer.weight, std=inputs**-0.5)
    return model.eval()


def _image(model: nn.Module, size: int = 32, frames: tuple[int, ...] = ()) -> Example:
    """Gives the batch norms real statistics, without which a random network's activations vanish."""
    for norm in _unit_gain(model).modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            norm.momentum = None
            nn.init.ones_(norm.train().weight)
    model(torch.randn(16, 3, *frames, size, size))
    return model.eval(), (torch.randn(1, 3, *frames, size, size),)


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


def _built(name: str, input_name: str, output: str, **options: Any) -> nn.Module:
    model_class = getattr(transformers, name)
    return _Hidden(model_class(model_class.config_class(**options)), (input_name,), output)


def _vision(name: str, output: str, size: int = 32, **options: Any) -> Example:
    return _image(_built(name, "pixel_values", output, **options), size)


def _fed(name: str, input_name: str, output: str, shape: tuple[int, ...], **options: Any) -> Example:
    return _unit_gain(_built(name, input_name, output, **options)), (torch.randn(shape),)


def _experts(name: str, **options: Any) -> Example:
    model, inputs = _text(name, num_hidden_layers=1, num_key_value_heads=1, num_experts_per_tok=2, **options)
    for path, weight in model.named_parameters():
        if ".experts." in path or path.endswith("gate.weight"):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return model, inputs


def _resnet(*stages: str) -> Any:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1], "layer_type": "basic"}
    return transformers.ResNetConfig(**sizes, out_features=list(stages))


def _detr() -> Example:
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    return _vision("DetrForObjectDetection", "pred_boxes", backbone_config=_resnet("stage2"), num_queries=6, **sizes)


def _fcos() -> Example:
    """A feature pyramid and the detection head, without the suppression of overlapping boxes."""

    class Fcos(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.fine, self.coarse = nn.Conv2d(3, 8, 3, 4, 1), nn.Conv2d(8, 16, 3, 2, 1)
            self.pyramid = FeaturePyramidNetwork([8, 16], 32)
            self.head = torchvision.detection.fcos.FCOSHead(32, 1, 3, num_convs=1)

        def forward(self, image: torch.Tensor) -> torch.Tensor:
            levels = self.pyramid({"fine": (fine := self.fine(image)), "coarse": self.coarse(fine)})
            return self.head(list(levels.values()))["bbox_regression"]

    return _image(Fcos())


def _deeplab_v3() -> Example:
    head = torchvision.segmentation.deeplabv3.ASPP(16, (2, 4), 16)
    return _image(nn.Sequential(nn.Conv2d(3, 16, 3, 4, 1), head, nn.Upsample(32, mode="bilinear")))


def _upernet() -> Example:
    options = {"hidden_size": 8, "pool_scales": [1, 3], "use_auxiliary_head": False}
    return _vision("UperNetForSemanticSegmentation", "logits", backbone_config=_resnet("stage1", "stage2"), **options)


def _depth_anything() -> Example:
    layers = {**_SIZES, "mlp_ratio": 1, "out_indices": [1, 2], "reshape_hidden_states": False}
    backbone = transformers.Dinov2Config(**layers, image_size=32, patch_size=8)
    neck = {"reassemble_hidden_size": 32, "reassemble_factors": [2, 1], "neck_hidden_sizes": [8, 16], "patch_size": 8}
    head = {"fusion_hidden_size": 8, "head_hidden_size": 8, "depth_estimation_type": "metric"}
    return _vision("DepthAnythingForDepthEstimation", "predicted_depth", backbone_config=backbone, **neck, **head)


def _glpn() -> Example:
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    return _vision("GLPNForDepthEstimation", "predicted_depth", num_encoder_blocks=2, decoder_hidden_size=8, **stages)


def _swin2sr() -> Example:
    sizes = {"image_size": 8, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
    return _vision("Swin2SRForImageSuperResolution", "reconstruction", 8, upsampler="pixelshuffledirect", **sizes)


def _unet() -> Example:
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    model = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, **blocks)
    return _unit_gain(_Hidden(model, ("sample", "timestep"), "sample")), (torch.randn(1, 3, 8, 8), torch.tensor([7]))


def _dit() -> Example:
    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10)
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([7]), torch.tensor([3])
    return _unit_gain(_Hidden(model, ("hidden_states", "timestep", "class_labels"), "sample")), inputs


def _vae_decoder() -> Example:
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (8, 16), 0, 2)
    return _unit_gain(model), (torch.randn(1, 4, 4, 4),)


def _wav2vec2() -> Example:
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return _fed("Wav2Vec2ForCTC", "input_values", "logits", (1, 160), **_ONE_LAYER, **convolutions, **positions)


def _dac_encoder() -> Example:
    config = transformers.DacConfig(encoder_hidden_size=4, downsampling_ratios=[2])
    return _unit_gain(transformers.models.dac.modeling_dac.DacEncoder(config)), (torch.randn(1, 1, 64) * 0.1,)


def _hifigan() -> Example:
    blocks = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]], "upsample_initial_channel": 16}
    config = transformers.SpeechT5HifiGanConfig(model_in_dim=8, upsample_rates=[4], upsample_kernel_sizes=[8], **blocks)
    model = transformers.SpeechT5HifiGan(config)
    model.upsampler[0].reset_parameters()
    return _unit_gain(model), (torch.randn(1, 6, 8),)


def _r2plus1d() -> Example:
    video = torchvision.video.resnet
    block = video.BasicBlock(8, 8, video.Conv2Plus1D)
    layers = nn.Conv3d(3, 8, (1, 3, 3), (1, 2, 2), (0, 1, 1)), block, nn.AdaptiveAvgPool3d(1), nn.Flatten()
    return _image(nn.Sequential(*layers, nn.Linear(8, 10)), 16, (4,))


class _LogMel(nn.Module):
    """Whisper's front end: 25 ms windows every 10 ms at 16 kHz."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        filters = transformers.WhisperFeatureExtractor(feature_size=bins).mel_filters
        self.filters = nn.Buffer(torch.from_numpy(filters).float().T.contiguous())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        power = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)[..., :-1].abs() ** 2
        logs = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(logs, logs.max() - 8) + 4) / 4


def _whisper_from_audio() -> Example:
    return nn.Sequential(_LogMel(8), _whisper_encoder()[0]).eval(), (torch.randn(1, 32 * 160) * 0.1,)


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
_VIDEO = {**_ONE_LAYER, "image_size": 16, "patch_size": 8, "num_frames": 4}
_QWEN_MOE = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_YOLOS = {**_ONE_LAYER, "image_size": [48, 48], "patch_size": 8, "num_detection_tokens": 6}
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
    "mixtral": lambda: _experts("MixtralModel", num_local_experts=4),
    "qwen2_moe": lambda: _experts("Qwen2MoeModel", **_QWEN_MOE),
    "whisper_from_audio": _whisper_from_audio,
    "detr": _detr,
    "yolos": lambda: _vision("YolosForObjectDetection", "pred_boxes", **_YOLOS),
    "fcos": _fcos,
    "deeplab_v3": _deeplab_v3,
    "upernet": _upernet,
    "depth_anything": _depth_anything,
    "glpn": _glpn,
    "swin2sr": _swin2sr,
    "unet": _unet,
    "dit": _dit,
    "vae_decoder": _vae_decoder,
    "wav2vec2": _wav2vec2,
    "dac_encoder": _dac_encoder,
    "hifigan": _hifigan,
    "videomae": lambda: _fed("VideoMAEModel", "pixel_values", "last_hidden_state", (1, 4, 3, 16, 16), **_VIDEO),
    "timesformer": lambda: _fed("TimesformerModel", "pixel_values", "last_hidden_state", (1, 4, 3, 16, 16), **_VIDEO),
    "r2plus1d": _r2plus1d,
}
