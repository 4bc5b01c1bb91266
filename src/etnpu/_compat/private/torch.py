"""The private names of torch."""

from contextlib import AbstractContextManager
from typing import Any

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
    _get_decomp_for_cia as composite_kernel_of,
    _special_op_to_preserve_cia as special_op_to_preserve_cia,
)
from torch._export.verifier import TrainingIRVerifier
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._functorch._aot_autograd.schemas import GraphSignature
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.effects import has_effects
from torch._higher_order_ops.utils import autograd_not_implemented
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export import exported_program
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.export.exported_program import (
    _AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE as AUTOGRAD_KEYS,
    _BACKEND_KEYS_TO_OVERRIDE as BACKEND_KEYS,
)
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

from etnpu._compat.private.access import getter, method, setter


def renaming_outputs(program: Any) -> AbstractContextManager[None]:
    """For a block, the program's signature follows each output that is replaced."""
    return program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook())


def override_composite_implicit_decomp(rules: Any) -> AbstractContextManager[None]:
    """Looked up in each call, since a speed-up extends it."""
    return exported_program._override_composite_implicit_decomp(rules)


names_in_use = getter("_graph_namespace._used_names")
call_with_key = method("_op_dk")
schema_of = getter("_schema")
overload_name = getter("_overloadname")
can_decompose = method("_can_decompose")
is_erased = getter("_erased")
times_written = getter("_version")
set_state_dict = setter("_state_dict")
set_constants = setter("_constants")
rename = method("_rename")
set_graph_module = setter("_graph_module")
set_signature = setter("_graph_signature")
set_call_graph = setter("_module_call_graph")
has_symbolic_sizes = getter("_has_symbolic_sizes_strides")
set_out_spec = setter("_out_spec")
codegen_of = getter("_codegen")
set_in_spec = setter("_in_spec")
recompile_submodules = method("_recompile_submodules")
storage_id = getter("_cdata")
target_name = method("_target_to_str")
buffers_of = getter("_buffers")
root_of = getter("_root")
