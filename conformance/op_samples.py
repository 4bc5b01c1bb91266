"""Cases from OpInfo, the database of sample calls with which PyTorch tests its own ops."""

from __future__ import annotations

import random
import re
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from conformance.judge import Case, LeftOut, fits, is_steady
from conformance.modes import Mode
from conformance.targets import fresh
from etnpu.exir.tests.toy import Fn

# Not what inference on an NPU is made of: factorizations, special functions, randomness, sparse, complex, training,
# sets, and ops that read no value.
_OUT_OF_SCOPE = re.compile(
    r"^(linalg\.(?!vector_norm|norm$|cross|vecdot)|special\.|fft\.|masked\.|sparse|signal\.|jiterator|torch\.ops|_[a-z])"
    r"|rand|normal$|uniform|bernoulli|multinomial|cauchy|geometric|exponential|dropout|rrelu|fractional|empty|resize"
    r"|cholesky|^lu|svd|^qr|geqrf|ormqr|pca_|pinverse|logdet|triangular_solve|matrix_exp|gamma|erfinv|^i0|hash_tensor"
    r"|complex|polar|conj|^imag|^real|angle|view_as_real|cdouble|cfloat|chalf|^double|float_power|bfloat16|to_sparse"
    r"|_loss$|cross_entropy|kl_div|backward|histogram|nextafter|frexp|^item|^equal|allclose|stft|^nan|_nan|isnan|isreal"
    r"|^unique|^combinations|_like$|^new_"
)
_LAYERS = re.compile(r"conv|\.linear$|bilinear$|_norm$|prelu")  # Their other tensors are weights in a real model.
_NUDGES = 8

OPS = {
    op.name + (f".{op.variant_test_name}" if op.variant_test_name else ""): op
    for op in op_db
    if not _OUT_OF_SCOPE.search(op.name)
}


def names(mode: Mode) -> list[str]:
    """The ops that have samples for `mode`. In 8 bits, the rounding inside attention alone exceeds the tolerance."""
    supported = [name for name, op in OPS.items() if mode.dtype in op.supported_dtypes("cpu")]
    return [name for name in supported if not (mode.name == "8a8w" and "attention" in name)]


def draw(name: str, mode: Mode, turn: int, seed: int) -> Case:
    """The op's samples are shuffled by the seed, and this is the one at `turn`."""
    op = OPS[name]
    torch.manual_seed(seed)
    # `op.sample_inputs` would give every seed the same values.
    samples = list(filter(_has_values, op.sample_inputs_func(op, "cpu", mode.dtype, False)))
    random.Random(f"{name} {mode.name} {seed}").shuffle(samples)
    if turn >= len(samples):
        raise LeftOut("the op has no more samples")
    sample = samples[turn]
    if "attention" in name and (sample.kwargs.get("dropout_p") or sample.kwargs.get("training")):
        raise LeftOut("its dropout is random")
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    leaves = [_as_model_input(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    inputs = tensors[:1] if _LAYERS.search(op.name) else tensors
    print(name, *tree_unflatten([_describe(leaf) for leaf in leaves], spec), flush=True)

    def call(*values: torch.Tensor) -> Any:
        given = dict(zip(inputs, values))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], spec)
        return op.op(*args, **kwargs)

    case = Case(Fn(call), [tuple(leaves[i] for i in inputs)])
    _check_conditioning(case, mode)
    return case


def _has_values(sample: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.numel() > 1 for leaf in tree_leaves(sample.input))


def _as_model_input(x: torch.Tensor) -> torch.Tensor:
    if x.is_complex() or x.layout != torch.strided or not (x.double().abs() <= 6e4).all():
        raise LeftOut("an input is complex, sparse or beyond fp16")
    x = x.detach().contiguous()
    return x.half().float() if x.dtype == torch.float32 else x


def _describe(leaf: Any) -> Any:
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf


def _check_conditioning(case: Case, mode: Mode) -> None:
    (inputs,) = case.calls
    try:
        wanted = tree_leaves(case.model(*fresh(inputs)))
        nudged = [[mode.nudged(x, torch.rand(x.shape) * 2 - 1) for x in inputs] for _ in range(_NUDGES)]
        nudged.append([mode.rounded(x) if mode.is_quantized else x for x in inputs])
        nearby = [tree_leaves(case.model(*call)) for call in nudged]
    except Exception as error:
        raise LeftOut("eager refuses it") from error
    if not wanted or not all(isinstance(y, torch.Tensor) and not y.is_complex() and fits(y) for y in wanted):
        raise LeftOut("a result is no real tensor within fp16's range")
    if not all(is_steady(wanted, other, mode) for other in nearby):
        raise LeftOut("rounding the inputs moves the result")
