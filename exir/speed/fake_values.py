"""Fake tensors and op calls as plain hashable values, so that equal calls need only one evaluation."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from etnpu._compat.private.torch import (
    DisablePythonDispatcher,
    DisableTorchDispatch,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    has_symbolic_sizes,
    make_contiguous_strides_for,
)
from etnpu.exir.graph.kinds import Kind, names_of

_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class NotStatic(Exception):
    """The value is symbolic, or more than its layout could matter."""


class Layout(NamedTuple):
    """All that there is to know about a fake tensor of static shape."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(value: Any) -> Layout:
        if type(value) is not FakeTensor:
            raise NotStatic
        return _layout(value, value.fake_device)

    def make(self, mode: FakeTensorMode, base: FakeTensor | None = None) -> FakeTensor:
        """A new tensor as an op would return it, with storage of its own or in that of `base`."""
        with DisableTorchDispatch(), DisablePythonDispatcher():
            empty = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
            if base is not None:
                empty.set_(base.untyped_storage(), self.offset, self.shape, self.stride)
            elif self.offset:
                elements = self.offset + empty.untyped_storage().nbytes() // self.dtype.itemsize
                empty = empty.new_empty(elements).as_strided(self.shape, self.stride, self.offset)
            tensor = FakeTensor(mode, empty, self.device)
            return _Computed.apply(_source_of_gradients(), [tensor]) if self.requires_grad else tensor


def new_empty(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`like.new_empty(shape)`, which is slow on a fake tensor."""
    if type(like) is not FakeTensor:
        return like.new_empty(shape)
    stride = make_contiguous_strides_for(shape)
    return Layout(shape, stride, 0, like.dtype, like.fake_device, requires_grad=False).make(like.fake_mode)


class _Computed(torch.autograd.Function):
    """Gives a tensor a `grad_fn`. A leaf that requires gradients would refuse in-place ops."""

    @staticmethod
    def forward(_context: Any, _source: torch.Tensor, result: list[FakeTensor]) -> FakeTensor:
        return result[0]


@functools.cache
def _source_of_gradients() -> torch.Tensor:
    return torch.empty(0, device="meta", requires_grad=True)


def _layout(tensor: torch.Tensor, device: torch.device) -> Layout:
    if has_symbolic_sizes(tensor) or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        raise NotStatic
    return Layout(
        tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, device, tensor.requires_grad
    )


def argument_key(value: Any) -> Hashable:
    """Equal for two arguments only if no op's output layout can tell them apart."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return value.hex()  # Tells -0.0 from 0.0, and makes NaN equal to itself.
    if kind is FakeTensor and value.constant is None:
        return Layout.of(value)
    if isinstance(value, tuple | list):
        return tuple(map(argument_key, value))
    if isinstance(value, dict):
        return tuple((name, argument_key(item)) for name, item in value.items())
    if kind in (torch.Tensor, torch.nn.Parameter) and value.is_floating_point():
        return "real", _layout(value, value.device)  # Integer contents can be sizes.
    raise NotStatic


def call_key(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """`argument_key` for a whole call. Every Q and DQ has its own scale and zero point, which shape nothing."""
    if isinstance(op, OpOverload) and is_per_tensor_quantization(op):
        args = (*args[:1], *(type(number).__name__ for number in args[1:3]), *args[3:])
    return op, argument_key(args), argument_key(kwargs)


@functools.cache
def is_per_tensor_quantization(op: Any) -> bool:
    return str(op) in (f"quantized_decomposed.{name}.default" for name in names_of(Kind.PER_TENSOR))
