"""The private names of torch."""

from operator import attrgetter, methodcaller

from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _AutoDispatchBelowADInplaceOrView as AutoDispatchBelowADInplaceOrView,
    _DisablePythonDispatcher as DisablePythonDispatcher,
    _DisableTorchDispatch as DisableTorchDispatch,
    _dispatch_get_all_op_names as dispatch_get_all_op_names,
    _dispatch_has_kernel_for_dispatch_key as dispatch_has_kernel_for_dispatch_key,
    _ExcludeDispatchKeyGuard as ExcludeDispatchKeyGuard,
)
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import (
    _compiling_state_context as compiling_state_context,
    _detect_fake_mode_from_gm as detect_fake_mode_from_gm,
    _special_op_to_preserve_cia as special_op_to_preserve_cia,
)
from torch._export.verifier import TrainingIRVerifier
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._functorch._aot_autograd.schemas import GraphSignature
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.exported_program import _override_composite_implicit_decomp as override_composite_implicit_decomp
from torch.export.pt2_archive._package import load_pt2
from torch.fx._pytree import tree_flatten_spec
from torch.fx.graph import _PyTreeCodeGen as PyTreeCodeGen
from torch.fx.passes.shape_prop import _extract_tensor_metadata as extract_tensor_metadata
from torch.fx.proxy import _COPY_META_FIELDS as COPY_META_FIELDS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    TreeSpec,
    tree_is_leaf,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)

schema_of = attrgetter("_schema")
overload_name = attrgetter("_overloadname")
can_decompose = methodcaller("_can_decompose")
is_erased = attrgetter("_erased")
times_written = attrgetter("_version")
