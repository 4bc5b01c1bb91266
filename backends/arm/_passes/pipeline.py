"""Puts etnpu's passes among those of Arm's pass manager."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etnpu._compat.private.arm import stock
from etnpu.backends.arm._passes.copy_forwarded_inputs import copy_forwarded_inputs
from etnpu.backends.arm._passes.duplicate_dequantize import duplicate_dequantize
from etnpu.backends.arm._passes.folded_encodings import FuseDuplicateUsersPass, MatchArgDtypePass
from etnpu.backends.arm._passes.layout_pipeline import edit_pipeline
from etnpu.backends.arm._passes.ops import rules_for
from etnpu.backends.arm._passes.ops.int64_range import CastInt64BuffersToInt32Pass
from etnpu.backends.arm._passes.stored_scalars import UnsqueezeScalarPlaceholdersPass
from etnpu.backends.arm._passes.unfuse_activations import unfuse_activations
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.propagate_view_copy_permute_pass import has_symbolic_shapes
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.exir.graph.stored import Stored, lift_constants

Rewrite = Callable[[GraphModule], bool]

# For each of stock's passes, the rewrites that run just before it. Each edits in place and says whether it did.
_BEFORE: dict[type, list[Rewrite]] = {
    stock.FuseQuantizedActivationPass: [unfuse_activations],  # for a graph that no `EdgeProgramManager` prepared
    stock.EnsureUniqueOutputNodesPass: [copy_forwarded_inputs],
}
_REPLACED: dict[type, Callable[[Any], Any]] = {
    stock.CastInt64BuffersToInt32Pass: lambda old: CastInt64BuffersToInt32Pass(old.exported_program),
    stock.UnsqueezeScalarPlaceholdersPass: lambda old: UnsqueezeScalarPlaceholdersPass(old.exported_program),
    stock.FuseDuplicateUsersPass: lambda _old: FuseDuplicateUsersPass(),
    stock.MatchArgDtypePass: lambda _old: MatchArgDtypePass(),
}


def with_our_passes(transform: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends `ArmPassManager._transform`, by when users have inserted their passes beside stock's classes."""

    @functools.wraps(transform)
    def edited(manager: Any, program: ExportedProgram, module: GraphModule) -> GraphModule:
        manager.passes = [ours for each in manager.passes for ours in _in_place_of(each)]
        if any(type(each) is stock.PropagateViewCopyPermuteUpPass for each in manager.passes):
            manager.passes = edit_pipeline(manager.passes, manager.tosa_spec, program, has_symbolic_shapes(module))
            if apply_rules(module, rules_for(Target(manager.tosa_spec), Stage.DELEGATE), Stored(module, program)):
                duplicate_dequantize(module.graph)
                lift_constants(program)
        return transform(manager, program, module)

    return edited


def _in_place_of(stock_pass: Any) -> Iterator[Any]:
    yield from map(_as_pass, _BEFORE.get(type(stock_pass), ()))
    if type(stock_pass) in _REPLACED:
        yield _REPLACED[type(stock_pass)](stock_pass)
    else:
        yield stock_pass


def _as_pass(rewrite: Rewrite) -> Callable[[GraphModule], PassResult]:
    return functools.wraps(rewrite)(lambda module: PassResult(module, rewrite(module)))
