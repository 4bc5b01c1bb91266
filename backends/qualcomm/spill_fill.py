"""Lets the delegates of a model that was cut for its size share one spill-fill buffer, since they run in turn."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils.utils import update_spill_fill_size
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

from etnpu._compat.private.exir import set_compile_specs
from etnpu.backends.qualcomm.utils.target import HTP
from etnpu.exir.backend.apart import apart
from etnpu.exir.options import Options


def share_spill_fill(program: ExportedProgram, options: Options) -> None:
    lowered = (each for each in get_lowered_backend_modules(program.graph_module) if each.backend_id == "QnnBackend")
    given = {each: flatbuffer_to_option(each.compile_specs[0].value) for each in lowered}
    given = {each: own for each, own in given.items() if _is_plain_htp(own)}
    if len(given) < 2 or sum(len(each.processed_bytes) for each in given) <= options.max_delegate_bytes:
        return
    # ExecuTorch's helper measures any delegate, but edits only the last one that it is given.
    size = apart(lambda: update_spill_fill_size(list(given)))
    for delegate, own in given.items() if size else ():
        own.backend_options.htp_options.use_multi_contexts, own.backend_options.htp_options.max_sf_buf_size = True, size
        first, *others = delegate.compile_specs
        set_compile_specs(delegate, [CompileSpec(first.key, option_to_flatbuffer(own)), *others])


def _is_plain_htp(given: Any) -> bool:
    return not (given.target_options or given.online_prepare) and given.backend_options.backend_type == HTP
