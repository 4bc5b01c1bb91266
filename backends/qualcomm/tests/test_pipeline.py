"""The pass manager's order, and what holds for every rule: in regions, for several SoCs, and under a user's choices."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm import _passes as stock
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.quantizer.quant_recipe import QuantGranularity, QuantRecipe
from executorch.backends.qualcomm.quantizer.quantizer import (
    ModuleQConfig,
    QnnQuantizer,
    QuantDtype,
    get_submodule_name_predicate,
)
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType as Backend
from executorch.backends.qualcomm.utils.constants import QCOM_PASS_ACTIVATE_KEY
from hypothesis import given, strategies as st
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from etnpu.backends.qualcomm._passes import pass_order
from etnpu.backends.qualcomm._passes.ops import rules_for
from etnpu.backends.qualcomm._passes.pass_manager import woven
from etnpu.backends.qualcomm.tests import harness
from etnpu.backends.qualcomm.tests.harness import check
from etnpu.backends.qualcomm.utils.target import Target, Trait
from etnpu.exir.graph.encoding import Encoding
from etnpu.exir.graph.kinds import is_quantize
from etnpu.exir.tests.toy import Fn, Net, assert_matches, delegates

pytestmark = pytest.mark.usefixtures("installed")
aten = torch.ops.aten


def is_ours(step):
    return step.__module__.startswith("etnpu.")


def names(passes):
    return [(each if isinstance(each, type) else type(each)).__name__ for each in passes]


def edge_passes(manager, **options):
    return manager().get_to_edge_transform_passes(torch.export.export(nn.ReLU(), (torch.ones(2),)), **options)


def test_the_page_is_the_order_that_runs():
    manager = get_qnn_pass_manager_cls()
    stages = {
        "ANNOTATION": manager.get_annotation_passes(),
        "EXPORT": manager.get_export_passes(),
        "EDGE": edge_passes(manager),
        "PREPROCESS": manager.get_preprocess_passes(),
    }
    for stage, passes in stages.items():
        page = getattr(pass_order, stage)
        on_the_page = iter(names(filter(None, (pass_order.REPLACED.get(step, step) for step in page))))
        assert all(name in on_the_page for name in names(passes)), stage
        assert set(names(filter(is_ours, page))) <= set(names(passes)), stage


@given(st.sets(st.sampled_from([step for step in pass_order.EDGE if not is_ours(step)])))
def test_whichever_of_stocks_passes_run_ours_keep_their_order(chosen):
    wanted = [step for step in pass_order.EDGE if step in chosen or is_ours(step)]
    assert woven([step for step in wanted if not is_ours(step)], pass_order.EDGE) == wanted


def test_turning_off_one_of_stocks_passes_leaves_our_rules_on():
    manager = get_qnn_pass_manager_cls()
    job = manager.get_capture_program_passes()
    for step in (stock.Remove0DTensor, stock.DecomposeAny, stock.CanonicalizeConv):
        job[step][QCOM_PASS_ACTIVATE_KEY] = False
    assert "DecomposeAny" not in names(edge_passes(manager, passes_job=job))
    f = lambda x: ((x * 3).long(), F.max_pool2d(x - 9, 3, 2, 1))
    check(Fn(f), (torch.arange(32.0).view(1, 2, 4, 4) / 4 + 0.1,), passes_job=job)


@pytest.mark.parametrize("backend", [Backend.kGpuBackend, Backend.kLpaiBackend])
def test_gpu_and_lpai_get_the_rules_about_soundness_and_none_about_htp(backend):
    program = torch.export.export(Fn(lambda i, x: (i < 1.5, x.erf())), (torch.arange(4), torch.randn(4)))
    program = get_qnn_pass_manager_cls(backend)().transform_for_export_pipeline(program)
    assert program.module()(torch.arange(4), torch.randn(4))[0].tolist() == [True, True, False, False]
    assert aten.erf.default in [node.target for node in program.graph.nodes]
    assert {rule.on for rule in rules_for(Target(backend)).rules} == {Trait.QNN}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("region", [lambda: torch.autocast("cpu", enabled=False), torch.enable_grad])
def test_rules_see_inside_a_region(region):
    def f(i, x):
        with region():
            return i < 1.5, x.erf()

    check(Fn(f), (torch.arange(4), torch.randn(2, 4)))


@pytest.mark.filterwarnings("ignore:Combining HTP")
@pytest.mark.parametrize("socs", ["SM8650 SM8350", "SM8350 SM8650"])
def test_a_compile_for_several_socs_has_the_quirks_of_each(socs):
    target = Target.of(harness.specs(socs=socs))
    assert [soc.name for soc in target.socs] == socs.split()
    assert {Trait.V68, Trait.AFTER_V68} <= target.traits


@pytest.mark.one_in(2)
@pytest.mark.parametrize("plain", [False, True])
def test_the_callers_program_is_left_alone(plain):
    program = torch.export.export(Fn(lambda x: x.erf().roll(1, 0) * 2), (torch.randn(4, 4),))
    before = str(program.graph), str(program.graph_signature), set(program.state_dict), set(program.constants)
    if plain:
        harness.exir.to_edge_transform_and_lower(program, partitioner=[harness.QnnPartitioner(harness.specs())])
    else:
        harness.qnn.to_edge_transform_and_lower_to_qnn(program, None, harness.specs())
    assert (str(program.graph), str(program.graph_signature), set(program.state_dict), set(program.constants)) == before


@torch.no_grad()
def quantized(model, x, choose):
    quantizer = QnnQuantizer(soc_model=harness.SOC)
    choose(quantizer)
    observed = prepare_pt2e(torch.export.export(copy.deepcopy(model).eval(), (x,)).module(), quantizer)
    observed(x)
    return convert_pt2e(observed)


def widths(module):
    return [Encoding.of(node).bits for node in module.graph.nodes if is_quantize(node)]


@pytest.mark.parametrize(
    "discard", [lambda q: q.add_discard_ops([aten.erf.default]), lambda q: q.add_discard_nodes(["erf"])]
)
def test_the_pieces_of_a_discarded_op_stay_in_float(discard):
    assert widths(quantized(Fn(torch.erf), torch.randn(4, 4), lambda q: None))
    assert widths(quantized(Fn(torch.erf), torch.randn(4, 4), discard)) == []


def test_discarding_an_op_spares_the_pieces_that_are_such_ops():
    model, x = Fn(torch.erf), torch.randn(4, 4)
    discarded = quantized(model, x, lambda q: q.add_discard_ops([aten.mul.Tensor, aten.tanh.default]))
    assert widths(discarded) == widths(quantized(model, x, lambda q: None))


def test_the_pieces_get_the_config_of_their_module():
    def widen(quantizer):
        quantizer.set_submodule_qconfig_list(
            [(get_submodule_name_predicate("act"), ModuleQConfig(QuantDtype.use_16a8w))]
        )

    assert set(widths(quantized(Net(lambda m, x: m.act(x), act=nn.Softplus()), torch.randn(4, 4), widen))) == {16}


def test_a_recipe_for_convolutions_spares_the_one_that_a_pool_becomes():
    recipe = QuantRecipe(
        QuantDtype.use_16a8w, False, act_observer=MinMaxObserver, granularity=QuantGranularity.PER_TENSOR
    )
    blocks = {"granularity": QuantGranularity.PER_BLOCK, "extra_kwargs": {"block_size": (1, 16, 1, 1)}}
    recipe.add_node_target({aten.conv2d.default}, QuantDtype.use_16a4w_block, False, MinMaxObserver, **blocks)
    model, x = nn.AvgPool2d(3, 2, ceil_mode=True), torch.randn(1, 32, 8, 8)
    assert_matches([quantized(model, x, lambda q: q.set_recipe(recipe))(x)], [model(x)], 0.01)


@pytest.mark.faults
@pytest.mark.parametrize("soc", [soc.name for soc in harness.QcomChipset if soc.value])
def test_the_target_knows_which_socs_have_fp16(soc):
    has_fp16 = bool(delegates(harness.lower(nn.Tanh(), (torch.randn(4),), socs=soc)))
    assert has_fp16 == (Trait.FP16 in Target.of(harness.specs(socs=soc)).traits)
