"""Lowers a small model on which stock ExecuTorch aborts, in one call that also checks it on the HTP emulator."""

import torch
from torch import nn

import etnpu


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


def main() -> None:
    torch.manual_seed(0)
    model, tokens = Tagger().eval(), torch.randn(8, 16)
    result = etnpu.lower(model, (tokens,), soc="SM8650", evaluation=torch.randn(4, 8, 16))
    print(result.report, result.verification, sep="\n\n")


if __name__ == "__main__":
    main()
