"""Sweeps the ops that move data over rank, type, axis and alignment, to find where HTP's cycles jump.

    python benchmarks/op_costs.py                        # every family, in fp16 and 8a8w, as Markdown
    python benchmarks/op_costs.py gather --modes 16a8w

Each cell is Qualcomm's estimate for SA8255, in thousands of cycles, of a graph of that one op on about 200,000
elements. It includes converting the input and the output, which is all that the first row costs.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from estimates import cell, cycles, thousands
from sides import SIDES, start
from torch import Tensor

from etnpu.exir.tests.toy import Fn

IMAGE = (1, 56, 56, 64)
FIVE = (4, 14, 7, 8, 64)


def _shuffled(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


def _in_five(op: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: op(x.view(FIVE)).flatten(0, 1)


def _written(x: Tensor) -> Tensor:
    y = x.clone()
    y[:, 8:24, 8:24] = x[:, :16, :16]
    return y


ORDERS = {size: _shuffled(size) for size in (56, 64)}

# By family: the form, the shape of its input, and the op.
FORMS: dict[str, list[tuple[str, tuple[int, ...], Callable[[Tensor], Tensor]]]] = {
    "pointwise": [
        ("add", IMAGE, lambda x: x + x),
        ("add, last dim of 2", (1, 56, 1792, 2), lambda x: x + x),
        ("add of rank 1, on a tenth of the elements", (20070,), lambda x: x + x),
        ("add, with an input and output of rank 5", FIVE, lambda x: x + x),
        ("broadcast of rank 5", IMAGE, _in_five(lambda x: x * x[:, :, :1])),
        ("expand", (1, 56, 1, 64), lambda x: x.expand(IMAGE) + 1),
    ],
    "transpose": [
        ("middle dims", IMAGE, lambda x: x.transpose(1, 2)),
        ("last dims", IMAGE, lambda x: x.transpose(2, 3)),
        ("two swaps at once", (8, 28, 14, 64), lambda x: x.permute(1, 0, 3, 2)),
        ("packed QKV", (1, 196, 1152), lambda x: x.view(1, 196, 3, 6, 64).permute(2, 0, 3, 1, 4).flatten(0, 1)),
        ("windows", IMAGE, lambda x: x.view(1, 8, 7, 8, 7, 64).transpose(2, 3).reshape(64, 49, 64)),
        ("channel shuffle", (1, 64, 56, 56), lambda x: x.view(1, 2, 32, 56, 56).transpose(1, 2).flatten(1, 2)),
        ("pixel shuffle", (1, 64, 56, 56), lambda x: F.pixel_shuffle(x, 2)),
    ],
    "reshape": [
        ("that keeps the last dim", IMAGE, lambda x: (x + x).view(1, 64, 49, 64).relu()),
        ("that changes it", IMAGE, lambda x: (x + x).view(1, 56, 64, 56).relu()),
    ],
    "slice": [
        ("middle dim", IMAGE, lambda x: x[:, :, 3:]),
        ("last dim, unaligned", IMAGE, lambda x: x[..., 3:]),
        ("middle dim, step 2", IMAGE, lambda x: x[:, :, ::2]),
        ("last dim, step 2", IMAGE, lambda x: x[..., ::2]),
        ("rank 5", IMAGE, _in_five(lambda x: x[:, :, 1:])),
        ("flip of the last dim", IMAGE, lambda x: x.flip(3)),
        ("sliding windows", (1, 1024, 64), lambda x: x.unfold(1, 3, 1)),
    ],
    "gather": [
        ("middle dim", IMAGE, lambda x: x.index_select(2, ORDERS[56])),
        ("last dim", IMAGE, lambda x: x.index_select(3, ORDERS[64])),
        ("elements", IMAGE, lambda x: x.gather(3, ORDERS[64].expand(IMAGE))),
    ],
    "join": [
        ("middle dim", IMAGE, lambda x: torch.cat([x[:, :, 5:], x[:, :, :5]], 2)),
        ("last dim, unaligned", IMAGE, lambda x: torch.cat([x[..., 5:], x[..., :5]], 3)),
        ("stack on a new last dim", (1, 56, 56, 32), lambda x: torch.stack([x, -x], 4).flatten(3)),
        ("pad of the middle dims", IMAGE, lambda x: F.pad(x, (0, 0, 1, 1, 1, 1))),
        ("pad of the last dim", IMAGE, lambda x: F.pad(x, (1, 1))),
        ("write to a slice", IMAGE, _written),
        ("scatter", IMAGE, lambda x: x.scatter(2, ORDERS[56][:8, None].expand(1, 56, 8, 64), x[:, :, :8])),
    ],
    "reduce": [
        ("sum of a middle dim", IMAGE, lambda x: x.sum(2)),
        ("sum of the last dim", IMAGE, lambda x: x.sum(3)),
        ("sum, rank 5", IMAGE, _in_five(lambda x: x.sum(2))),
        ("softmax of a middle dim", IMAGE, lambda x: x.softmax(1)),
        ("cumsum", IMAGE, lambda x: x.cumsum(3)),
    ],
    "image": [
        ("average pool", (1, 64, 56, 56), lambda x: F.avg_pool2d(x, 3, 2, 1)),
        ("adaptive pool, uneven", (1, 64, 56, 56), lambda x: F.adaptive_avg_pool2d(x, 10)),
        ("bilinear resize", (1, 64, 28, 28), lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
        ("bicubic resize", (1, 64, 28, 28), lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")),
        ("unfold", (1, 32, 28, 28), lambda x: F.unfold(x, 3, padding=1)),
        ("fold", (1, 288, 784), lambda x: F.fold(x, 28, 3, padding=1)),
    ],
}


def form_cycles(family: str, index: int, mode: str) -> int | str:
    _, shape, op = FORMS[family][index]
    return cycles((Fn(op), (torch.randn(shape),)), mode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(FORMS)}")
    parser.add_argument("--modes", nargs="+", choices=("fp16", "8a8w", "16a8w"), default=["fp16", "8a8w"])
    parser.add_argument("--only", choices=SIDES, help="measure one side")
    args = parser.parse_args()
    if unknown := [family for family in args.families if family not in FORMS]:
        parser.error(f"unknown family {unknown[0]!r}; choose from {', '.join(FORMS)}")

    start()
    columns = [(mode, side) for mode in args.modes for side in ([args.only] if args.only else SIDES)]
    print(f"| Family | Form | {' | '.join(f'{mode}, {side}' for mode, side in columns)} |")
    print(f"| --- | --- |{' ---: |' * len(columns)}", flush=True)
    for family in args.families or FORMS:
        for index, (form, _, _) in enumerate(FORMS[family]):
            cells = (thousands(cell(side, form_cycles, family, index, mode)) for mode, side in columns)
            print(f"| {family} | {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
