"""Puts global propagation and the lossless casts into Arm's pass pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.arm.tosa.specification import TosaSpecification
from torch.export import ExportedProgram
from torch.fx import Node

from etnpu._compat.private.arm import stock
from etnpu.backends.arm._passes.fold_pads import fold_pads
from etnpu.backends.arm._passes.insert_data_layout_casts_pass import InsertDataLayoutCastsPass
from etnpu.backends.arm._passes.propagate_view_copy_permute_pass import PropagateTosaViewCopyPermutePass
from etnpu.backends.arm._passes.split_heads import SplitTosaHeadsPass
from etnpu.backends.arm.utils.target import Profile, Target
from etnpu.backends.transforms.propagate_view_copy_permute_pass import VIEW

_LOCAL_MOVERS = (
    stock.FuseIdenticalInputTransformsPass,
    stock.PropagateViewCopyPermuteDownPass,
    stock.MoveDataMovementOpsToSmallerDtypePass,
)


def edit_pipeline(passes: list[Any], spec: TosaSpecification, program: ExportedProgram, is_dynamic: bool) -> list[Any]:
    """The global choice weighs bytes, so a graph with dynamic shapes keeps stock's propagation."""
    edited: list[Any] = []
    has_propagated = False
    for each in passes:
        if type(each) is stock.PropagateViewCopyPermuteUpPass:
            edited += [each] if is_dynamic else _global_passes(spec, program)
            edited += [InsertDataLayoutCastsPass(spec)]
            has_propagated = True
        elif type(each) is stock.InsertDataLayoutCastsPass:
            edited += [InsertDataLayoutCastsPass(spec)] if has_propagated else []
        elif is_dynamic or type(each) not in _LOCAL_MOVERS:
            edited.append(each)
    return edited


def _global_passes(spec: TosaSpecification, program: ExportedProgram) -> list[Any]:
    propagation = PropagateTosaViewCopyPermutePass(spec, program)
    heads = [SplitTosaHeadsPass(propagation)] * Target(spec).is_u85
    return [propagation, *heads, *[fold_pads] * (Profile.ETHOS in Target(spec).traits)]


def only_where_sound(sink: Callable[[Any, Node], bool]) -> Callable[[Any, Node], bool]:
    """Guards stock's sinking of equal transforms below an op, which graphs with dynamic shapes still use."""

    @functools.wraps(sink)
    def guarded(fusion: Any, node: Node) -> bool:
        listed = node.args[0] if node.args and isinstance(node.args[0], list | tuple) else ()
        viewed = [view.all_input_nodes[0].meta.get("val") for view in node.all_input_nodes if view.target == VIEW]
        shapes = {str(value.shape) for value in viewed if isinstance(value, torch.Tensor)}
        is_unsound = len(set(listed)) < len(listed) if listed else len(shapes) > 1
        return not is_unsound and sink(fusion, node)

    return guarded
