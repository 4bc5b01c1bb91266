"""Refuses a model whose weights its target cannot hold, before any slow work."""

from __future__ import annotations

from etnpu._errors import InputError
from etnpu._lower.job import Job
from etnpu._report import wording
from etnpu.backends.transforms.precision.formats import Format
from etnpu.exir.graph.op import Op
from etnpu.exir.graph.stored import Stored


def refuse_oversized(job: Job) -> None:
    """By the narrowest type that the options can give a weight."""
    scheme = job.settings.scheme
    bits = Format(scheme).weight_bits if scheme in job.chip.schemes else 8 if job.settings.quantizes else 16
    in_one, in_all = job.chip.most_bytes
    for method in job.methods.values():
        stored = Stored.of(method.program)
        weights = (Op(node, stored) for node in method.program.graph.find_nodes(op="placeholder") if node.users)
        sizes = {
            op.node: op.constant.numel() * min(bits or 16, 8 * op.dtype.itemsize) // 8
            for op in weights
            if op.constant is not None
        }
        if sizes and sizes[largest := max(sizes, key=sizes.__getitem__)] >= in_one:
            raise InputError(
                f"The weight {stored.name(largest)} takes {wording.size(sizes[largest])}, and {job.chip.name} "
                f"holds less than {wording.size(in_one)} in one piece. Split its layer, or quantize it."
            )
        if in_all and sum(sizes.values()) >= in_all:
            raise InputError(
                f"The weights take {wording.size(sum(sizes.values()))}, and {job.chip.name} holds less than "
                f"{wording.size(in_all)}. Use a smaller model."
            )
