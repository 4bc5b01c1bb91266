"""The imports that the manual shows, used as it uses them."""

import pytest
import torch
from executorch import exir

from etnpu.backends.transforms.decompose_as_strided import DecomposeAsStrided
from etnpu.backends.transforms.propagate_view_copy_permute_pass import (
    PropagateViewCopyPermuteDownPass,
    PropagateViewCopyPermutePass,
    PropagateViewCopyPermuteUpPass,
)
from etnpu.backends.transforms.reduce_rank import ReduceRank
from etnpu.backends.transforms.strided_plan import Limits, plan_read, plan_write
from etnpu.exir.partition import find_partitions
from etnpu.exir.tests.toy import Fn
from etnpu.exir.validation import validate_partitions


def test_the_partition_search():
    graph = torch.fx.symbolic_trace(lambda x: x.sin().cos().sin()).graph
    partitions = find_partitions(graph, lambda node: node.target == "sin", is_constant=None)
    assert [[node.name for node in nodes] for nodes in partitions] == [["sin"], ["sin_1"]]
    validate_partitions(graph, partitions)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "layout_pass", [PropagateViewCopyPermutePass, PropagateViewCopyPermuteUpPass, PropagateViewCopyPermuteDownPass]
)
def test_the_layout_pass(layout_pass):
    program = exir.to_edge(torch.export.export(Fn(lambda x: x.t().sin().t()), (torch.randn(2, 3),))).exported_program()
    layout_pass(program)(program.graph_module)
    assert "permute" not in str(program.graph)


def test_the_strided_passes():
    model, x = Fn(lambda x: x.as_strided((2, 3), (3, 1), 1).view(2, 1, 1, 1, 3).sin().view(6)), torch.randn(8)
    module = torch.export.export(model, (x,)).module()
    DecomposeAsStrided(limits=Limits(max_rank=4))(module)
    ReduceRank(max_rank=4)(module)
    assert "as_strided" not in module.code and callable(plan_read) and callable(plan_write)
    assert max(n.meta["val"].dim() for n in module.graph.nodes if n.op == "call_function") <= 4
    torch.testing.assert_close(module(x), model(x))
