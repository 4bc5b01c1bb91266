"""`etnpu lower`, inside the worker: load, quantize, lower, check, serialize."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import torch
from executorch import exir
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

import etnpu
from etnpu._cli.calibration import Sample, load_samples
from etnpu._cli.errors import CommandError
from etnpu._cli.job import Announce, Outcome
from etnpu._cli.model_file import is_in_training_mode, load_model
from etnpu._cli.quantization import export_like, quantize
from etnpu._cli.skips import Skips
from etnpu._cli.summary import not_fully_delegated, nothing_delegated, summarize
from etnpu._cli.targets import find_target
from etnpu._verify.diagnosis import is_quantized
from etnpu.exir.backend.backend import Chip


@torch.no_grad()
def run_pipeline(options: Namespace, folder: Path, announce: Announce) -> Outcome:
    """Writes its results in `folder`, for the command to put in place."""
    etnpu.install()
    target = find_target(options.soc)
    skips = Skips.parse(options.skip_node, options.skip_op)

    announce("Reading the model")
    model = load_model(options.model)
    in_training = is_in_training_mode(model)
    precision = _precision(target, options.quantize, is_quantized(model))
    samples = load_samples(options.calibration, model) if options.calibration else []
    if options.verify and not samples and model.example_inputs is None:
        raise CommandError(f"{options.model} holds no example inputs to verify with. Add --calibration FILE.")

    quantized = None
    if options.quantize:
        announce("Quantizing")
        quantized = quantize(model, target.quantizer(options.quantize), _counted(samples, announce))
        program = export_like(quantized, model, model.example_inputs or samples[0])
    else:
        program = model

    announce(f"Compiling for {target.name}")
    partitioner = target.partitioner(
        quantized=is_quantized(program), skipped_nodes=skips.node_ids, skipped_ops=skips.ops
    )
    unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=unchecked)
    report = etnpu.report(edge)
    outcome = Outcome(summarize(report, target.name, precision, hint=not options.report), skips.unmatched(report))
    if in_training:
        outcome.warnings.append("The model was exported in training mode. Call model.eval() before exporting it.")
    if not report.delegates:
        outcome.warnings.append(nothing_delegated(report, target.name))
    if options.report:
        outcome.report = folder / f"report{Path(options.report).suffix}"
        report.save(outcome.report)
    if options.require_full_delegation and not report.fully_delegated:
        outcome.failure = not_fully_delegated(report)
        return outcome

    announce("Serializing")
    serialized = _serialize(edge)
    if options.verify:
        announce("Verifying")
        args, kwargs = samples[0] if samples else model.example_inputs
        result = etnpu.verify(serialized, model, args, kwargs, quantized=quantized, tolerance=options.tolerance)
        if not result:
            outcome.failure = str(result)
            return outcome
        outcome.summary += f"\n{result}"
    outcome.pte = folder / "model.pte"
    with outcome.pte.open("wb") as file:
        serialized.write_to_file(file)
    return outcome


def _precision(target: Chip, scheme: str | None, came_quantized: bool) -> str:
    choices = ", ".join(target.schemes)
    if scheme is None:
        if not came_quantized and target.float_type is None:
            raise CommandError(f"{target.name} runs only quantized models. Add --quantize 8a8w --calibration FILE.")
        return "already quantized" if came_quantized else str(target.float_type)
    if came_quantized:
        raise CommandError("The model is quantized already. Leave out --quantize.")
    if scheme not in target.schemes:
        way_out = f"Choose from {choices}." if choices else "It runs only float models."
        raise CommandError(f"{target.name} has no quantization '{scheme}'. {way_out}")
    return scheme


def _serialize(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """Stores the first values of the buffers that the model writes to, which ExecuTorch otherwise leaves undefined."""
    signature = edge.exported_program().graph_signature
    written = set(signature.buffers_to_mutate.values())
    names = [name for name, buffer in signature.inputs_to_buffers.items() if buffer in written]
    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(names)] if names else []))


def _counted(samples: list[Sample], announce: Announce) -> Iterator[Sample]:
    for number, sample in enumerate(samples, 1):
        announce("Quantizing", f"sample {number:,} of {len(samples):,}")
        yield sample
