"""Runs the registry's rules without ExecuTorch's passes or a compiler."""

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from etnpu.backends.qualcomm._passes.rule_passes import AnnotationRules, EdgeRules, ExportRules
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.strided.functionalize import Functionalize
from etnpu.exir.graph.stored import lift_constants

BEFORE_QUANTIZING = Functionalize(), DecomposeAsStrided(), AnnotationRules()
BEFORE_LOWERING = Functionalize(bool), DecomposeAsStrided(), ExportRules()


def after_edge_rules(module, inputs, rules=None):
    program = torch.export.export(module, inputs)
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False)).exported_program()
    (rules or EdgeRules(edge))(edge.graph_module)
    return lift_constants(edge).module(check_guards=False)
