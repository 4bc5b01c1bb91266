"""ExecuTorch's own options for QNN, under `install()`."""

import gc
import warnings
import weakref

import pytest
import torch
from executorch import exir
from executorch.backends.qualcomm._passes import FoldQDQ, ResolveDebugHandle, TagQuantIO
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.backends.qualcomm.utils.constants import QCOM_PASS_ACTIVATE_KEY, QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY
from executorch.extension.llm.custom_ops import model_sharding
from torch import nn

import etnpu
from etnpu.backends.qualcomm.tests.harness import lower, quantize, specs
from etnpu.exir.tests.toy import Fn, Net

pytestmark = pytest.mark.usefixtures("installed")
CUT = {"llama.fallback.default"}


def lower_with(model, inputs, **options):
    chosen = qnn.generate_qnn_executorch_compiler_spec(
        QcomChipset.SM8650, qnn.generate_htp_compiler_spec(True), **options
    )
    return qnn.to_edge_transform_and_lower_to_qnn(model, inputs, chosen)


def test_online_prepare_gives_a_program_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # QNN leaves a file there.
    model, x = nn.Conv2d(4, 4, 3).eval(), (torch.randn(1, 4, 8, 8),)
    assert etnpu.verify(lower_with(model, x, online_prepare=True), model, x)


def test_the_saver_records_the_calls_to_qnn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="Record all"):  # ExecuTorch ends the process once it has recorded.
        lower_with(nn.Linear(4, 4), (torch.randn(1, 4),), saver=True)
    assert "FullyConnected" in next(tmp_path.rglob("saver_output.c")).read_text()


def test_shards_keep_their_layers_even_where_hoisting_would_move_fewer_bytes():
    def forward(self, x, memory):
        for layer in self.layers:
            x = layer(x, memory)
        return x

    layers = [Net(lambda m, x, memory: m.q(x) * m.kv(memory), q=nn.Linear(4, 4), kv=nn.Linear(64, 4)) for _ in range(4)]
    manager = get_qnn_pass_manager_cls()
    job, order = manager.get_capture_program_passes(), manager.get_passes_dependency_for_capture_program()
    split, job[split] = model_sharding.get_split_graph_pass(4, shares=2)
    order[split], order[ResolveDebugHandle] = [FoldQDQ], [each for each in job if each is not ResolveDebugHandle]
    model, inputs = Net(forward, layers=nn.ModuleList(layers)), (torch.randn(2, 4), torch.randn(2, 64))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*llama.fallback")
        edge = lower(model, inputs, passes_job=job, dep_table=order, skip_node_op_set=CUT)
        lower(nn.ReLU(), inputs[:1], skip_node_op_set=CUT)
    assert [sum("linear" in op.op for op in each.ops) for each in etnpu.report(edge).delegates] == [4, 4]


@pytest.mark.slow
def test_a_lowering_keeps_no_weight_alive():
    model = nn.Linear(4, 4)
    weight = weakref.ref(model.weight)
    lower(model, (torch.randn(1, 4),)).to_executorch()
    del model
    gc.collect()
    assert weight() is None


def test_an_op_package_takes_its_custom_op():
    """The package stands for one of QNN's own ops, so that no library has to be built."""
    negate = torch.library.custom_op("etnpu_test::negate", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    negate.register_fake(torch.empty_like)
    package = qc_schema.QnnExecuTorchOpPackageInfo(
        op_package_name="qti.aisw",
        custom_op_name="etnpu_test.negate.default",
        qnn_op_type_name="ElementWiseNeg",
        target=qc_schema.QnnExecuTorchOpPackageTarget.HTP,
        platform=qc_schema.QnnExecuTorchOpPackagePlatform.AARCH64_ANDROID,
    )
    model, x = Fn(lambda x: negate(x.relu()) + x), (torch.randn(2, 4),)
    edge = lower_with(model, x, op_package_options=qc_schema.QnnExecuTorchOpPackageOptions([package]))
    assert etnpu.report(edge).fully_delegated and etnpu.verify(edge, model, x)


@torch.no_grad()
def test_the_steps_of_executorchs_llama_export_give_one_delegate_and_a_cache_of_codes():
    def forward(self, x, position):
        return self.cache.index_put_((position,), x.sigmoid()).amax(0) * self.table[position]

    model = Net(forward, cache=torch.zeros(4, 8), table=torch.linspace(1, 0.5, 4).outer(torch.ones(8)))
    inputs = torch.randn(1, 8), torch.tensor([1])
    later = inputs[0].flip(1) / 2, torch.tensor([2])
    program = torch.export.export(quantize(model, inputs, "16a16w"), inputs)
    edge = exir.to_edge(program, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True))
    manager = get_qnn_pass_manager_cls()
    job = manager.get_capture_program_passes()
    as_codes = lambda node: torch.uint16 if node.name == "b_cache" or "index_put" in node.name else None
    job[TagQuantIO].update(
        {QCOM_PASS_ACTIVATE_KEY: True, QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: {"get_quant_io_dtype_fn": as_codes}}
    )
    manager().transform_for_to_edge_pipeline(edge.exported_program(), job)
    edge = edge.to_backend(QnnPartitioner(specs("16a16w"), skip_mutable_buffer=True))
    assert etnpu.report(edge).fully_delegated
    serialized = edge.to_executorch(exir.ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))
    assert etnpu.verify(serialized, model, inputs, samples=[later], tolerance=0.01)
