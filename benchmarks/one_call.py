"""Prints the CPU seconds from an nn.Module to a compiled file for SM8650, for etnpu and for ONNX Runtime.

    python benchmarks/one_call.py bert resnet18

Each figure is the less of two runs in a process of its own, children included. Quantization has eight samples.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from cycle_models import MODELS

import etnpu
from etnpu.exir.backend.apart import apart
from etnpu.exir.backend.output import captured

SM8650 = {"soc_model": "57", "htp_arch": "75", "vtcm_mb": "8", "htp_graph_finalization_optimization_mode": "3"}


def by_onnx_runtime(model: torch.nn.Module, inputs: tuple) -> None:
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    if not (devices := [each for each in ort.get_ep_devices() if each.ep_name == "QNNExecutionProvider"]):
        ort.disable_telemetry_events()
        ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
        return by_onnx_runtime(model, inputs)
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path(), **SM8650})
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, inputs, path := f"{folder}/model.onnx")
        ort.InferenceSession(path, options)


def by_etnpu(model: torch.nn.Module, inputs: tuple, **options: Any) -> None:
    samples = [inputs] * 8 if "quantize" in options else None
    etnpu.lower(model, inputs, soc="SM8650", calibration=samples, verify=False, **options)


SIDES = {
    "ONNX Runtime, fp16": by_onnx_runtime,
    "etnpu, fp16": by_etnpu,
    "etnpu, 16a8w": functools.partial(by_etnpu, quantize="16a8w"),
}


def seconds(side: Callable[..., None], name: str) -> float:
    model, inputs = MODELS[name]()
    marks = [sum(os.times()[:4])]
    for _ in range(2):
        side(model.eval(), inputs)
        marks.append(sum(os.times()[:4]))
    return min(marks[1] - marks[0], marks[2] - marks[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["bert", "resnet18"], metavar="MODEL")
    names = parser.parse_args().models
    torch.set_num_threads(1)
    print(f"| Model | {' | '.join(SIDES)} |\n| --- |{' ---: |' * len(SIDES)}")
    for name in names:
        with captured():
            times = [apart(functools.partial(seconds, side, name)) for side in SIDES.values()]
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
