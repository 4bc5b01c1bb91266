"""Prints the CPU seconds from an nn.Module to a compiled file for SM8650, for etnpu and for ONNX Runtime.

    python benchmarks/one_call.py bert resnet18 distilbert

The sides take turns, since a machine's speed drifts, and each figure is the least of its runs, children included.
Each turn has a process of its own, and only the command's figure includes the imports. Quantization has eight samples.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import cycle_models
import pretrained_models
import torch

import etnpu
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.output import captured

SM8650 = {"soc_model": "57", "htp_arch": "75", "vtcm_mb": "8", "htp_graph_finalization_optimization_mode": "3"}


def by_onnx_runtime(model: torch.nn.Module, samples: list[tuple]) -> None:
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    if not (devices := [each for each in ort.get_ep_devices() if each.ep_name == "QNNExecutionProvider"]):
        ort.disable_telemetry_events()
        ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
        return by_onnx_runtime(model, samples)
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path(), **SM8650})
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, samples[0], path := f"{folder}/model.onnx")
        ort.InferenceSession(path, options)


def by_executorch(model: torch.nn.Module, samples: list[tuple]) -> None:
    etnpu.install()
    from etnpu.backends.qualcomm.tests import harness

    harness.lower(model, samples[0]).to_executorch()


def by_etnpu(model: torch.nn.Module, samples: list[tuple], **options: Any) -> None:
    calibration = samples if "quantize" in options else None
    etnpu.lower(model, samples[0], soc="SM8650", calibration=calibration, verify=False, **options)


def by_the_command(model: torch.nn.Module, samples: list[tuple]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(torch.export.export(model, samples[0]), path := f"{folder}/model.pt2")
        options = ["--soc", "SM8650", "--no-verify", "-o", f"{folder}/model.pte"]
        subprocess.run([sys.executable, "-m", "etnpu", "lower", path, *options], check=True)


# Each with its runs in a turn. The first of two warms up.
SIDES = {
    "ONNX Runtime": (by_onnx_runtime, 2),
    "`install()`": (by_executorch, 2),
    "`lower`": (by_etnpu, 2),
    "`lower`, 16a8w": (functools.partial(by_etnpu, quantize="16a8w"), 2),
    "`lower`, auto": (functools.partial(by_etnpu, quantize="auto", min_sqnr=20), 1),
    "The command": (by_the_command, 1),
}


def example(name: str) -> tuple[torch.nn.Module, list[tuple]]:
    if name in cycle_models.MODELS:
        model, inputs = cycle_models.MODELS[name]()
        return model, [inputs] * 8
    model, samples, *_ = pretrained_models.MODELS[name]()
    return model, samples[:8]


def seconds(side: Callable[..., None], runs: int, model: torch.nn.Module, samples: list[tuple]) -> float:
    marks = [sum(os.times()[:4])]
    for _ in range(runs):
        side(model.eval(), samples)
        marks.append(sum(os.times()[:4]))
    return min(end - start for start, end in itertools.pairwise(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["bert", "resnet18", "distilbert"], metavar="MODEL")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| Model | {' | '.join(SIDES)} |\n| --- |{' ---: |' * len(SIDES)}")
    for name in options.models:
        with captured():
            given = example(name)
            works = [functools.partial(seconds, *side, *given) for side in SIDES.values()]
            turns = [list(map(apart, works)) for _ in range(options.turns)]
        print(f"| {name} | {' | '.join(f'{min(each):.1f}' for each in zip(*turns))} |", flush=True)


if __name__ == "__main__":
    main()
