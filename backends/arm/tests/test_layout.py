import pytest
import torch
import torch.nn.functional as F

from etnpu.backends.arm.tests import harness
from etnpu.backends.transforms.tests import layout_models
from etnpu.exir.graph.reasons import cpu_reason
from etnpu.exir.tests.toy import Fn, Net, cpu_nodes

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "name, mode, transposes",
    [
        ("residual_trunk", "tosa-fp", 2),
        ("convnext_block", "tosa-int", 2),
        ("conv_gru", "tosa-fp", 3),
        ("channel_shuffle", "tosa-fp", 3),
        ("channel_layer_norm", "tosa-fp", 2),
    ],
)
def test_the_fewest_transposes(name, mode, transposes):
    edge = harness.check(*getattr(layout_models, name)(), mode, whole=True)
    assert harness.tosa_ops(edge).count("TRANSPOSE") == transposes


def test_ethos_u55_takes_the_chosen_layouts():
    harness.check(*layout_models.channel_shuffle(), "u55", whole=True)


def test_views_of_different_shapes_stay_before_their_sum():
    harness.check(Fn(lambda x, y: x.view(-1, 2) + y.view(-1, 2)), (torch.randn(2, 3), torch.randn(2, 1)), whole=True)


def test_a_cat_may_repeat_its_input():
    harness.check(Fn(lambda x: torch.cat([x, x]).t()), (torch.randn(1, 5),), whole=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_integers_cross_layout_ops_exactly_in_the_float_profile(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([[low, high, high - 65], [high // 128 + 2, low + 1, 0]], dtype=dtype)
    harness.check(Fn(lambda x: torch.cat([x, x]).t().reshape(-1)), (x,), whole=True)


def test_an_int32_pad_value_is_exact():
    harness.check(Fn(lambda x: F.pad(x, (1, 1), value=2**24 + 1)), (torch.ones(2, 3, dtype=torch.int32),), whole=True)


def offsets(start):
    return torch.arange(6).view(2, 3) + start


def test_an_int64_buffer_meets_an_int32_input():
    net = Net(lambda m, x: (x.t() + m.offsets.t()).int(), offsets=offsets(2**25))
    harness.check(net, (offsets(1).int(),), "tosa-int", whole=True)


@pytest.mark.parametrize("is_buffer", [True, False])
def test_an_int64_constant_beyond_int32_is_read_on_the_cpu(is_buffer):
    wide = offsets(2**40)
    net = Net(lambda m, x: (x + m.wide).relu(), wide=wide) if is_buffer else Fn(lambda x: (x + wide).relu())
    (cast,) = cpu_nodes(harness.check(net, (torch.randn(2, 3),)))
    assert "int32 cannot hold" in str(cpu_reason(cast))


def test_quantizing_an_int64_buffer_beyond_int32_is_an_error():
    net = Net(lambda m, x: (x + m.wide).int(), wide=offsets(2**40))
    with pytest.raises(Exception, match="CastInt64BuffersToInt32Pass") as raised:
        harness.lower(net, (offsets(1).int(),), "tosa-int")
    assert "bring it into int32's range" in str(raised.value.__cause__)
