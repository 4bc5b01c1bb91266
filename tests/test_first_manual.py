"""The imports and settings that the manual of 0.1.0 showed, used as it used them."""

import logging

import pytest
import torch
from executorch import exir
from torch import nn

from etnpu.backends.qualcomm.partition import search
from etnpu.backends.qualcomm.speed import QNN_SPEEDUPS
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.transforms.crossings import CROSSINGS
from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.propagate_view_copy_permute_pass import (
    PropagateViewCopyPermuteDownPass,
    PropagateViewCopyPermutePass,
    PropagateViewCopyPermuteUpPass,
)
from etnpu.backends.transforms.reduce_rank import ReduceRank
from etnpu.backends.transforms.strided_plan import Limits, plan_read, plan_write
from etnpu.exir.partition import find_partitions
from etnpu.exir.speed.scope import disabled
from etnpu.exir.tests.toy import Fn, delegates
from etnpu.exir.validation import validate_partitions


def test_the_partition_search():
    graph = torch.fx.symbolic_trace(lambda x: x.sin().cos().sin()).graph
    partitions = find_partitions(graph, lambda node: node.target == "sin", is_constant=None)
    assert [[node.name for node in nodes] for nodes in partitions] == [["sin"], ["sin_1"]]
    validate_partitions(graph, partitions)


@pytest.mark.parametrize(
    "layout_pass", [PropagateViewCopyPermutePass, PropagateViewCopyPermuteUpPass, PropagateViewCopyPermuteDownPass]
)
def test_the_layout_pass(layout_pass):
    program = exir.to_edge(torch.export.export(Fn(lambda x: x.t().sin().t()), (torch.randn(2, 3),))).exported_program()
    layout_pass(program)(program.graph_module)
    assert "permute" not in str(program.graph) and CROSSINGS


def test_the_strided_passes():
    model, x = Fn(lambda x: x.as_strided((2, 3), (3, 1), 1).view(2, 1, 1, 1, 3).sin().view(6)), torch.randn(8)
    module = torch.export.export(model, (x,)).module()
    DecomposeAsStrided(limits=Limits(max_rank=4))(module)
    ReduceRank(max_rank=4)(module)
    assert "as_strided" not in module.code and callable(plan_read) and callable(plan_write)
    assert max(n.meta["val"].dim() for n in module.graph.nodes if n.op == "call_function") <= 4
    torch.testing.assert_close(module(x), model(x))


def test_the_size_limit(installed, monkeypatch):
    monkeypatch.setattr(search, "MOST_HTP_OPS", 2)
    edge = harness.check(nn.Sequential(*(nn.Tanh() for _ in range(4))), (torch.randn(4),), whole=False)
    assert len(delegates(edge)) == 2


def test_turning_speedups_off_and_their_logger(installed, caplog):
    program = torch.export.export(Fn(lambda x: x.add_(1).sin()), (torch.randn(2),))
    with caplog.at_level(logging.DEBUG, "etnpu.exir.speed"):
        with disabled(*QNN_SPEEDUPS):
            exir.to_edge(program)
        assert "etnpu.exir.speed" not in caplog.text
        exir.to_edge(program)
    assert "etnpu.exir.speed" in caplog.text
