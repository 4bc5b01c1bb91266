import pytest
import torch
from executorch.exir.dialects._ops import ops as edge_ops
from torch import nn

from etnpu.backends.qualcomm.tests.harness import lower
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, cpu_nodes, cpu_ops

pytestmark = pytest.mark.usefixtures("installed")


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), (torch.randn(2, 8),)


@pytest.mark.one_in(3)
@pytest.mark.filterwarnings("error:skip_node")
@pytest.mark.parametrize(
    "op", ["aten.tanh.default", torch.ops.aten.tanh.default, torch.ops.aten.tanh, edge_ops.edge.aten.tanh.default]
)
def test_an_op_is_skipped_by_name_or_by_object(op):
    assert cpu_ops(lower(*mlp(), skip_node_op_set={op})) == ["aten.tanh.default"]


@pytest.mark.parametrize(
    ("argument", "entry", "nearest"),
    [("skip_node_op_set", "linear", "aten.linear.default"), ("skip_node_id_set", "tanh_1", "aten_tanh_default")],
)
def test_an_entry_that_matches_nothing_gets_the_nearest_names(argument, entry, nearest):
    with pytest.warns(UserWarning, match=f"{argument} has '{entry}'.*nearest names are: {nearest}"):
        assert cpu_ops(lower(*mlp(), **{argument: {entry}})) == []


@pytest.mark.parametrize(
    ("f", "options", "cause", "detail"),
    [
        (lambda x: x.bfloat16().tanh(), {}, Cause.DTYPE, "bfloat16"),
        (lambda x: x[x > 0].tanh(), {}, Cause.SHAPE, "depends on the data"),
        (lambda x: x.tanh(), {"skip_node_id_set": {"aten_tanh_default"}}, Cause.SKIPPED, "aten_tanh_default"),
    ],
)
def test_every_cpu_op_has_a_reason(f, options, cause, detail):
    reasons = {n.target.__name__: cpu_reason(n) for n in cpu_nodes(lower(Fn(f), (torch.randn(8),), **options))}
    assert all(reasons.values())
    assert reasons["aten.tanh.default"].cause == cause and detail in reasons["aten.tanh.default"].detail
