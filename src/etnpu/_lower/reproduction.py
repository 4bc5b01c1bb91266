"""Writes a script that lowers one op alone. Of the model's values it keeps only their ranges, to two digits."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node, map_arg

from etnpu._files import replacing
from etnpu._lower.job import Job
from etnpu._verify import advice, graphs
from etnpu._verify.backend_fault import Fault
from etnpu._verify.precision import activation_bits
from etnpu.exir.graph.kinds import aten_op
from etnpu.exir.graph.subprogram import read_by

_SCRIPT = '''"""On {soc}, {op} {does}.

All values are random. This script raises etnpu.CheckError if the fault shows with them too.
"""

from math import inf, nan  # noqa: F401

import torch

import etnpu

torch.manual_seed(0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
{weights}

    def forward({parameters}):
{body}


inputs = [
{inputs}
]
print(etnpu.lower(Model().eval(), inputs, soc={soc!r}{quantization}, mend=False).verification)
'''


class _Code(str):
    def __repr__(self) -> str:
        return self


def save_reproduction(fault: Fault, values: Mapping[Node, Any], job: Job, folder: str | os.PathLike[str]) -> Path:
    path = Path(folder, f"{fault.ops[0].name}.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(_script(fault, values, job), encoding="utf-8")
    return path


def _script(fault: Fault, values: Mapping[Node, Any], job: Job) -> str:
    names = {node: f"y{index}" for index, node in enumerate(fault.ops)}
    changing = set(graphs.runtime_inputs(fault.inside.original_module)) if fault.inside else set()
    weights: dict[str, str] = {}
    inputs: dict[str, str] = {}
    for node in read_by(fault.ops):
        if (producer := graphs.producer(node)) in fault.ops:
            names[node] = f"{names[producer]}[{node.args[1]}]"
        elif changing.isdisjoint(graphs.needed_for([node], lambda _: False)):
            names[node] = f"self.w{len(weights)}"
            weights[f"w{len(weights)}"] = _random_like(values[node])
        else:
            names[node] = f"x{len(inputs)}"
            inputs[names[node]] = _random_like(values[node])

    last = fault.ops[-1]
    used = sorted({user.args[1] for user in last.users if graphs.producer(user) is last and user is not last})  # type: ignore[type-var]
    result = ", ".join(f"{names[last]}[{index}]" for index in used) or names[last]
    body = [*(f"{names[node]} = {_call(node, names)}" for node in fault.ops), f"return {result}"]
    return _SCRIPT.format(
        soc=job.chip.name,
        op=aten_op(fault.ops[0]) or fault.ops[0].name,
        does=advice.what_it_does(fault),
        weights="\n".join(f"        self.register_buffer({name!r}, {value})" for name, value in weights.items()),
        parameters=", ".join(["self", *inputs]),
        body="\n".join(f"        {line}" for line in body),
        inputs="\n".join(f"    {value}," for value in inputs.values()),
        quantization=_quantization(fault, job),
    )


def _call(node: Node, names: Mapping[Node, str]) -> str:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _Code(names[operand]))
    named = [f"{name}={value!r}" for name, value in kwargs.items() if name != "device"]
    return f"torch.ops.{aten_op(node) or node.target}({', '.join([*map(repr, args), *named])})"


def _random_like(value: torch.Tensor) -> str:
    shape = list(value.shape)
    finite = value[value.isfinite()].double()
    low, high = (float(f"{float(end):.2g}") for end in finite.aminmax()) if finite.numel() else (0.0, 1.0)
    if value.is_floating_point():
        return f"torch.empty({shape}, dtype=torch.float64).uniform_({low}, {high}).to({value.dtype})"
    # Rounding up could leave the range of an index.
    low, high = (math.floor(end) for end in finite.aminmax()) if finite.numel() else (0, 0)
    return f"torch.randint({low}, {high + 1}, {shape}).to({value.dtype})"


def _quantization(fault: Fault, job: Job) -> str:
    if not (bits := fault.inside and activation_bits(fault.inside.original_module, fault.inside)):
        return ""
    scheme = str(job.settings.quantize).lower()
    return f", quantize={scheme if scheme in job.chip.schemes else f'{bits}a8w'!r}, calibration=[inputs]"
