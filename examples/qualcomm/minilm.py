"""Embeds sentences with all-MiniLM-L6-v2 on the HTP emulator, and compares the embeddings with eager's.

Needs the `examples` extra. The first run downloads the model from huggingface.co.
"""

import logging
import sys

import torch
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from transformers import AutoModel, AutoTokenizer

import etnpu

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 16
TOLERANCE = 0.02  # of the largest component
SENTENCES = [
    "A man is playing the guitar.",
    "Someone is making music on a string instrument.",
    "The train to Leeds leaves at nine.",
    "When is the next railway departure?",
]


class Embedder(nn.Module):
    """The mean of the tokens' states, scaled to length one."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).float()
        return nn.functional.normalize((states * weights).sum(1) / weights.sum(1))


@torch.no_grad()
def main() -> int:
    model = Embedder().eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        SENTENCES, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    batches = [(ids[None].clone(), mask[None].clone()) for ids, mask in zip(tokens.input_ids, tokens.attention_mask)]

    specs = generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, generate_htp_compiler_spec(use_fp16=True))
    edge = to_edge_transform_and_lower(torch.export.export(model, batches[0]), partitioner=[QnnPartitioner(specs)])
    report = etnpu.report(edge)
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")
    embeddings = torch.cat([method.execute(batch)[0].clone() for batch in batches])
    eager = torch.cat([model(*batch) for batch in batches])
    error = float((embeddings - eager).abs().max() / eager.abs().max())

    print(f"\n{report}\n")
    similarity = (embeddings @ embeddings.T).fill_diagonal_(-1)
    for sentence, scores in zip(SENTENCES, similarity):
        print(f"{sentence}\n    nearest, at {scores.max():.2f}: {SENTENCES[scores.argmax()]}")
    print(f"\nOn the HTP emulator, the error against eager is {error:.2%} of the largest component.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # ExecuTorch logs each node several times.
    etnpu.install()
    sys.exit(main())
