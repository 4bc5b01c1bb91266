"""Where a pool's windows lie."""

from __future__ import annotations

from etnpu.exir.graph.op import Op, per_dim

UNIT_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


def pooled_sizes(pool: Op) -> list[int]:
    dims = int(pool.name.partition("pool")[2][0])  # as in avg_pool2d
    return pool.source.shape[-dims:]


def window_of(pool: Op, name: str) -> list[int]:
    return per_dim(pool["kernel_size"] if name == "stride" and not pool[name] else pool[name], len(pooled_sizes(pool)))


def overhang(pool: Op) -> list[int]:
    """How far the last window reaches past the padding, which `ceil_mode` allows."""
    sizes, kernel = pooled_sizes(pool), window_of(pool, "kernel_size")
    dilation = window_of(pool, "dilation") if "dilation" in pool else [1] * len(sizes)
    windows = zip(pool.shape[-len(sizes) :], kernel, window_of(pool, "stride"), dilation)
    ends = [(count - 1) * stride + (size - 1) * step + 1 for count, size, stride, step in windows]
    return [max(0, end - size - 2 * pad) for end, size, pad in zip(ends, sizes, window_of(pool, "padding"))]


def is_padded(pool: Op) -> bool:
    return any(window_of(pool, "padding") + overhang(pool))


def is_split_by_htp(tile: list[int]) -> bool:
    """Of windows side by side, whether HTP first pools each 2 by 2, as an op of its own."""
    return bool(tile) and all(size > 2 and size % 2 == 0 for size in tile)
