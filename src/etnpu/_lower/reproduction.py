"""Writes a script that lowers one op alone. Of the model's values it keeps only their ranges, to two digits."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from etnpu import _graphs as graphs
from etnpu._files import replacing
from etnpu._lower.job import Job
from etnpu._report.bit_widths import activation_bits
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
print(etnpu.lower(Model().eval(), inputs, soc={soc!r}{quantization}, mend=False, require_full_delegation=True))
'''


class _Code(str):
    def __repr__(self) -> str:
        return self


def save_reproduction(
    job: Job, program: ExportedProgram, ops: Sequence[Node], does: str, values: Mapping[Node, Any]
) -> None:
    """If the user asked for them. `ops` are of `program`. An operand that `values` lacks ranges from 0 to 1."""
    if job.settings.reproductions is not None:
        path = Path(job.settings.reproductions, f"{ops[0].name}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(_script(job, program, ops, does, values), encoding="utf-8")
        warnings.warn(f"{path} lowers the op at fault alone, with none of the model's weights.", stacklevel=1)


def _script(job: Job, program: ExportedProgram, ops: Sequence[Node], does: str, values: Mapping[Node, Any]) -> str:
    names = {node: f"y{index}" for index, node in enumerate(ops)}
    changing = set(graphs.runtime_inputs(program))
    weights: dict[str, str] = {}
    inputs: dict[str, str] = {}
    for node in read_by(ops):
        if (producer := graphs.producer(node)) in ops:
            names[node] = f"{names[producer]}[{node.args[1]}]"
        elif changing.isdisjoint(graphs.needed_for([node], lambda _: False)):
            names[node] = f"self.w{len(weights)}"
            weights[f"w{len(weights)}"] = _random_like(node.meta["val"], values.get(node))
        else:
            names[node] = f"x{len(inputs)}"
            inputs[names[node]] = _random_like(node.meta["val"], values.get(node))

    last = ops[-1]
    used = sorted({user.args[1] for user in last.users if graphs.producer(user) is last and user is not last})  # type: ignore[type-var]
    result = ", ".join(f"{names[last]}[{index}]" for index in used) or names[last]
    body = [*(f"{names[node]} = {_call(node, names)}" for node in ops), f"return {result}"]
    return _SCRIPT.format(
        soc=job.chip.name,
        op=aten_op(ops[0]) or ops[0].name,
        does=does,
        weights="\n".join(f"        self.register_buffer({name!r}, {value})" for name, value in weights.items()),
        parameters=", ".join(["self", *inputs]),
        body="\n".join(f"        {line}" for line in body),
        inputs="\n".join(f"    {value}," for value in inputs.values()),
        quantization=_quantization(job, ops),
    )


def _call(node: Node, names: Mapping[Node, str]) -> str:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _Code(names[operand]))
    named = [f"{name}={value!r}" for name, value in kwargs.items() if name != "device"]
    return f"torch.ops.{aten_op(node) or node.target}({', '.join([*map(repr, args), *named])})"


def _random_like(fake: torch.Tensor, value: torch.Tensor | None) -> str:
    shape = list(fake.shape)
    value = torch.empty(0, dtype=fake.dtype) if value is None else value
    finite = value[value.isfinite()].double()
    low, high = (float(f"{float(end):.2g}") for end in finite.aminmax()) if finite.numel() else (0.0, 1.0)
    if value.is_floating_point():
        return f"torch.empty({shape}, dtype=torch.float64).uniform_({low}, {high}).to({value.dtype})"
    # Rounding up could leave the range of an index.
    low, high = (math.floor(end) for end in finite.aminmax()) if finite.numel() else (0, 0)
    return f"torch.randint({low}, {high + 1}, {shape}).to({value.dtype})"


def _quantization(job: Job, ops: Sequence[Node]) -> str:
    if not (bits := next(filter(None, map(activation_bits, ops)), None)):
        return ""
    scheme = str(job.settings.quantize).lower()
    return (
        f", quantize={scheme if scheme in job.chip.schemes else f'{8 if bits <= 8 else 16}a8w'!r}, calibration=[inputs]"
    )
