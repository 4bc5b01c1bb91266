"""Lowers SmolLM2-135M for ExecuTorch's LLM runner, and has that runner answer a question on the HTP emulator.

Needs the `llm` extra. The first run downloads the model from huggingface.co.
"""

import subprocess
import sys
from pathlib import Path

import etnpu

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = Path(__file__).parents[2] / "benchmarks" / "sentences.txt"

result = etnpu.lower_llm(NAME, soc="SM8650", context=256, quantize="16a8w", calibration=TEXTS)
print(result, flush=True)
result.save("smollm2.pte")

question = ["--chat", "--prompt", "What is the capital of France?", "--max-new-tokens", "12"]
subprocess.run([sys.executable, "-m", "etnpu", "generate", "smollm2.pte", "--tokenizer", NAME, *question], check=True)
