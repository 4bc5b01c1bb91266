"""Generated programs that failed for a reason which no one rule states, cut down."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import etnpu
from conformance.judge import RIGHT, Case, judge
from conformance.modes import MODES
from conformance.targets import TARGETS
from etnpu.backends.qualcomm.tests.harness import check, chips, lower, qnn, run, specs
from etnpu.exir.tests.toy import Fn, Net, assert_matches

pytestmark = pytest.mark.usefixtures("installed")


def state_gets_another_buffer(m, x):
    y = m.state * x
    m.state.copy_(m.table)
    return y


def old_state_is_returned(m, x):
    old = m.state.clone()
    m.state.add_(x)
    return old, old.view(-1)


def constant_is_unbound(m, x):
    return (m.table.abs() + 1).log().unbind(0)[0], x.tanh()


def written_tensor_is_made_from_another(m, x):
    y = x + 1
    y[0] = -3
    z = y * 2
    z[:, 1] = 4
    return z


def state_is_filled_first(m, x):
    m.state.fill_(1)
    return m.state.mul_(m.state.clone()) - torch.arange(3, dtype=torch.int32), x


def lookup_has_rank_5(m, x):
    return m.table.tanh().mul(x)[torch.tensor([1, 0, 0, 1]).view(2, 1, 2, 1)]


PROGRAMS = state_gets_another_buffer, old_state_is_returned, constant_is_unbound, written_tensor_is_made_from_another
PROGRAMS += state_is_filled_first, lookup_has_rank_5


@pytest.mark.one_in(3)
@pytest.mark.parametrize("f", PROGRAMS)
@torch.no_grad()
def test_it_is_right_over_three_calls(f):
    case = Case(Net(f, state=torch.randn(2, 3), table=torch.randn(2, 3)), [(torch.randn(2, 3),) for _ in range(3)])
    outcome, detail = judge(case, TARGETS["SM8650"], MODES["fp16"])
    assert outcome in RIGHT, detail


def test_the_parts_of_a_join_of_rank_5_are_converted():
    def f(x, y):
        wide = (x * 3).view(2, 4, 3, 4, 1)
        return torch.cat([wide, y], 3), wide.abs()

    check(Fn(f), (torch.randn(96), torch.randn(2, 4, 3, 4, 1)), "8a8w")


def test_a_quantized_sum_over_the_first_and_last_of_five_dims():
    check(Fn(lambda x: (x + 0.5).sum((0, 4), keepdim=True).abs()), (torch.randn(3, 1, 3, 2, 1),), "16a8w")


def test_a_part_that_is_joined_twice_is_converted():
    x = torch.randn(1, 3, 5, 1)
    x[:, :, -1].uniform_(0, 1)
    check(Fn(lambda x: torch.cat([(x * 2).unbind(-2)[-1]] * 2, 1)), (x,), "16a8w")


def test_writes_to_integers_and_masks_survive_quantization():
    def f(x, i):
        mask, whole = x > 0, i + 1
        mask[:, 0] = True
        whole[1:].fill_(7)
        other = i * 2
        other[:2].masked_fill_(mask[0], -5)
        return mask, whole, other

    check(Fn(f), (torch.tensor([[-1.0, 1], [-2, 2]]), torch.arange(4)), "16a8w", whole=False)


@torch.no_grad()
def test_quantizing_does_not_write_a_constant_to_state_early():
    def f(m, x):
        y = m.state * x
        m.state.copy_(m.table)
        return y

    case = Case(Net(f, state=torch.randn(2, 3), table=torch.randn(2, 3)), [(torch.randn(2, 3),) for _ in range(3)])
    outcome, detail = judge(case, TARGETS["SM8650"], MODES["16a8w"])
    assert outcome in RIGHT, detail


def test_the_parts_of_a_join_are_converted_after_a_scatter():
    def f(x, y, i):
        z = torch.stack([x, x], -1).scatter(1, i, y)
        return torch.stack([y, z], -1), z * 0

    check(Fn(f), (torch.randn(3) * 3, torch.randn(3, 2), torch.tensor([[0, 1], [1, 0], [0, 1]])), "8a8w")


def test_a_constant_bound_for_each_element():
    def f(x):
        return x.minimum(torch.full_like(x, 0.5)), torch.linspace(-1, 2, 24).view_as(x).maximum(x * 3)

    check(Fn(f), (torch.randn(1, 2, 3, 4),), "8a8w")


def test_a_maximum_beyond_its_operands_range():
    check(Fn(lambda x: (x * 3).clamp(max=-1.5).clamp(min=1) + x), (torch.randn(3, 24, 2),), "8a8w")


def test_a_write_to_an_empty_view():
    def f(x, y):
        z = torch.stack([x, x], 1)
        z[:, 1:2, :2] *= -1
        return z, y.tanh()

    check(Fn(f), (torch.randn(0, 0), torch.randn(4)), "16a8w", whole=False)


def test_a_1d_weight_that_is_also_returned():
    model = Net(lambda m, x: (F.conv_transpose1d(x, m.w), m.w), w=torch.nn.Parameter(torch.randn(2, 2, 3)))
    check(model, (torch.randn(1, 2, 4),), whole=False)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("f", [lambda x, i: x.tanh()[:, i > 1], lambda x, i: x.tanh().tensor_split(i, 1)])
def test_a_middle_size_that_depends_on_the_data(f):
    check(Fn(f), (torch.randn(2, 3, 4), torch.tensor([1, 2, 2])), whole=False)


def test_active_dropout_is_warned_of():
    with pytest.warns(UserWarning, match=r"Dropout is active in node .*\.py:\d+"):
        lower(Fn(lambda x: F.dropout(x.tanh(), 0.5, True)), (torch.randn(8),))


class Attention(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_the_pieces_of_attention_have_its_source_line(mode):
    edge = lower(Attention(), (torch.randn(1, 2, 4, 8),), mode)
    (delegate,) = etnpu.report(edge).delegates
    products = [op for op in delegate.ops if "bmm" in op.node_id]
    assert len(products) == 2 and all("F.scaled_dot_product_attention" in (op.source or "") for op in products)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_a_write_to_an_input_that_is_named_as_a_builtin(mode):
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Conv2d(4, 4, 1)).eval()
    assert judge(Case(model, [(torch.randn(1, 4, 3, 3),)]), TARGETS["SM8650"], MODES[mode])[0] in RIGHT


def test_16_bit_norms_are_whole_on_v68():
    norms = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GroupNorm(2, 6))
    torch.nn.init.normal_(norms[0].weight, 1, 0.3)
    check(norms, (torch.randn(2, 6, 8),), "16a8w", socs="SM8350", tolerance=0.01)


def test_an_8_bit_running_sum_keeps_its_layout_before_a_pool():
    check(Fn(lambda x: F.avg_pool2d(x.cumsum(-1), 2, 1)), (torch.randn(1, 16, 8, 8),), "8a8w")


def test_the_size_of_a_convolution_result_is_read():
    def rows(m, x):
        y = m.conv(x)
        return y.flatten(2) / y.shape[2]

    model, height = Net(rows, conv=torch.nn.Conv2d(3, 4, 2, 2)), torch.export.Dim("height", min=2, max=8) * 2
    tall, short = ((torch.randn(1, 3, size, 6),) for size in (12, 8))
    check(model, tall, whole=False, dynamic_shapes=(({2: height},),), more_inputs=[short])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("soc", ["SM8350", "SM8450"])
@torch.no_grad()
def test_a_2_bit_linear_layer_equals_its_quantized_model(soc):
    x = torch.randn(3, 64)
    quantizer = QnnQuantizer(soc_model=chips(soc))
    quantizer.set_default_quant_config(QuantDtype.use_16a2w, is_linear_per_channel=True)
    observed = prepare_pt2e(torch.export.export(torch.nn.Linear(64, 32).eval(), (x,)).module(), quantizer)
    observed(x)
    model = convert_pt2e(observed)
    edge = qnn.to_edge_transform_and_lower_to_qnn(model, (x,), specs("16a2w", soc))
    assert etnpu.report(edge).fully_delegated
    assert_matches(run(edge, (x,))[0], [model(x)], 0.01)


def test_experts_whose_ends_are_a_running_sum_stay_whole():
    def experts(m, x, sizes):
        return torch.ops.aten._grouped_mm(x, m.weights.mT, sizes.cumsum(0, dtype=torch.int32))

    check(
        Net(experts, weights=torch.randn(4, 8, 8)), (torch.randn(6, 8), torch.tensor([1, 2, 0, 3], dtype=torch.int32))
    )
