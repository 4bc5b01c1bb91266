"""What a compile is for: its backend, every one of its SoCs, the QNN version and the options."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any

from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema import HtpArch, QcomChipset, QnnExecuTorchBackendType
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from torch.fx import GraphModule

from etnpu._compat.private.qualcomm import SOC_INFO
from etnpu.backends.qualcomm.utils import sdk
from etnpu.exir import options as install_options
from etnpu.exir.backend.output import captured
from etnpu.exir.options import Options

HTP = QnnExecuTorchBackendType.kHtpBackend
TILE_SIDE = 8  # HTP stores an image in tiles of this many rows and columns.
_KEY = "etnpu_target"
_WITHOUT_FP16 = {"QCM6490", "SAR2230P", "SM7675", "SM8635", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P"}


class Trait(enum.Enum):
    """What a rule can be for. The values are the manual's words."""

    QNN = "every QNN backend"
    HTP = "HTP"
    FINAL_WEIGHTS = "HTP, unless the model is being trained"
    # The rest depend on the SoC, which is not known before the edge stage.
    V68 = "V68"
    BEFORE_V73 = "V68 and V69"
    AFTER_V68 = "V69 and later"
    FP16 = "SoCs with fp16"
    NO_FP16 = "SoCs without fp16"
    V68_OR_NO_FP16 = "V68, and SoCs without fp16"
    FLOAT32 = "SM8350, which computes floats in float32"
    ROUNDS_FLOATS = "every SoC but SM8350"


@dataclasses.dataclass(frozen=True)
class Target:
    """A graph may be compiled for several SoCs, and then has the quirks of them all."""

    backend: QnnExecuTorchBackendType = HTP
    socs: tuple[QcomChipset, ...] = ()  # Empty at the stages that ExecuTorch does not tell.
    qnn_version: str | None = None
    options: Options = dataclasses.field(default_factory=install_options.current)
    dumps_tensors: bool = False
    is_trained: bool = False
    splits_all_heads: bool = False

    @classmethod
    def of(cls, compile_specs: list[Any]) -> Target:
        given = flatbuffer_to_option(generate_qnn_executorch_option(compile_specs))
        compiled_for = given.target_options.targets if given.target_options else [given]
        sdk.ensure_sdk()
        sdk.warn_once_unless_measured(sdk.version())
        return cls(
            QnnExecuTorchBackendType(given.backend_options.backend_type),
            tuple(QcomChipset(each.soc_info.soc_model) for each in compiled_for),
            sdk.version(),
            dumps_tensors=given.dump_intermediate_outputs,
            splits_all_heads=given.use_mha2sha,
        )

    @functools.cached_property
    def traits(self) -> frozenset[Trait]:
        if self.backend != HTP:
            return frozenset({Trait.QNN})
        architectures = {SOC_INFO[soc].htp_info.htp_arch for soc in self.socs}
        lacks_fp16 = any(soc.name in _WITHOUT_FP16 for soc in self.socs)
        has = {
            Trait.FINAL_WEIGHTS: not self.is_trained,
            Trait.V68: HtpArch.V68 in architectures,
            Trait.BEFORE_V73: not architectures.isdisjoint({HtpArch.V68, HtpArch.V69}),
            Trait.AFTER_V68: architectures != {HtpArch.V68},
            Trait.FP16: not lacks_fp16,
            Trait.NO_FP16: lacks_fp16,
            Trait.V68_OR_NO_FP16: HtpArch.V68 in architectures or lacks_fp16,
            Trait.FLOAT32: set(self.socs) == {QcomChipset.SM8350},
            Trait.ROUNDS_FLOATS: set(self.socs) != {QcomChipset.SM8350},
        }
        return frozenset({Trait.QNN, Trait.HTP, *(trait for trait, holds in has.items() if holds)})

    @contextlib.contextmanager
    def attached(self, module: GraphModule) -> Iterator[None]:
        """For the pipelines and the builders that ExecuTorch hands nothing but a graph."""
        module.meta[_KEY] = self
        try:
            yield
        finally:
            module.meta.pop(_KEY, None)

    @classmethod
    def attached_to(cls, module: GraphModule, backend: QnnExecuTorchBackendType = HTP) -> Target:
        return module.meta.get(_KEY) or cls(backend)


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Surrounds a compile that only answers a question. It is not estimated, and the vendor's log of it is dropped."""
    with install_options.changed(estimate=False), captured():
        yield
