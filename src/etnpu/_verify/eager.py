"""Runs the user's model without changing it or its inputs."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

Model = torch.nn.Module | ExportedProgram
logger = logging.getLogger(__name__)


@dataclass
class Eager:
    model: Model
    args: tuple
    kwargs: dict[str, Any]

    @functools.cached_property
    def outputs(self) -> list[Any]:
        module = self.model.module() if isinstance(self.model, ExportedProgram) else self.model
        state = [(buffer, buffer.clone()) for buffer in module.buffers()]
        try:
            args, kwargs = _cloned((self.args, self.kwargs))
            return tree_leaves(_cloned(module(*args, **kwargs)))
        finally:
            for buffer, before in state:
                buffer.data.copy_(before)

    def program(self) -> ExportedProgram | None:
        if isinstance(self.model, ExportedProgram):
            return self.model
        try:
            return torch.export.export(self.model, self.args, self.kwargs)
        except Exception:  # The model may have been exported with options that are not known here.
            logger.debug("Could not export the model", exc_info=True)
            return None


def _cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, tree)
