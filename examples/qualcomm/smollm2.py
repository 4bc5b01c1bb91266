"""Generates text with SmolLM2-135M on the HTP emulator, with a prefill and a decode method that share one cache.

Needs the `examples` extra. The first run downloads the model from huggingface.co.
"""

import argparse
import logging
import sys
from collections.abc import Callable

import torch
from executorch.runtime import Runtime
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import etnpu

Step = Callable[[Tensor, Tensor], Tensor]


class Decoder(nn.Module):
    """Takes some tokens and their positions, and gives the logits for the token after them."""

    def __init__(self, name: str, cache_length: int) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
        self.step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=cache_length)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.step(input_ids=tokens, cache_position=positions)[:, -1]


def generate(prefill: Step, decode: Step, prompt: Tensor, count: int) -> list[int]:
    length = prompt.shape[1]
    tokens = [int(prefill(prompt, torch.arange(length)).argmax())]
    for position in range(length, length + count - 1):
        tokens.append(int(decode(torch.tensor([tokens[-1:]]), torch.tensor([position])).argmax()))
    return tokens


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--cache-length", type=int, default=128)
    parser.add_argument("--soc", default="SM8650")
    return parser.parse_args()


@torch.no_grad()
def main(options: argparse.Namespace) -> int:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    length = prompt.shape[1]
    if not (length and 0 < options.tokens <= options.cache_length - length):
        sys.exit(f"The prompt's {length} tokens and --tokens must each be 1 or more, and fit in --cache-length.")
    model = Decoder(options.model, options.cache_length).eval()

    methods = {"prefill": (prompt, torch.arange(length)), "decode": (prompt[:, -1:].clone(), torch.tensor([length]))}
    # The emulator cannot load shared weights. For a device, leave that option out, and the file is half the size.
    result = etnpu.lower(model, methods, soc=options.soc, share_weights=False, verify=False)
    print(f"{result}\nThe .pte has {len(result.buffer):,} bytes.\n", flush=True)

    program = Runtime.get().load_program(result.buffer)
    prefill, decode = (program.load_method(name) for name in methods)
    got = generate(lambda *x: prefill.execute(x)[0], lambda *x: decode.execute(x)[0], prompt, options.tokens)
    wanted = generate(model, model, prompt, options.tokens)
    print(f"{options.prompt}\n  {'HTP emulator':24}eager")
    for pair in zip(got, wanted):
        print("  {:24}{}".format(*(f"{token} {tokenizer.decode(token)!r}" for token in pair)), flush=True)

    delegates = etnpu.report(result.edge.exported_program("decode"), estimate=True).delegates
    print(f"\nFor each token, {sum(each.input_bytes or 0 for each in delegates):,} bytes go in to the NPU, ", end="")
    print(f"and {sum(each.output_bytes or 0 for each in delegates):,} come out.")
    for each in delegates:
        if each.estimated_cycles:
            print(f"Qualcomm's compiler estimates {each.estimated_cycles:,} cycles, on {each.estimated_on}.")
    return int(got != wanted)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # ExecuTorch turns every library's log on.
    etnpu.install()
    sys.exit(main(parse()))
