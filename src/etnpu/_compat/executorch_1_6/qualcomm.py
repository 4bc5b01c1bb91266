"""Every attribute of ExecuTorch's Qualcomm backend that `etnpu.install()` changes."""

from functools import partial

from etnpu._compat.seam import EntrySeam, Seam, Undo, becomes
from etnpu._range.examples import fitting_examples
from etnpu.backends.qualcomm import compile_failures
from etnpu.backends.qualcomm._passes import build_rules as by_rules, pass_manager
from etnpu.backends.qualcomm._passes.ops import RULES as RULES
from etnpu.backends.qualcomm.builders import (
    op_copy,
    op_grid_sample,
    op_index_put,
    op_transpose,
    static_tensors,
    unread_inputs,
)
from etnpu.backends.qualcomm.builders.op_scatter_elements import ScatterElements
from etnpu.backends.qualcomm.partition import estimate, search
from etnpu.backends.qualcomm.quantizer import quantizer, shared_encoding
from etnpu.backends.qualcomm.utils import sdk
from etnpu.backends.qualcomm.utils.speed import decoding_once
from etnpu.exir.graph.stored import lift_constants

_QNN = "executorch.backends.qualcomm"
_PARTITIONER = f"{_QNN}.partition.qnn_partitioner:QnnPartitioner"
_QUANTIZER = f"{_QNN}.quantizer.quantizer:QnnQuantizer"
_ANNOTATORS = f"{_QNN}.quantizer.annotators.htp_rules:_RULES"
_MANAGERS = f"{_QNN}._passes.qnn_pass_manager"
_BUILDERS = f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict"
_BACKEND = f"{_QNN}.qnn_preprocess:QnnBackend"

SEAMS: list[Seam] = [
    # The SDK and the partitioner
    Seam(f"{_QNN}.utils.qnn_sdk_setup:_setup_qnn_sdk_locked", becomes(sdk.ensure_sdk)),
    Seam(f"{_QNN}.serialization.qc_schema_serialize:_convert_to_object", decoding_once),
    Seam(f"{_PARTITIONER}.partition", becomes(search.partition)),
    Seam(f"{_PARTITIONER}.ops_to_not_decompose", estimate.with_estimate),
    # The quantizer
    Seam(f"{_QUANTIZER}.add_discard_ops", quantizer.discarding_any_op),
    Seam(f"{_QUANTIZER}.transform_for_annotation", quantizer.deciding_treatments),
    Seam(f"{_QUANTIZER}.annotate", quantizer.following_treatments),
    *(EntrySeam(_ANNOTATORS, extend, op) for op, extend in shared_encoding.RULES.items()),
    # The passes
    Seam(f"{_MANAGERS}:_get_backend_pass_manager_map", pass_manager.with_our_managers),
    Seam(f"{_MANAGERS}:lift_constant_tensor_pass", becomes(lift_constants)),
    Seam(f"{_QNN}.utils.utils:get_qnn_pass_manager_cls", pass_manager.on_copies),
    Seam(
        f"{_MANAGERS}:QnnPassManager.transform_for_export_pipeline", partial(fitting_examples, pass_manager.is_for_htp)
    ),
    # Builders
    *(EntrySeam(_BUILDERS, becomes(ScatterElements), op) for op in ScatterElements.target),
    EntrySeam(_BUILDERS, op_copy.declaring_outputs, "aten.copy.default"),
    EntrySeam(_BUILDERS, op_grid_sample.taking_plain_grid, "aten.grid_sampler_2d.default"),
    EntrySeam(_BUILDERS, op_grid_sample.taking_plain_grid, "aten.grid_sampler_3d.default"),
    EntrySeam(_BUILDERS, op_index_put.keeping_data_encoding, "aten.index_put.default"),
    EntrySeam(_BUILDERS, op_transpose.eliding_identities, "aten.permute_copy.default"),
    *(EntrySeam(_BUILDERS, by_rules.trying_rules_first, op) for op in by_rules.ops_built_by_rules()),
    Seam(f"{_QNN}.builders.node_visitor:NodeVisitor.define_tensor", static_tensors.contiguous_and_in_range),
    # Compiling
    Seam(f"{_QNN}.qnn_preprocess:_check_io_binding", unread_inputs.reading_every_input),
    Seam(f"{_BACKEND}._build_op_wrappers", unread_inputs.with_readers),
    Seam(f"{_BACKEND}._get_compile_func", compile_failures.outliving_crashes),
    Seam(f"{_BACKEND}._get_compile_func_fcb", compile_failures.outliving_crashes),
    Seam(f"{_BACKEND}.preprocess", compile_failures.for_its_target),
    Seam(f"{_BACKEND}.preprocess_multimethod", compile_failures.partition_by_partition),
]


RUNTIME = "executorch.extension.pybindings.portable_lib"  # Every way to run a .pte from Python imports this.


def for_the_runtime() -> Undo:
    """The runtime opens QNN's libraries by name. They cannot be unloaded."""
    sdk.load_for_the_runtime()
    return lambda: None
