"""Trains a small keyword spotter for int8 on generated tones, and lowers it for an Ethos-U55. Needs the `arm` extra."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from torch import Tensor, nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import etnpu

NPU, WORDS, BATCH, STEPS = "ethos-u55-128", 4, 16, 60


def spectrograms() -> tuple[Tensor, Tensor]:
    """Each word is a band that swells at a rate of its own, in noise."""
    words = torch.randint(WORDS, (BATCH,))
    swell = (torch.arange(49) * (words[:, None] + 1) * 0.6 + torch.rand(BATCH, 1) * 6).sin()
    return swell[:, None, :, None] + torch.randn(BATCH, 1, 49, 10) / 2, words


def block(inputs: int, kernel: int | tuple[int, int], stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, 16, kernel, stride, groups=groups, bias=False), nn.BatchNorm2d(16), nn.ReLU()]


def main() -> None:
    torch.manual_seed(0)
    etnpu.install()
    body = *block(1, (10, 4), 2), *block(16, 3, groups=16), *block(16, 1)
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, WORDS))
    quantizer = EthosUQuantizer(EthosUCompileSpec(NPU)).set_global(get_symmetric_quantization_config(is_qat=True))
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (spectrograms()[0],), dynamic_shapes=(batch,))
    trained = prepare_qat_pt2e(program.module(check_guards=False), quantizer)
    optimizer = torch.optim.Adam(trained.parameters(), lr=0.02)
    for _ in range(STEPS):
        x, words = spectrograms()
        optimizer.zero_grad()
        F.cross_entropy(trained(x), words).backward()
        optimizer.step()

    quantized, (x, words) = convert_pt2e(move_exported_model_to_eval(trained)), spectrograms()
    print(f"In int8, {int((quantized(x).argmax(1) == words).sum())} of {BATCH} new words are right.")
    print(
        etnpu.lower(quantized, (x[:1],), soc=NPU, evaluation=x, max_scratch_bytes=2**16, require_full_delegation=True)
    )


if __name__ == "__main__":
    main()
