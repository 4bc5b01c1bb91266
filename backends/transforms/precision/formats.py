"""The number formats that an op can be given, and the note that tells a backend's quantizer which one it has."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from etnpu.exir.graph.provenance import get_note, set_note

FLOAT = "float"
BLOCK_SCALE_STEPS = 16  # HTP stores the scale of a block as so many sixteenths of the largest in its row.
_NOTE = "etnpu_format"


@dataclasses.dataclass(frozen=True)
class Format:
    scheme: str  # Such as `16a8w`, or FLOAT.
    block_size: int = 0  # How many weights of a row share a scale. 0 is all of them.

    @property
    def activation_bits(self) -> int | None:
        return None if self.scheme == FLOAT else int(self.scheme.partition("a")[0])

    @property
    def weight_bits(self) -> int | None:
        return None if self.scheme == FLOAT else int(self.scheme.partition("a")[2].removesuffix("w"))


def format_of(node: Node, default: Format) -> Format:
    note = get_note(node, _NOTE)
    return Format(*note) if note else default


def set_format(node: Node, chosen: Format) -> None:
    set_note(node, _NOTE, [chosen.scheme, chosen.block_size])
