"""Every attribute of torch and ExecuTorch that a speed-up changes, for the length of one lowering call.

Each function lists the seams of the speed-up of its name, with fresh caches.
"""

from functools import cache, partial
from typing import Any

from executorch.exir import pass_base
from torch._export import pass_base as torch_pass_base

from etnpu._compat.seam import EntrySeam, ScopedSeams, Seam, becomes
from etnpu.backends.qualcomm.utils.speed import copy_for_preprocess
from etnpu.exir.speed import (
    carving,
    decomposition,
    delegate_insertion,
    fake_calls,
    functionalization,
    idle_passes,
    lookups,
    op_registry,
    retrace,
    unlifting,
)
from etnpu.exir.speed.attribute_names import ResumedNames
from etnpu.exir.speed.collector import collecting_new_objects
from etnpu.exir.speed.deferred_code import deferring
from etnpu.exir.speed.gate import Gate
from etnpu.exir.speed.signature_cache import Tables

_AVAILABLE = "etnpu.exir.speed.scope:AVAILABLE"
_API = "executorch.exir.backend.backend_api"
_EXIR = "executorch.exir.program._program"
_PASSES = "executorch.exir.passes"
_QNN = "executorch.backends.qualcomm"
_PROGRAM = "torch.export.exported_program"
_SIGNATURE = "torch.export.graph_signature"
_INPUT_TABLES = (
    "parameters",
    "buffers",
    "non_persistent_buffers",
    "lifted_tensor_constants",
    "inputs_to_parameters",
    "inputs_to_buffers",
    "inputs_to_lifted_tensor_constants",
)
_NAMING_PASSES = ("lift_constant_scalar_operands", "canonicalize_conv", "convert_linear_to_conv2d")


def deferred_code() -> list[Seam]:
    return [Seam("torch.fx:GraphModule.recompile", deferring)]


def signature_cache() -> list[Seam]:
    tables = Tables()
    fields = {**dict.fromkeys(_INPUT_TABLES, "input_specs"), "buffers_to_mutate": "output_specs"}
    editable = ("InputSpec", "OutputSpec", "TensorArgument")
    return [
        *(Seam(f"{_SIGNATURE}:ExportGraphSignature.{name}", tables.cached(fields[name], name)) for name in fields),
        *(Seam(f"{_SIGNATURE}:{kind}.__setattr__", tables.watched) for kind in editable),
    ]


def one_registry_scan() -> list[Seam]:
    gate: Gate[list[Any]] = Gate()
    return [
        Seam("torch.export.decomp_utils:_collect_all_valid_cia_ops", partial(op_registry.listing_once, gate)),
        Seam(f"{_PROGRAM}:_collect_all_valid_cia_ops", partial(op_registry.listing_once, gate)),
        Seam("torch._export.utils:_materialize_cpp_cia_ops", gate.guard(op_registry.materialize_once)),
        Seam("torch._export.utils:_check_valid_to_preserve", cache),
    ]


def direct_unlifting() -> list[Seam]:
    gate: Gate[bool] = Gate()
    return [
        Seam(
            "torch.export._unlift:_unlift_exported_program_lifted_states", partial(unlifting.unless_unflattened, gate)
        ),
        Seam("torch.export._unlift:_assign_attr", gate.guard(unlifting.assign_along_the_path)),
    ]


def templated_decomposition() -> list[Seam]:
    return [
        Seam(f"{_PROGRAM}:_decompose_exported_program", decomposition.from_templates),
        Seam(f"{_PROGRAM}:_override_composite_implicit_decomp", op_registry.overriding_in_bulk),
    ]


def templated_functionalization() -> list[Seam]:
    gate: Gate[bool] = Gate()
    opening, export = partial(functionalization.while_decomposing, gate), functionalization.export_from_templates
    return [
        Seam(f"{_PROGRAM}:_decompose_and_get_gm_with_new_signature_constants", opening),
        Seam("torch.export._trace:_aot_export_joint_with_descriptors", gate.guard(export)),
    ]


def skipped_idle_passes() -> list[Seam]:
    return [
        Seam(f"{_EXIR}:_get_aten_to_edge_passes", idle_passes.listing_unless_idle),
        Seam(f"{_EXIR}:MemoryFormatOpsPass", idle_passes.making_unless_idle),
        Seam("torch.fx:Graph.eliminate_dead_code", idle_passes.unless_all_are_read),
    ]


def remembered_retrace() -> list[Seam]:
    remembering = retrace.Results().remembering
    return [
        Seam("executorch.exir.pass_base:_ExportPassBase._fx", remembering(pass_base.ProxyValue)),
        Seam("torch._export.pass_base:_ExportPassBaseDeprecatedDoNotUse._fx", remembering(torch_pass_base.ProxyValue)),
    ]


def remembered_fakes() -> list[Seam]:
    return [Seam("torch._subclasses.fake_tensor:FakeTensorMode.dispatch", fake_calls.remembering)]


def quick_lookups() -> list[Seam]:
    return [
        Seam(f"{_PASSES}.convert_constant_dim_order_pass:dim_order_from_stride", lookups.once_for_each_layout),
        Seam("executorch.exir.pass_manager:_get_updated_range_constraints", lookups.unless_without_symbols),
    ]


def local_carving() -> list[Seam]:
    gate: Gate[carving.Index] = Gate()
    carve = gate.guard(lambda _index, _stock, *args: carving.carve(*args))
    is_convex = gate.guard(lambda _index, _stock, nodes: carving.is_convex(nodes))
    return [
        Seam(f"{_API}:_create_partitions_in_graph_module", partial(carving.indexed, gate)),
        Seam(f"{_API}:_get_node_list_with_same_tag", gate.guard(carving.Index.nodes_with_tag)),
        Seam(f"{_API}:create_submodule_from_nodes", carve),
        Seam(f"{_API}:create_exported_program_from_submodule", gate.guard(carving.Index.create_program)),
        Seam("torch.fx.passes.utils.fuser_utils:validate_partition", is_convex),
    ]


def batched_insertion() -> list[Seam]:
    batches: Gate[delegate_insertion.Batch] = Gate()
    postponing: Gate[bool] = Gate()
    return [
        Seam(f"{_API}:lower_all_submodules_to_backend", partial(delegate_insertion.batched, batches, postponing)),
        Seam(f"{_API}:_insert_lowered_submodule", batches.guard(delegate_insertion.Batch.insert)),
        Seam(f"{_API}:_unsafe_adjust_original_program", postponing.guard(lambda *_: None)),
    ]


def shared_weights() -> list[Seam]:
    return [
        Seam(f"{_QNN}.qnn_preprocess:QnnBackend.copy_exported_program_for_preprocess", becomes(copy_for_preprocess))
    ]


def resumed_names() -> list[Seam]:
    namer = ResumedNames().namer
    importers = ["torch.ao.quantization.fx.prepare", *(f"{_QNN}._passes.{name}" for name in _NAMING_PASSES)]
    return [Seam(f"{importer}:get_new_attr_name_with_prefix", becomes(namer)) for importer in importers]


_FOR_ALL = (
    deferred_code,
    signature_cache,
    one_registry_scan,
    direct_unlifting,
    templated_decomposition,
    templated_functionalization,
    skipped_idle_passes,
    remembered_retrace,
    remembered_fakes,
    quick_lookups,
    local_carving,
    batched_insertion,
)
SEAMS: list[Seam] = [
    EntrySeam(_AVAILABLE, becomes(collecting_new_objects), "fewer_collections"),
    *(ScopedSeams.listed_by(_AVAILABLE, speedup) for speedup in _FOR_ALL),
]
QNN_SEAMS: list[Seam] = [ScopedSeams.listed_by(_AVAILABLE, speedup) for speedup in (shared_weights, resumed_names)]
