"""Stock's fusion of equal ops, with the check that it lacks."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from etnpu._compat.private.arm import stock


class FuseDuplicateUsersPass(stock.FuseDuplicateUsersPass):
    """Once Q and DQ nodes are folded, two equal calls can differ in their encodings alone."""

    def _build_user_signature(self, node: Node) -> Any:
        signature = super()._build_user_signature(node)
        return signature and (*signature, *(repr(node.meta.get(key)) for key in ("input_qparams", "output_qparams")))
