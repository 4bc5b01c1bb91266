"""Every layer of `torch.nn`, at an ordinary size and with ordinary options."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from conformance.judge import Case

_SHAPES = {0: (4, 16), 1: (1, 8, 32), 2: (1, 8, 12, 12), 3: (1, 4, 4, 6, 6)}  # by the number of spatial dims
_TOKENS = (1, 6, 16)
_ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 RReLU "
    "SELU SiLU Sigmoid Softmax2d Softplus Softshrink Softsign Tanh Tanhshrink Identity Flatten Dropout AlphaDropout "
    "FeatureAlphaDropout"
)
# The arguments of each family, which exists in one, two and three dims. None stands for the input's channels.
_FAMILIES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool", "MaxPool"), (2,)),
    **dict.fromkeys(("CircularPad", "ReflectionPad", "ReplicationPad", "ZeroPad"), (1,)),
    **dict.fromkeys(("BatchNorm", "InstanceNorm"), (None,)),
    "ConstantPad": (1, 0.5),
    "Conv": (None, 8, 3),
    "ConvTranspose": (None, 8, 2, 2),
    "Dropout": (),
    "LPPool": (2, 2),
}
# The arguments, and then the shape of each input.
_OTHERS: dict[str, tuple[tuple[Any, ...], ...]] = {
    **dict.fromkeys(("Softmax", "Softmin", "LogSoftmax"), ((1,), _SHAPES[0])),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), ((16,), _TOKENS)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), ((16, 8), (3, 1, 16))),
    **dict.fromkeys(("RNNCell", "GRUCell", "LSTMCell", "Linear"), ((16, 8), _SHAPES[0])),
    **dict.fromkeys(("CosineSimilarity", "PairwiseDistance"), ((), _SHAPES[0], _SHAPES[0])),
    **dict.fromkeys(("PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "Unfold"), ((2,), _SHAPES[2])),
    **dict.fromkeys(("LocalResponseNorm", "CrossMapLRN2d"), ((3,), _SHAPES[2])),
    **dict.fromkeys(("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"), ((None, 2), _SHAPES[2])),
    "Bilinear": ((16, 16, 4), _SHAPES[0], _SHAPES[0]),
    "Fold": (((4, 4), 2), (1, 8, 9)),
    "GroupNorm": ((2, 8), _SHAPES[2]),
    "MultiheadAttention": ((16, 2), *[(6, 1, 16)] * 3),
    "SyncBatchNorm": ((8,), _SHAPES[2]),
    "Threshold": ((0.1, 0.0), _SHAPES[2]),
    "Transformer": ((16, 2, 1, 1, 32), (6, 1, 16), (4, 1, 16)),
    "TransformerDecoderLayer": ((16, 2, 32), (4, 1, 16), (6, 1, 16)),
    "TransformerEncoderLayer": ((16, 2, 32), (6, 1, 16)),
    "Unflatten": ((1, (2, 4)), _SHAPES[1]),
}
# What has no row: stacks of other rows, layers that draw numbers, and layers that take integers.
LEFT_OUT = (
    "TransformerEncoder TransformerDecoder FractionalMaxPool2d FractionalMaxPool3d "
    "Embedding EmbeddingBag MaxUnpool1d MaxUnpool2d MaxUnpool3d"
)


def _rows() -> Iterator[tuple[str, tuple[tuple[Any, ...], ...]]]:
    yield from ((name, ((), _SHAPES[2])) for name in _ACTIVATIONS.split())
    for family, given in _FAMILIES.items():
        for dims in (1, 2, 3):
            arguments = tuple(_SHAPES[dims][1] if each is None else each for each in given)
            yield f"{family}{dims}d", (arguments, _SHAPES[dims])
    yield from _OTHERS.items()


ROWS = dict(_rows())


class _Between(nn.Module):
    """An op before the layer gives a delegate some work, even if the layer only passes its input on."""

    def __init__(self, layer: Callable[..., Any]) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.layer(*(x + x for x in inputs))


def draw(name: str, seed: int) -> Case:
    torch.manual_seed(seed)
    arguments, *shapes = ROWS[name]
    # Steps of a quarter keep each value clear of the edge of a threshold.
    inputs = tuple(((torch.randn(shape) * 4).round() + 0.5).clamp(-7.5, 7.5) / 8 for shape in shapes)
    return Case(_Between(getattr(nn, name)(*arguments)).eval(), [inputs])
