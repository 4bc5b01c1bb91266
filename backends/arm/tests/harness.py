"""Lowers a model for Arm, runs it on the TOSA reference model or compiles it with Vela, and compares with eager.

The modes are "tosa-fp" and "tosa-int", which run, and "u55" and "u85", which only compile.
"""

import copy

import executorch.kernels.quantized  # noqa: F401  (registers the CPU Q/DQ kernels)
import torch
from executorch import exir
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from torch._higher_order_ops import executorch_call_delegate
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from tosa import Op, TosaGraph

from etnpu.backends.arm.tosa.reference_model import run_delegate
from etnpu.exir.tests.toy import assert_matches, cpu_ops, delegates

TOLERANCE = {"tosa-fp": 1e-4, "tosa-int": 0.06}
TOSA_PROFILES = {"tosa-fp": "TOSA-1.0+FP", "tosa-int": "TOSA-1.0+INT"}
CONFIGS = {"8a8w": get_symmetric_quantization_config, "16a8w": get_symmetric_a16w8_quantization_config}
ETHOS_TARGETS = {"u55": "ethos-u55-128", "u85": "ethos-u85-256"}
TOSA_OP_NAMES = {code: name for name, code in vars(Op.Op).items() if name.isupper()}
# The tests use cumprod as an op that stays on the CPU, in one piece.
CONFIG = exir.EdgeCompileConfig(_check_ir_validity=False, preserve_ops=[torch.ops.aten.cumprod.default])


def spec(mode):
    return TosaCompileSpec(TOSA_PROFILES[mode]) if mode in TOSA_PROFILES else EthosUCompileSpec(ETHOS_TARGETS[mode])


def partitioner(mode, compile_spec=None, **options):
    return (TOSAPartitioner if mode in TOSA_PROFILES else EthosUPartitioner)(compile_spec or spec(mode), **options)


def fresh(inputs):
    return tuple(x.clone() for x in inputs)


@torch.no_grad()
def quantize(module, inputs, mode, *, float_modules=(), config=None, scheme="8a8w", trained=False, **options):
    quantizer = (TOSAQuantizer if mode in TOSA_PROFILES else EthosUQuantizer)(spec(mode), **options)
    quantizer.set_global(config or CONFIGS[scheme](is_qat=trained))
    for name in float_modules:
        quantizer.set_module_name(name, None)
    observed = (prepare_qat_pt2e if trained else prepare_pt2e)(
        torch.export.export(module, inputs).module(check_guards=False), quantizer
    )
    observed(*fresh(inputs))
    return convert_pt2e(observed)


@torch.no_grad()
def export(module, inputs, mode, **quantization):
    module = module.eval() if mode == "tosa-fp" else quantize(module.eval(), inputs, mode, **quantization)
    return torch.export.export(module, inputs)


@torch.no_grad()
def lower_program(program, mode, **options):
    return exir.to_edge_transform_and_lower(program, partitioner=[partitioner(mode, **options)], compile_config=CONFIG)


def lower(module, inputs, mode="tosa-fp", **quantization):
    return lower_program(export(module, inputs, mode, **quantization), mode)


class ReferenceModel(torch.overrides.TorchFunctionMode):
    """Sends each delegate call to the TOSA reference model. The ops between them run in PyTorch."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not executorch_call_delegate:
            return function(*args, **(kwargs or {}))
        return run_delegate(args[0], args[1:])


@torch.no_grad()
def run(edge, *batches):
    """The outputs for each batch in turn."""
    module = edge.exported_program().module()
    with ReferenceModel():
        return [fresh(tree_leaves(module(*fresh(batch)))) for batch in batches]


def tosa_ops(edge):
    """The names of the serialized TOSA ops of all delegates, such as "TRANSPOSE"."""
    blocks = [TosaGraph.TosaGraph.GetRootAs(d.processed_bytes, 0).Regions(0).Blocks(0) for d in delegates(edge)]
    return [TOSA_OP_NAMES[block.Operators(i).Op()] for block in blocks for i in range(block.OperatorsLength())]


def cpu_compute_ops(edge):
    """The CPU ops other than Q and DQ."""
    return [op for op in cpu_ops(edge) if not op.startswith("quantized_decomposed.")]


@torch.no_grad()
def check(module, inputs, mode="tosa-fp", *, whole=False, tolerance=None, more_inputs=(), **quantization):
    """Asserts eager's answer, or for Ethos-U that Vela compiles and a .pte is written. Returns the lowered program.

    With `whole`, also asserts one delegate and no CPU op but Q and DQ.
    """
    reference = copy.deepcopy(module).eval()
    batches = [inputs, *more_inputs]
    wanted = [tree_leaves(reference(*fresh(batch))) for batch in batches]
    edge = lower(module, inputs, mode, **quantization)
    if whole:
        assert (len(delegates(edge)), cpu_compute_ops(edge)) == (1, [])
    if mode in ETHOS_TARGETS:
        assert delegates(edge)
        assert copy.deepcopy(edge).to_executorch().buffer
    else:
        for got, eager in zip(run(edge, *batches), wanted):
            assert_matches(got, eager, tolerance or TOLERANCE[mode])
    return edge
