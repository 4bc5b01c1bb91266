"""Lowers a model with Qualcomm's HTP compiler, runs it on the emulator and compares it with eager."""

import copy

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import torch
from executorch import exir
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.runtime import Runtime
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu.exir.tests.toy import assert_matches, cpu_ops, delegates

SOC = QcomChipset.SM8650
TOLERANCE = {"fp16": 0.01, "8a8w": 0.04, "16a8w": 0.005, "16a4w_block": 0.02, "16a2w": 0.04}


def chips(socs):
    return [QcomChipset[name] for name in socs.split()] or [SOC]


def specs(mode="fp16", socs=""):
    """`socs` are names, with spaces between."""
    options = [qnn.generate_htp_compiler_spec(use_fp16=mode == "fp16") for _ in chips(socs)]
    if len(options) == 1:
        return qnn.generate_qnn_executorch_compiler_spec(chips(socs)[0], options[0])
    return qnn.generate_qnn_executorch_compiler_spec(chips(socs), options, fcb_reference_weight_sharing=False)


def fresh(inputs):
    return tuple(x.clone() for x in inputs)


@torch.no_grad()
def quantize(module, inputs, mode, socs="", more_inputs=()):
    quantizer = QnnQuantizer(soc_model=chips(socs))
    quantizer.set_default_quant_config(QuantDtype[f"use_{mode}"], is_conv_per_channel=True)
    quantizer.set_block_size_map({"linear": (1, 32)} if mode.endswith("block") else {})
    observed = prepare_pt2e(torch.export.export(copy.deepcopy(module), inputs).module(), quantizer)
    state = {name: buffer.clone() for name, buffer in module.named_buffers()}
    for batch in (inputs, *more_inputs):
        observed(*fresh(batch))
    for name, buffer in observed.named_buffers():
        if name in state and buffer._version:
            buffer.copy_(state[name])
    return convert_pt2e(observed)


@torch.no_grad()
def lower(module, inputs, mode="fp16", *, plain=False, dynamic_shapes=None, socs="", calibration=(), **options):
    """`plain` goes through exir's own entry point in place of QNN's."""
    module = module.eval() if mode == "fp16" else quantize(module.eval(), inputs, mode, socs, calibration)
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    if plain:
        return exir.to_edge_transform_and_lower(program, partitioner=[QnnPartitioner(specs(mode, socs), **options)])
    return qnn.to_edge_transform_and_lower_to_qnn(program, None, specs(mode, socs), **options)


def run(edge, *batches, method="forward"):
    """The outputs for each batch in turn. `to_executorch` edits the program, so it gets a copy."""
    program = Runtime.get().load_program(copy.deepcopy(edge).to_executorch().buffer)
    loaded = program.load_method(method)
    return [[y.clone() for y in loaded.execute(fresh(batch))] for batch in batches]


@torch.no_grad()
def check(module, inputs, mode="fp16", *, whole=True, tolerance=None, more_inputs=(), **options):
    """Asserts eager's answer, and one delegate with no CPU op unless `whole` is False. Returns the lowered program."""
    reference = copy.deepcopy(module).eval()
    batches = [inputs, *more_inputs]
    wanted = [tree_leaves(reference(*fresh(batch))) for batch in batches]
    edge = lower(module, inputs, mode, **options)
    if whole:
        assert (len(delegates(edge)), cpu_ops(edge)) == (1, [])
    for got, eager in zip(run(edge, *batches), wanted):
        assert_matches(got, eager, tolerance or TOLERANCE[mode])
    return edge
