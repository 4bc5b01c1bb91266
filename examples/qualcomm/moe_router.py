"""Lowers a top-k mixture-of-experts layer to one HTP delegate, and compares it with eager on the emulator.

python examples/qualcomm/moe_router.py [fp16 | 16a8w]
"""

import argparse
import logging
import sys

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    to_edge_transform_and_lower_to_qnn,
)
from executorch.exir import EdgeProgramManager
from executorch.runtime import Runtime
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu

SOC = QcomChipset.SM8650
TOLERANCE = 0.02  # of each output's largest value; 16a8w has 8-bit weights


class MixtureOfExperts(nn.Module):
    """Shapes are static, so every expert runs and the gates of those not chosen are 0."""

    def __init__(self, width: int = 16, experts: int = 8, top_k: int = 2) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.Linear(width, experts * width)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mixed tokens, and how many tokens each expert was given."""
        logits = self.router(tokens)
        best, chosen = logits.topk(self.top_k)
        gates = torch.full_like(logits, -torch.inf).scatter(-1, chosen, best).softmax(-1)
        load = torch.zeros_like(logits[0]).scatter_add(0, chosen.flatten(), torch.ones_like(best).flatten())
        answers = self.experts(tokens).relu().view(*gates.shape, -1)
        return (gates.unsqueeze(-1) * answers).sum(1), load


def lower(model: nn.Module, tokens: torch.Tensor, mode: str) -> EdgeProgramManager:
    if mode != "fp16":
        quantizer = QnnQuantizer(soc_model=SOC)
        quantizer.set_default_quant_config(QuantDtype[f"use_{mode}"], is_linear_per_channel=True)
        model = prepare_pt2e(torch.export.export(model, (tokens,)).module(), quantizer)
        model(tokens)
        model = convert_pt2e(model)
    specs = generate_qnn_executorch_compiler_spec(SOC, generate_htp_compiler_spec(use_fp16=mode == "fp16"))
    return to_edge_transform_and_lower_to_qnn(model, (tokens,), specs)


@torch.no_grad()
def main(mode: str) -> int:
    torch.manual_seed(0)
    model, tokens = MixtureOfExperts().eval(), torch.randn(12, 16)
    edge = lower(model, tokens, mode)
    report = etnpu.report(edge)

    program = Runtime.get().load_program(edge.to_executorch().buffer)
    results = program.load_method("forward").execute([tokens])
    error = max(float((got - eager).abs().max() / eager.abs().max()) for got, eager in zip(results, model(tokens)))

    print(f"\n{report}\n\nTokens for each expert: {results[1].round().int().tolist()}")
    print(f"On the HTP emulator in {mode}, the error against eager is {error:.2%} of the largest output.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Lowers a top-k mixture-of-experts layer to one HTP delegate.")
    parser.add_argument("mode", nargs="?", default="fp16", choices=["fp16", "16a8w"])
    logging.disable(logging.WARNING)  # ExecuTorch logs each node several times.
    etnpu.install()
    sys.exit(main(parser.parse_args().mode))
