"""Lists torch's composite ops once, where each decomposition table lists them again for every op namespace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from etnpu._compat.seam import Seam, applied

_UTILS = "torch._export.utils"
_CALLERS = ("torch.export.decomp_utils", "torch.export.exported_program")


def _listing_once(stock: Callable[[], Any]) -> Callable[[], Any]:
    """Each call still sees the registry as it is then, so ops registered during a lowering are found."""

    def collect() -> Any:
        with applied([Seam(f"{_UTILS}:_materialize_cpp_cia_ops", functools.cache)]):
            return stock()

    return collect


def one_registry_scan() -> contextlib.AbstractContextManager[None]:
    return applied([Seam(f"{caller}:_collect_all_valid_cia_ops", _listing_once) for caller in _CALLERS])
