"""The private names of ExecuTorch's Arm backend."""

from executorch.backends.arm import _passes as stock
from executorch.backends.arm._passes.arm_pass_utils import create_node
from executorch.backends.arm._passes.fold_qdq_with_annotated_qparams_pass import FoldAndAnnotateQParamsPass
from executorch.backends.arm.quantizer.arm_quantizer_utils import _mark_node_as_quantized as mark_node_as_quantized
