"""What etnpu adds to `QnnQuantizer`'s three steps: choosing, rewriting and annotating."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from executorch.backends.qualcomm.serialization.qc_schema import HtpArch
from torch.fx import GraphModule

from etnpu._compat.private.qualcomm import (
    annotators_of,
    replace_infinities,
    set_annotators,
    set_quant_config,
    set_replace_infinities,
    strategies_of,
    trains_by_default,
)
from etnpu._compat.private.torch import OpOverload
from etnpu.backends.qualcomm.quantizer.audit import audit_annotations
from etnpu.backends.qualcomm.quantizer.caches import annotate_caches
from etnpu.backends.qualcomm.quantizer.treatment import Treatments
from etnpu.backends.qualcomm.utils.target import Target
from etnpu.backends.transforms.cpu.mend import refuse_what_cannot_run
from etnpu.backends.transforms.precision.mask_annotation import prepare_masks

_UNANNOTATED = types.SimpleNamespace(annotate_fn=lambda node, config: None)


def discarding_any_op(stock: Callable[..., None]) -> Callable[..., None]:
    """Extends `add_discard_ops`, which takes only the ops that are annotated whole."""

    @functools.wraps(stock)
    def add_discard_ops(quantizer: Any, ops: Sequence[Any]) -> None:
        ops = list(ops)
        others = {op for op in ops if isinstance(op, OpOverload) and op not in quantizer.supported_ops}
        stock(quantizer, [op for op in ops if op not in others])
        quantizer.etnpu_discarded_ops = others | getattr(quantizer, "etnpu_discarded_ops", set())

    return add_discard_ops


def deciding_treatments(stock: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends `transform_for_annotation`."""

    @functools.wraps(stock)
    def transform_for_annotation(quantizer: Any, model: GraphModule) -> GraphModule:
        refuse_what_cannot_run(model, Target().options)
        discarded = (quantizer.supported_ops - quantizer.quant_ops) | getattr(quantizer, "etnpu_discarded_ops", set())
        quantizer.etnpu_treatments = Treatments(quantizer, model, discarded)
        with Target(quantizer.backend, is_trained=_trains(quantizer)).attached(model):
            return stock(quantizer, model)

    return transform_for_annotation


def following_treatments(stock: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Extends `annotate`, which runs on a copy of the quantizer that has two of its steps changed."""

    @functools.wraps(stock)
    def annotate(quantizer: Any, model: GraphModule) -> GraphModule:
        def replace_inf(module: GraphModule) -> None:
            audit_annotations(module, is_v68=quantizer.soc_info.htp_info.htp_arch == HtpArch.V68)
            annotate_caches(module)
            prepare_masks(module)
            replace_infinities(quantizer, module)

        twin = copy.copy(quantizer)
        set_replace_infinities(twin, replace_inf)
        # A recipe chooses by module too, and so may choose an op that has no annotator.
        set_annotators(twin, collections.defaultdict(lambda: _UNANNOTATED, annotators_of(quantizer)))
        if (treatments := vars(quantizer).pop("etnpu_treatments", None)) is None:
            return stock(twin, model)
        set_quant_config(twin, functools.partial(treatments.config, quantizer))
        if quantizer.recipe:
            treatments.tell_recipe(quantizer.recipe, model)
        model = stock(twin, model)
        treatments.forget(model)
        return model

    return annotate


def _trains(quantizer: Any) -> bool:
    configs = [quantizer.default_quant_config, *(config for _, config in quantizer.submodule_qconfig_list)]
    recipe = quantizer.recipe
    if recipe is not None and (trains_by_default(recipe) or any(s.is_qat for s in strategies_of(recipe))):
        return True
    return any(config.is_qat for config in configs)
