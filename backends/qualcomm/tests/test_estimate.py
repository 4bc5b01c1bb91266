"""The filter of `ops_to_not_decompose`. Folding is off, or it would remove the constant-only linears."""

import pytest
import torch
from executorch import exir
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.partition.utils import filter_fn
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS
from torch import nn

import etnpu
from etnpu.backends.qualcomm.partition import estimate
from etnpu.backends.qualcomm.tests.harness import check, lower, specs
from etnpu.exir.tests.toy import Net, cpu_nodes, delegated_ops, delegates, param

LINEAR = "aten.linear.default"


@pytest.fixture(autouse=True)
def _installed_without_folding():
    with etnpu.installed(fold_constants=False):
        yield


def behind_bf16(m, x):
    return (m.fc(m.c).bfloat16() + x.bfloat16()).float().relu()


def behind_masked_select(m, x):
    return torch.masked_select(m.fc(m.c), x > 0.5).sum() + x


def directly_and_through_casts(m, x):
    c = m.fc(m.c)
    return (x + c) + c.bfloat16().float()


def feeds_a_cpu_split(m, x):
    c = m.fc(m.c)
    left, right = c.bfloat16().split(4, 1)
    return (x + c) + torch.cat([right.float(), left.float()], 1)


def input_reaches_only_the_cpu(m, x):
    return m.fc(m.c).bfloat16() + x.bfloat16()


def in_a_delegated_partition(m, x):
    return (m.fc(m.c) + x).relu()


def beside_a_masked_select(m, x):
    return m.fc(x + torch.masked_select(x, x > 0.5).sum()) + m.fc(m.c)


def behind_a_getitem(m, x):
    return m.fc(m.c).split(1)[0] + x


def model(f):
    return Net(f, fc=nn.Linear(8, 8), c=param(2, 8)), (torch.randint(8, (2, 8)) / 7,)


def kept_linears(program, **options):
    keep = QnnPartitioner(specs(), **options).ops_to_not_decompose(program)[1]
    return [keep(node) for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)]


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("f", "kept"),
    [
        (behind_bf16, [False]),
        (input_reaches_only_the_cpu, [False]),
        (behind_masked_select, [False]),
        (directly_and_through_casts, [True]),
        (feeds_a_cpu_split, [True]),
        (in_a_delegated_partition, [True]),
        (beside_a_masked_select, [True, True]),
        (behind_a_getitem, [True]),
    ],
)
def test_a_linear_is_kept_whole_exactly_when_it_is_delegated(f, kept, monkeypatch):
    assert kept_linears(torch.export.export(*model(f))) == kept
    monkeypatch.setattr("etnpu.exir.entry.entry_points.repair", lambda *_, **__: None)  # The estimate must be enough.
    edge = check(*model(f), tolerance=0.02, whole=False)
    assert delegated_ops(edge).count(LINEAR) == sum(kept)
    assert LINEAR not in [node.target.__name__ for node in cpu_nodes(edge)]


def test_a_delegated_constant_linear_keeps_its_encodings():
    edge = check(*model(in_a_delegated_partition), "8a8w", whole=True)
    (linear,) = (n for n in delegates(edge)[0].original_module.graph.nodes if LINEAR in str(n.target))
    stored = [dequantize.args[0] for dequantize in linear.all_input_nodes]
    assert all(QCOM_QUANT_ATTRS in node.meta for node in (linear, *stored))


def test_a_mutable_buffer_is_a_runtime_input():
    def f(m, x):
        y = m.fc(m.state)
        m.state.copy_(y)
        return y.bfloat16() + x.bfloat16()

    net = Net(f, fc=nn.Linear(8, 8).requires_grad_(False), state=torch.ones(2, 8))
    assert kept_linears(torch.export.export(net, (torch.rand(2, 8),)).run_decompositions({})) == [True]


def test_skip_sets_do_not_change_the_filter():
    program = torch.export.export(*model(in_a_delegated_partition))
    assert kept_linears(program, skip_node_op_set={"aten.add.Tensor", LINEAR}) == [True]


def test_one_more_skip_does_not_change_what_a_node_id_means():
    # Decomposed, the first linear would make the `aten_permute_copy_default` that the user's transpose is now.
    net = Net(lambda m, x: m.fc(x).t().tanh(), fc=nn.Linear(8, 3))
    for ops in (set(), {LINEAR}):
        edge = lower(net, (torch.rand(2, 8),), skip_node_id_set={"aten_permute_copy_default"}, skip_node_op_set=ops)
        (skipped,) = (node for node in cpu_nodes(edge) if node.name == "aten_permute_copy_default")
        assert skipped.meta["val"].shape == (3, 2)


def test_the_estimate_runs_once_and_only_when_the_filter_is_used(monkeypatch):
    searches = []
    search = estimate.find_runnable_partitions
    monkeypatch.setattr(estimate, "find_runnable_partitions", lambda *args: searches.append(args) or search(*args))
    lower(*model(beside_a_masked_select))
    assert len(searches) == 1


def test_the_edge_program_gets_the_plain_filter():
    edge = exir.to_edge(torch.export.export(*model(behind_bf16))).exported_program()
    assert QnnPartitioner(specs()).ops_to_not_decompose(edge)[1] is filter_fn


@pytest.mark.parametrize("backend", [QnnExecuTorchBackendType.kGpuBackend, QnnExecuTorchBackendType.kLpaiBackend])
def test_other_backends_get_the_plain_filter(backend):
    partitioner = QnnPartitioner(specs())
    partitioner.backend = backend
    assert partitioner.ops_to_not_decompose(torch.export.export(*model(behind_bf16)))[1] is filter_fn
