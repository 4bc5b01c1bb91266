"""Lowers a small model on which stock ExecuTorch aborts, runs it on the HTP emulator and compares it with eager."""

import logging
import sys

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import etnpu

TOLERANCE = 0.02  # of the largest output; bfloat16 keeps eight bits


class Tagger(nn.Module):
    """Adds learned positions to its tokens in bfloat16, which QNN lacks.

    That cuts `project`, which reads only weights, off from the input.
    """

    def __init__(self) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(8, 4))
        self.project = nn.Linear(4, 16)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 5))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        placed = tokens.bfloat16() + self.project(self.positions).bfloat16()
        return self.head(placed.float())


def lower(model: nn.Module, tokens: torch.Tensor) -> EdgeProgramManager:
    specs = generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, generate_htp_compiler_spec(use_fp16=True))
    return to_edge_transform_and_lower(torch.export.export(model, (tokens,)), partitioner=[QnnPartitioner(specs)])


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    model, tokens = Tagger().eval(), torch.randn(8, 16)
    edge = lower(model, tokens)
    report = etnpu.report(edge)

    program = Runtime.get().load_program(edge.to_executorch().buffer)
    (result,) = program.load_method("forward").execute([tokens])
    eager = model(tokens)
    error = float((result - eager).abs().max() / eager.abs().max())

    print(f"\n{report}\n\nOn the HTP emulator, the error against eager is {error:.2%} of the largest output.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # ExecuTorch logs each node several times.
    etnpu.install()
    sys.exit(main())
