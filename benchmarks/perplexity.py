"""Lowers a language model as it downloads, in bfloat16, and compares its perplexity with float's.

    python benchmarks/perplexity.py --schemes fp16 16a8w 16a4w

The text is Python's own manual, in windows of 64 tokens. Perplexity is that of the Q/DQ model, on windows that
calibration did not see. The first few also run on the HTP emulator. Run one scheme a process to get its peak memory.
"""

from __future__ import annotations

import argparse
import resource
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from executorch.runtime import Runtime

import etnpu
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk

TOKENS, WINDOWS = 64, 24


class Logits(torch.nn.Module):
    def __init__(self, name: str, dtype: torch.dtype | str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


def losses(run: torch.nn.Module, windows: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([F.cross_entropy(run(ids)[0, :-1].float(), ids[0, 1:]) for ids in windows])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--schemes", nargs="+", default=["fp16", "16a8w", "16a4w"])
    parser.add_argument("--run", type=int, default=2, metavar="N", help="how many windows the emulator runs")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    texts = (" ".join(text.split()) for _, text in sorted(topics.items()))
    rows = [
        ids[:, :TOKENS].clone()
        for text in texts
        if (ids := tokenizer(text[:1000], return_tensors="pt").input_ids).numel() >= TOKENS
    ]
    calibration, scored = rows[: 2 * WINDOWS : 2], rows[1 : 2 * WINDOWS : 2]
    model, results = Logits(arguments.model, "auto").eval(), []
    for scheme in arguments.schemes:
        options = {} if scheme == "fp16" else {"quantize": scheme}
        result = etnpu.lower(model, (scored[0],), soc="SM8650", calibration=calibration, verify=False, **options)
        peak = [resource.getrusage(who).ru_maxrss / 1e3 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        print(
            f"{result}\n{len(result.buffer) / 1e6:.0f} MB. Peak memory {peak[0]:,.0f} MB, compiler {peak[1]:,.0f} MB",
            flush=True,
        )
        ensure_sdk()
        program = Runtime.get().load_program(result.buffer)
        method = program.load_method("forward")
        emulated = losses(lambda ids, method=method: method.execute([ids])[0], scored[: arguments.run])
        results.append((scheme, result.quantized and losses(result.quantized, scored), emulated))
    exact = losses(Logits(arguments.model, torch.float32).eval(), scored)
    print(f"float: perplexity {exact.mean().exp():.2f}, and {exact[: arguments.run].mean().exp():.2f} on the first")
    for scheme, simulated, emulated in results:
        both = (
            ""
            if simulated is None
            else f"{simulated.mean().exp():.2f}, and {simulated[: arguments.run].mean().exp():.2f} on the first. "
        )
        print(f"{scheme}: {both}The emulator gives {emulated.mean().exp():.2f} on the first.")


if __name__ == "__main__":
    main()
