"""Runs every Python example of the manual, with small stand-ins for the reader's own model and data."""

import math
import re
from pathlib import Path

import pytest
import torch
import transformers
from executorch import exir
from executorch.backends.arm import ethosu, quantizer
from executorch.backends.qualcomm.utils import utils as qnn
from PIL import Image
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

import etnpu
from etnpu.backends.qualcomm._passes.ops import norm, registry
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.transforms.ops import piecewise
from etnpu.backends.transforms.rewrite.rule import Registry
from etnpu.exir.tests.toy import Fn, Net

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def lowered(model, **methods):
    with etnpu.installed():
        programs = {name: torch.export.export(model, inputs) for name, inputs in methods.items()}
        return exir.to_edge_transform_and_lower(programs, partitioner=[qnn.QnnPartitioner(harness.specs())])


def readers_own(code):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2)).eval()
    images = [torch.rand(1, 2, 8, 4) for _ in range(8)]
    x, cache = torch.rand(1024) if "x.view" in code else images[0], torch.zeros(1, 40, 4)
    names = {
        **dict.fromkeys(("loader", "images", "samples", "held_out", "others"), images),
        **dict.fromkeys(("inputs", "prompt_inputs", "token_inputs"), (x,)),
        **{"model": model, "x": x, "options": {}, "is_supported": lambda node: True, "short": torch.rand(1, 32)},
        **{"long": torch.rand(1, 128), "short_mask": torch.ones(1, 32), "long_mask": torch.ones(1, 128)},
        **{"encoder": Fn(torch.mul), "prompt": torch.rand(1, 32, 4), "token": torch.rand(1, 1, 4)},
        "decoder": Net(lambda m, x, at: m.cache.index_copy_(1, at, x.sin()).sum(1), cache=cache),
        "program": (program := torch.export.export(model, (images[0],))),
        "graph": program.graph,
    }
    if "language_model" in code:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=64, **sizes)
        names |= {"language_model": transformers.LlamaForCausalLM(config).eval(), "texts": torch.randint(64, (1, 64))}
    if re.search(r"\(edge\b", code):
        names["edge"] = lowered(model, **dict.fromkeys(["forward", *re.findall(r'"(prefill|decode)"', code)], (x,)))
    if "[partitioner]" in code:
        with etnpu.installed():
            names["partitioner"] = qnn.QnnPartitioner(harness.specs())
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(etnpu.uninstall)
    if "timm" in EXAMPLES[name]:
        small = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
        monkeypatch.setattr("timm.create_model", lambda *_, **__: small)
        Path("photos").mkdir()
        Image.effect_noise((256, 256), 64).save("photos/one.jpg")
    for_rules = (
        vars(piecewise) | vars(norm) | vars(registry) | {"rule": Registry(None).rule, "Fn": Fn, "check": harness.check}
    )
    imported = {k: v for module in (qnn, exir, ethosu, quantizer, quantize_pt2e) for k, v in vars(module).items()}
    modules = {"etnpu": etnpu, "torch": torch, "math": math, "pytest": pytest}
    names = for_rules | imported | modules | readers_own(EXAMPLES[name])
    exec(EXAMPLES[name], names)
    for test in re.findall(r"def (test_\w+)", EXAMPLES[name]):
        names[test](request.getfixturevalue("installed"), "fp16")
