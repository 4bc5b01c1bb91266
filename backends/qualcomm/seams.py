"""Every attribute of ExecuTorch's Qualcomm backend that `etnpu.install()` changes."""

from collections.abc import Callable
from typing import Any

from etnpu.backends.qualcomm import sdk
from etnpu.backends.qualcomm._passes.pass_list import edited
from etnpu.backends.qualcomm.wiring import layout, models, scatter, speed, strided
from etnpu.exir.seam import EntrySeam, Seam

_QNN = "executorch.backends.qualcomm"
_HTP_PASSES = f"{_QNN}._passes.backends.htp.qnn_htp_pass_manager:QnnHtpPassManager"
_FEATURES: tuple[Any, ...] = (models, scatter, strided, layout, speed)


def _becomes(ours: Any) -> Callable[[Any], Any]:
    return lambda _stock: ours


SEAMS: list[Seam] = [
    Seam(f"{_QNN}.utils.qnn_sdk_setup:_setup_qnn_sdk_locked", sdk.with_packaged_sdk),
    Seam(f"{_HTP_PASSES}.get_annotation_passes", edited([e for f in _FEATURES for e in f.ANNOTATION])),
    Seam(f"{_HTP_PASSES}.get_export_passes", edited([e for f in _FEATURES for e in f.EXPORT])),
    Seam(f"{_HTP_PASSES}.get_preprocess_passes", edited([e for f in _FEATURES for e in f.PREPROCESS])),
    *(
        EntrySeam(f"{_QNN}.builders.node_visitor_manager:_node_visitor_dict", _becomes(builder), target)
        for f in _FEATURES
        for builder in f.BUILDERS
        for target in builder.target
    ),
    *(seam for f in _FEATURES for seam in f.SEAMS),
]
