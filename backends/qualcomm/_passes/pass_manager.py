"""The pass managers that ExecuTorch gets in place of its own. They run the order in `pass_order.py`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.constants import QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY
from torch.export import ExportedProgram
from torch.fx import GraphModule

from etnpu._compat.private.exir import transform_program
from etnpu._compat.private.qualcomm import QnnPassManager
from etnpu.backends.qualcomm._passes import pass_order
from etnpu.backends.qualcomm._passes.rule_passes import with_hidden_forms
from etnpu.backends.qualcomm.utils.speed import QNN_SPEEDUPS
from etnpu.backends.qualcomm.utils.target import HTP, Target
from etnpu.backends.transforms.utils import reserve_node_names
from etnpu.exir.backend.blame import is_our_bug
from etnpu.exir.graph.copies import copy_without_weights, rename_shadowing_arguments
from etnpu.exir.graph.stored import lift_constants
from etnpu.exir.speed.scope import sped_up

_PREPARED = "etnpu_qnn_export_passes_ran"


def is_prepared(program: ExportedProgram) -> bool:
    """Whether the export passes have run on it."""
    return bool(program.graph_module.meta.get(_PREPARED))


def woven(chosen: Sequence[type], page: Sequence[type]) -> list[type]:
    """The `chosen` passes of ExecuTorch and of the user, in their order, with ours from `page` among them."""
    before: dict[type | None, list[type]] = {}
    waiting: list[type] = []
    for step in page:
        if step.__module__.startswith("etnpu."):
            waiting.append(step)
        elif anchor := next((each for each in chosen if issubclass(each, step)), None):
            # What opens the page comes before a user's passes too.
            before.setdefault(anchor if before or step is page[0] or not waiting else chosen[0], []).extend(waiting)
            waiting = []
    return [*(step for each in chosen for step in (*before.pop(each, ()), each)), *waiting]


class PassManager(QnnPassManager):
    """Goes before one of ExecuTorch's managers in a subclass of both."""

    backend: ClassVar[QnnExecuTorchBackendType]

    @classmethod
    def get_annotation_passes(cls, convert_linear_to_conv2d: bool = False) -> list[type]:
        chosen = super().get_annotation_passes(convert_linear_to_conv2d)
        return chosen and cls._in_effect(chosen, pass_order.ANNOTATION)  # GPU has no quantizer.

    @classmethod
    def get_export_passes(cls) -> list[type]:
        return cls._in_effect(super().get_export_passes(), pass_order.EXPORT)

    @classmethod
    def get_preprocess_passes(cls, use_mha2sha: bool = False) -> list[type]:
        done = pass_order.DONE_IN_HTP_DELEGATES if cls.backend == HTP else ()
        chosen = [each for each in super().get_preprocess_passes(use_mha2sha) if each not in done]
        return cls._in_effect(chosen, pass_order.PREPROCESS)

    @sped_up(QNN_SPEEDUPS)
    def get_to_edge_transform_passes(
        self,
        exported_program: ExportedProgram,
        passes_job: Any = None,
        dep_table: Any = None,
        compiler_specs: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> list[Any]:
        job = self.get_capture_program_passes() if passes_job is None else passes_job
        made = super().get_to_edge_transform_passes(exported_program, job, dep_table, compiler_specs, *args, **kwargs)
        instances = {type(each): each for each in made}
        target = Target.of(compiler_specs) if compiler_specs else Target(self.backend)
        self.passes = []
        for step in woven(list(instances), self._page(pass_order.EDGE)):
            runs = self._stand_in(step)
            if runs is step and step in instances:
                self.passes.append(instances[step])
            elif runs:
                given = job.get(step, {}).get(QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY, {})
                self.passes.append(_made(runs, {**given, "edge_program": exported_program, "target": target}))
        return self.passes

    @sped_up(QNN_SPEEDUPS)
    def transform_for_annotation_pipeline(self, graph_module: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        self._target = Target.attached_to(graph_module, self.backend)
        return super().transform_for_annotation_pipeline(graph_module, *args, **kwargs)

    @sped_up(QNN_SPEEDUPS)
    def transform_for_export_pipeline(self, exported_program: ExportedProgram) -> ExportedProgram:
        self._target = Target(self.backend)
        rename_shadowing_arguments(exported_program)
        program = super().transform_for_export_pipeline(exported_program)
        program.graph_module.meta[_PREPARED] = True
        return program

    @sped_up(QNN_SPEEDUPS)
    def transform_for_to_edge_pipeline(
        self,
        exported_program: ExportedProgram,
        passes_job: Any = None,
        dep_table: Any = None,
        convert_linear_to_conv2d: bool = False,
    ) -> ExportedProgram:
        """Edits the program in place. Stock's drops each graph that a pass retraces, and the new types with it."""
        passes = self.get_to_edge_transform_passes(
            exported_program, passes_job, dep_table, convert_linear_to_conv2d=convert_linear_to_conv2d
        )
        vars(exported_program).update(vars(lift_constants(transform_program(exported_program, *passes))))
        return exported_program

    def transform_for_preprocess_pipeline(self, exported_program: ExportedProgram, use_mha2sha: bool = False) -> Any:
        self._target = Target.attached_to(exported_program.graph_module, self.backend)
        return super().transform_for_preprocess_pipeline(exported_program, use_mha2sha)

    def _instantiate_passes(self, pass_classes: Sequence[type], **given: Any) -> None:
        super()._instantiate_passes(pass_classes, target=self._target, is_trained=self._target.is_trained, **given)

    def _transform(self, graph_module: GraphModule) -> GraphModule:
        reserve_node_names(graph_module)
        try:
            return self(graph_module).graph_module
        except Exception as error:
            # torch hides whatever a pass raises behind a bare `Exception`.
            cause = error.__cause__
            if type(error) is Exception and cause and (isinstance(cause, ValueError) or is_our_bug(error)):
                raise cause from cause.__cause__
            raise

    @classmethod
    def _page(cls, page: Sequence[type]) -> list[type]:
        return [step for step in page if cls.backend == HTP or step not in pass_order.FOR_HTP_ONLY]

    @classmethod
    def _in_effect(cls, chosen: Sequence[type], page: Sequence[type]) -> list[type]:
        return list(filter(None, map(cls._stand_in, woven(chosen, cls._page(page)))))

    @staticmethod
    def _stand_in(step: type) -> type | None:
        runs = pass_order.REPLACED.get(step, step)
        return runs and with_hidden_forms(runs)


def _made(pass_class: type, available: dict[str, Any]) -> Any:
    wanted = inspect.signature(pass_class).parameters
    return pass_class(**{name: value for name, value in available.items() if name in wanted})


def with_our_managers(stock: Callable[[], dict[Any, type]]) -> Callable[[], dict[Any, type]]:
    """Extends `_get_backend_pass_manager_map`."""

    @functools.cache
    def managers() -> dict[Any, type]:
        return {kind: type(each.__name__, (PassManager, each), {"backend": kind}) for kind, each in stock().items()}

    return managers


def on_copies(get_manager: Callable[..., Any]) -> Callable[..., type]:
    """Extends the lookup in `to_edge_transform_and_lower_to_qnn`, which would edit its caller's program."""
    return functools.wraps(get_manager)(lambda *args, **kwargs: _copying(get_manager(*args, **kwargs)))


@functools.cache
def _copying(manager: Any) -> type:
    class Copying(manager):
        _original = _copy = None

        @sped_up(QNN_SPEEDUPS)
        def transform_for_export_pipeline(self, exported_program: ExportedProgram) -> ExportedProgram:
            self._original, self._copy = exported_program, copy_without_weights(exported_program)
            return super().transform_for_export_pipeline(self._copy)

        def get_to_edge_transform_passes(self, exported_program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
            program = self._copy if exported_program is self._original else exported_program
            return super().get_to_edge_transform_passes(program, *args, **kwargs)

    return Copying


def is_for_htp(manager: Any) -> bool:
    return getattr(manager, "backend", None) == HTP
