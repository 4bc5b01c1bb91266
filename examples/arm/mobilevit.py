"""Lowers timm's MobileViT-S in int8 for Ethos-U85, and compiles it with Vela.

Every op is delegated, or with --float-softmax, every op but the nine softmaxes. Needs the `arm` and `examples`
extras. The weights and the calibration images are random, so the .pte shows the lowering and classifies nothing.
"""

import argparse
import logging
import sys
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import timm
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu

TARGET = "ethos-u85-256"
IMAGE = (3, 256, 256)
ATTENTION_BLOCKS = 9


def mobilevit(images: torch.Tensor, float_softmax: bool) -> nn.Module:
    timm.layers.set_fused_attn(not float_softmax)  # Unfused, the softmax is an op that the quantizer can be told of.
    model = timm.create_model("mobilevit_s")
    # Without batch statistics, random weights shrink the activations to nothing.
    torch.optim.swa_utils.update_bn([images], model)
    return model.eval()


def quantize(model: nn.Module, image: torch.Tensor, spec: EthosUCompileSpec, float_softmax: bool) -> nn.Module:
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    if float_softmax:
        quantizer.set_node_target(torch.ops.aten.softmax.int, None)
    observed = prepare_pt2e(torch.export.export(model, (image,)).module(check_guards=False), quantizer)
    observed(image)
    return convert_pt2e(observed)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--float-softmax", action="store_true", help="leave the softmaxes in float, on the CPU")
    parser.add_argument("-o", "--output", type=Path, help="where to write the .pte")
    options = parser.parse_args()

    torch.manual_seed(0)
    image, spec = torch.randn(1, *IMAGE), EthosUCompileSpec(TARGET)
    quantized = quantize(mobilevit(image, options.float_softmax), image, spec, options.float_softmax)
    edge = to_edge_transform_and_lower(
        torch.export.export(quantized, (image,)),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    report = etnpu.report(edge)
    pte = edge.to_executorch().buffer
    if options.output:
        options.output.write_bytes(pte)

    computing = [op for op in report.cpu_ops if "quantize_per_" not in op.op]
    print(f"\n{report}\n")
    print(f"Delegates: {len(report.delegates)}. Compute ops on the CPU: {len(computing)}. Bytes: {len(pte):,}.")
    on_cpu = ATTENTION_BLOCKS if options.float_softmax else 0
    return int((len(report.delegates), len(computing)) != (on_cpu + 1, on_cpu))


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # ExecuTorch logs each node several times.
    etnpu.install()
    sys.exit(main())
