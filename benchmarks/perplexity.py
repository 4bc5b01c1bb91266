"""Lowers SmolLM2-135M with `etnpu.lower_llm`, and scores a text through its cache, up to the last position.

    python benchmarks/perplexity.py 16a8w:8 16a8w:16    # a scheme, and the bits of its cache

The text is Python's own manual, of which calibration sees another part. PyTorch runs the Q/DQ model a step at a time,
and each step predicts the token after it.
"""

from __future__ import annotations

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch.fx.node import map_arg

import etnpu
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.builder import Builder
from etnpu.exir.graph.kinds import Kind, is_op

NAME, CONTEXT, STEP = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 8


def dequantize_weights(module: torch.fx.GraphModule) -> None:
    """Once, and not in every step."""
    stored = stored_values(module)
    for node in list(module.graph.nodes):
        if is_op(node, Kind.DEQUANTIZE) and all(map(stored.is_weight, node.all_input_nodes)):
            args, kwargs = map_arg((node.args, node.kwargs), stored.tensor)
            (build := Builder(node)).replace_with(build.constant(node.target(*args, **kwargs)))
    module.recompile()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=["16a8w:8", "16a8w:16"], metavar="SCHEME:BITS")
    schemes, tokenizer = parser.parse_args().schemes, transformers.AutoTokenizer.from_pretrained(NAME)
    seen, scored = (
        tokenizer(" ".join(topics[name].split()), return_tensors="pt").input_ids for name in ("types", "execmodel")
    )
    ends = torch.arange(STEP, CONTEXT + 1, STEP)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    exact = model(scored[:, :CONTEXT]).logits[0, ends - 1].log_softmax(-1)
    print(f"float: perplexity {F.nll_loss(exact, scored[0, ends]).exp():.2f}", flush=True)
    for scheme, bits in (each.split(":") for each in schemes):
        options = {"quantize": scheme, "cache_bits": int(bits), "calibration": seen[:, :CONTEXT], "verify": False}
        result = etnpu.lower_llm(model, soc="SM8650", context=CONTEXT, step=STEP, **options)
        dequantize_weights(result.quantized)
        steps = (result.quantized(scored[:, end - STEP : end], end[None] - STEP) for end in ends)
        got = torch.cat(list(steps)).log_softmax(-1)
        print(
            f"{scheme}, a cache of {bits} bits: perplexity {F.nll_loss(got, scored[0, ends]).exp():.2f}, "
            f"KL divergence {F.kl_div(got, exact, reduction='batchmean', log_target=True):.3f}, "
            f"{len(result.buffer) / 1e6:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
