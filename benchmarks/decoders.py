"""Prints the estimated cycles of a transformers Llama through etnpu, beside Qualcomm's hand-written static Llama.

    python benchmarks/decoders.py --plot docs/decoders.svg    # twenty minutes
    python benchmarks/decoders.py 8:1024

Both have Llama-3.2-1B's widths, two layers, a vocabulary of 4,096 and random weights, for SA8255. Qualcomm's is the one
in ExecuTorch's wheel, with its own recipe of 4-bit weights, 16-bit activations and an 8-bit cache.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
import types
from importlib import resources

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import etnpu
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.output import captured

SOC, VOCABULARY, LAYERS = "SA8255", 4096, 2
WIDTH, HEADS, GROUPS, HIDDEN = 2048, 32, 8, 8192
STEPS = "1:1024", "8:1024", "128:1024", "1:4096", "8:4096"
LLAMA = "executorch.examples.qualcomm.oss_scripts.llama"


def with_etnpu(tokens: int, context: int) -> int:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=context).eval()
    places = torch.arange(4 * tokens).split(tokens)
    calls = [{"input_ids": torch.randint(VOCABULARY, (1, tokens)), "cache_position": each} for each in places]
    result = etnpu.lower(step, calls[0], soc=SOC, quantize="16a4w", calibration=calls, estimate=True, verify=False)
    return result.report.estimated_cycles


def by_qualcomm(tokens: int, context: int) -> int:
    """Lowered by stock ExecuTorch. etnpu only listens for the compiler's estimate."""
    ensure_sdk()
    from executorch.backends.qualcomm import _passes
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
    from executorch.backends.qualcomm.utils import constants, utils as qnn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from etnpu.backends.qualcomm.cost.profile import listening

    package = sys.modules[LLAMA] = types.ModuleType(LLAMA)  # Its own __init__ needs torchtune.
    package.__path__ = [str(resources.files("executorch.examples") / "qualcomm/oss_scripts/llama")]
    llama, recipes = (
        importlib.import_module(f"{LLAMA}.{name}") for name in ("model.static_llama", "static_llm_quant_recipe")
    )
    sizes = llama.ModelArgs(dim=WIDTH, n_layers=LAYERS, n_heads=HEADS, n_kv_heads=GROUPS, hidden_dim=HIDDEN)
    vars(sizes).update(vocab_size=VOCABULARY, max_batch_size=1, use_kv_cache=True, kv_io_bit_width=8)
    sizes.max_seq_len = sizes.max_context_len = context
    model = llama.LlamaModel(sizes, ar_len=tokens)
    for layer in model.layers:
        layer.attention.prepare_attention_conv()
        layer.feed_forward.prepare_feedforward_conv()
    ids, masks, start, keys, values = (model := qnn.convert_linear_to_conv2d(model).eval()).get_example_inputs()
    inputs = ids, *masks, start + torch.arange(tokens, dtype=torch.int32), *map(torch.randn_like, keys + values)

    soc, recipe = qnn.QcomChipset[SOC], recipes.Llama3_1BQuantRecipe().recipe
    recipe._strategies[-1].patterns = {r"output\.conv"}  # As for the later twelve of its sixteen layers.
    (quantizer := QnnQuantizer(soc_model=soc)).set_recipe(recipe)
    (observed := prepare_pt2e(torch.export.export(model, inputs, strict=True).module(), quantizer))(*inputs)

    def crosses_as(node: torch.fx.Node) -> torch.dtype | None:
        is_output = any(user.op == "output" for user in node.users)
        if not is_output and not (node.op == "placeholder" and node.name.startswith(("args_", "atten_mask"))):
            return None
        return torch.uint8 if node.meta["val"].shape[1:-2] == (GROUPS,) else torch.uint16

    job = _passes.qnn_pass_manager.get_qnn_pass_manager_cls().get_capture_program_passes()
    job[_passes.TagQuantIO][constants.QCOM_PASS_ACTIVATE_KEY] = True
    job[_passes.TagQuantIO][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["get_quant_io_dtype_fn"] = crosses_as
    specs = qnn.generate_qnn_executorch_compiler_spec(soc, qnn.generate_htp_compiler_spec(False), use_mha2sha=True)
    with listening() as profiles:
        qnn.to_edge_transform_and_lower_to_qnn(convert_pt2e(observed), inputs, specs, passes_job=job)
    return profiles[-1].cycles


def plot(rows: dict[str, list[int]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for at, side in enumerate(("Qualcomm's static Llama", "transformers through etnpu")):
        axes.bar(
            [place + at * 0.4 for place in range(len(rows))],
            [each[at] / 1e6 for each in rows.values()],
            0.4,
            label=side,
        )
    axes.set_xticks([place + 0.2 for place in range(len(rows))], [step.replace(":", ", ") for step in rows])
    axes.set(xlabel="Tokens in a call, context", ylabel="Millions of estimated cycles")
    axes.legend()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", default=STEPS, metavar="TOKENS:CONTEXT")
    parser.add_argument("--plot", metavar="FILE.svg")
    options, rows = parser.parse_args(), {}
    torch.manual_seed(0)
    print("| Tokens in a call | Context | Qualcomm's | etnpu | Ratio |\n| ---: | ---: | ---: | ---: | ---: |")
    for step in options.steps:
        sizes = list(map(int, step.split(":")))
        with captured():
            theirs, ours = rows[step] = [apart(functools.partial(side, *sizes)) for side in (by_qualcomm, with_etnpu)]
        print(
            f"| {sizes[0]} | {sizes[1]:,} | {theirs / 1e6:.2f} | {ours / 1e6:.2f} | {ours / theirs:.2f} |", flush=True
        )
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
