"""The passes that Arm shares with Qualcomm, on ATen ops: before the quantizer, and again before decomposition."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu._compat.private.torch import renaming_outputs
from etnpu.backends.arm._passes.ops import rules_for
from etnpu.backends.arm.utils.target import Profile, Target
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.folding.fold_constants import FoldConstants
from etnpu.backends.transforms.folding.lift_folded_constants import lift_folded_constants
from etnpu.backends.transforms.folding.unpack_checkpoint import UnpackCheckpoint
from etnpu.backends.transforms.ranges.angles import ReduceAngles
from etnpu.backends.transforms.ranges.wide_integers import PinWideIntegers
from etnpu.backends.transforms.regions import inline_regions
from etnpu.backends.transforms.rewrite.driver import apply_rules
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.strided.functionalize import Functionalize
from etnpu.backends.transforms.strided_plan import Limits
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.graph.aliases import stored_values
from etnpu.exir.graph.copies import copy_without_weights
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.stored import lift_constants

_U55_LIMITS = Limits(small_table=0)  # It has no gather.


def rewrite_aten(module: GraphModule, target: Target, program: ExportedProgram | None = None) -> None:
    """Edits the graph of `program` in place, or without one, a graph that is about to be quantized."""
    rules = rules_for(target, Stage.EXPORT if program else Stage.ANNOTATION)
    reserve_node_names(module)
    inline_regions(module)
    UnpackCheckpoint(program).call(module)
    if program:
        Functionalize(rules.names).call(module)
    else:
        _drop_batch_counters(module)
        Functionalize().call(module)
        Functionalize(lambda _: True).call(module)  # Stock folds an integer tensor as if nothing wrote to it.
    PinWideIntegers(program).call(module)
    if program is None:  # In floats, its angles keep fp32's 24 bits.
        ReduceAngles().call(module)
    DecomposeAsStrided(program, _U55_LIMITS if Profile.U55 in target.traits else None).call(module)
    FoldConstants(program, target).call(module)  # A rule would turn one constant op into several.
    if apply_rules(module, rules, stored_values(module, program)):
        FoldConstants(program, target).call(module)
    module.recompile()


def rewritten_program(program: ExportedProgram, target: Target) -> ExportedProgram:
    """Always a copy, since the partitioner's own passes before decomposition edit the program that they get."""
    program = copy_without_weights(program)
    with renaming_outputs(program):
        rewrite_aten(program.graph_module, target, program)
        lift_folded_constants(program)
        return lift_constants(program)


def _drop_batch_counters(module: GraphModule) -> None:
    """Nothing reads the count that a batch norm in training keeps, and with it that norm is not folded."""
    for counter in module.graph.find_nodes(op="get_attr"):
        if str(counter.target).endswith("num_batches_tracked") and all(
            is_op(user, torch.ops.aten.add_) and not user.users for user in counter.users
        ):
            for node in (*counter.users, counter):
                module.graph.erase_node(node)
