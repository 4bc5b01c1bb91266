"""Prints the size of the `.pte` for large strided views, beside that of the same view written by hand."""

import torch

import etnpu
from etnpu.backends.qualcomm.tests.harness import lower
from etnpu.exir.tests.toy import Fn


def frames(x):
    hops = x.view(100, 160)
    return torch.cat([hops[:-2], hops[1:-1], hops[2:, :80]], 1)


def chunks(x):
    halves = x.view(12, 4, 256, 64)
    return torch.cat([halves[:, :-1], halves[:, 1:]], 2)


CASES = {
    "permutation": (
        (1, 64, 128, 128),
        lambda x: x.as_strided((1, 128, 128, 64), (1048576, 128, 1, 16384)),
        lambda x: x.permute(0, 2, 3, 1),
    ),
    "audio frames": ((16000,), lambda x: x.unfold(0, 400, 160), frames),
    "sliding chunks": ((12, 1024, 64), lambda x: x.as_strided((12, 3, 512, 64), (65536, 16384, 64, 1)), chunks),
}


def pte_bytes(view, x):
    return len(lower(Fn(lambda x: view(x) + 1), (x,)).to_executorch().buffer)


if __name__ == "__main__":
    etnpu.install()
    rows = []
    for name, (shape, strided, by_hand) in CASES.items():
        x = torch.rand(shape)
        torch.testing.assert_close(by_hand(x), strided(x), rtol=0, atol=0)
        rows.append(f"| {name} | {pte_bytes(strided, x):,} | {pte_bytes(by_hand, x):,} |")
    print("| View | Strided | By hand |", "| --- | --- | --- |", *rows, sep="\n")
