"""The private names of torchao."""

from contextlib import AbstractContextManager

from torch.ao.quantization.fx.utils import assert_and_get_unique_device
from torchao.utils import _assert_and_get_unique_device

from etnpu._compat.seam import Seam, applied, becomes


def without_training_folds() -> AbstractContextManager[None]:
    """`convert_pt2e` looks for what only training puts in a graph, and draws random numbers to trace its patterns."""
    return applied([Seam("torchao.quantization.pt2e.quantize_pt2e:_fold_conv_bn_qat", becomes(lambda module: module))])


def forget_devices() -> None:
    """torchao remembers the device of each module that it has quantized, and so holds on to the module."""
    for cache in (_assert_and_get_unique_device, assert_and_get_unique_device):
        cache.cache_clear()
