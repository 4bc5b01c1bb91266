"""Runs the user's model without changing it or its inputs."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from etnpu._state import cloned, restoring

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
        args, kwargs = cloned((self.args, self.kwargs))
        with restoring(module.buffers()):
            return tree_leaves(cloned(module(*args, **kwargs)))

    def program(self) -> ExportedProgram | None:
        if isinstance(self.model, ExportedProgram):
            return self.model
        try:
            return torch.export.export(self.model, self.args, self.kwargs)
        except Exception:  # The model may have been exported with options that are not known here.
            logger.debug("Could not export the model", exc_info=True)
            return None
