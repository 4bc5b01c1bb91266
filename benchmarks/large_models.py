"""Prints the CPU time and the memory of `etnpu lower` on a language model, with all its processes. It needs Linux.

    python benchmarks/large_models.py smollm2
    python benchmarks/large_models.py llama_1b --memory 12

The calibration text is Python's own reference. `llama_1b` has random weights, and needs 30 GB of temporary files.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from etnpu.exir.backend.apart import apart

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {"smollm2": "16a8w", "llama_1b": "16a4w"}


def save_llama_1b(folder: Path) -> str:
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def memory_of(root: psutil.Process) -> tuple[int, int]:
    """Bytes of the proportional set size, and those of them that no file backs."""
    total = unmapped = 0
    with contextlib.suppress(psutil.NoSuchProcess, OSError, KeyError):  # A process can end at any time.
        for process in (root, *root.children(recursive=True)):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            sizes = {name: int(size) * 1024 for name, size, _ in map(str.split, lines)}
            total, unmapped = total + sizes["Pss:"], unmapped + sizes["Pss:"] - sizes["Pss_File:"]
    return total, unmapped


def ballast(gigabytes_left: float | None) -> bytes:
    """Takes the rest of the machine's memory, so that mapped files are paged out as on a smaller one."""
    return b"x" * int(psutil.virtual_memory().available - gigabytes_left * 1e9) if gigabytes_left else b""


def row(name: str, folder: Path, gigabytes_left: float | None) -> str:
    model = SMOLLM2 if name == "smollm2" else apart(lambda: save_llama_1b(folder / name))
    texts, target = folder / "texts.json", folder / "model.pte"
    texts.write_text(json.dumps([text for text in topics.values() if len(text) > 5000]))
    options = ["--soc", "SM8650", "--context", "1024", "--quantize", SCHEMES[name], "--no-verify"]
    files = ["--tokenizer", SMOLLM2, "--calibration", str(texts), "-o", str(target)]
    _held = ballast(gigabytes_left)
    start, peaks = sum(os.times()[2:4]), [0, 0]
    with subprocess.Popen([sys.executable, "-m", "etnpu", "lower", model, *options, *files], stdout=sys.stderr) as run:
        while run.poll() is None:
            peaks = list(map(max, peaks, memory_of(psutil.Process(run.pid))))
            time.sleep(0.25)
    minutes, memory = (sum(os.times()[2:4]) - start) / 60, " | ".join(f"{each / 1e9:.1f} GB" for each in peaks)
    return f"| {name} | {SCHEMES[name]} | {minutes:.1f} | {memory} | {target.stat().st_size / 1e6:,.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=SCHEMES)
    parser.add_argument("--memory", type=float, metavar="GB", help="leave the command only this much. Turn swap off.")
    options = parser.parse_args()
    print("| Model | Scheme | CPU minutes | Memory | Of that, not mapped | File |\n| --- | --- |" + " ---: |" * 4)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, Path(folder), options.memory), flush=True)


if __name__ == "__main__":
    main()
