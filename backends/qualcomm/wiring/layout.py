from executorch.backends.qualcomm import _passes as stock

from etnpu.backends.qualcomm._passes.choose_layouts import ChooseLayouts, noting_tensor_dump, without_order_blind
from etnpu.backends.qualcomm._passes.pass_list import Edit, replace
from etnpu.backends.qualcomm.builders.op_grid_sample import taking_plain_grid
from etnpu.backends.qualcomm.builders.op_transpose import eliding_identities
from etnpu.backends.qualcomm.builders.static_tensors import in_memory_order
from etnpu.exir.seam import EntrySeam, Seam

_QNN = "executorch.backends.qualcomm"
_BUILDERS = f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict"

ANNOTATION: list[Edit] = []
EXPORT: list[Edit] = []
PREPROCESS: list[Edit] = [replace(stock.LayoutTransform, ChooseLayouts), replace(stock.FuseConsecutiveTranspose)]
BUILDERS: list[type] = []
SEAMS: list[Seam] = [
    Seam(f"{_QNN}.qnn_preprocess:QnnBackend._build_op_wrappers", noting_tensor_dump),
    Seam(f"{_QNN}.builders.node_visitor:NodeVisitor.define_tensor", in_memory_order),
    Seam(f"{_QNN}._passes:LayoutTransform.layout_agnostic_ops", without_order_blind),
    EntrySeam(_BUILDERS, eliding_identities, "aten.permute_copy.default"),
    EntrySeam(_BUILDERS, taking_plain_grid, "aten.grid_sampler_2d.default"),
    EntrySeam(_BUILDERS, taking_plain_grid, "aten.grid_sampler_3d.default"),
]
