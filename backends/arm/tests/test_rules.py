"""Each rule's own samples, on the TOSA reference model."""

import pytest
import torch
from executorch.backends.arm._passes import DecomposeErfinvPass
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import etnpu
from conformance.judge import RIGHT, Case, judge
from conformance.modes import MODES
from conformance.targets import TARGETS
from etnpu.backends.arm._passes.aten_pipeline import rewrite_aten
from etnpu.backends.arm._passes.ops import RULES
from etnpu.backends.arm.tests.harness import ETHOS_TARGETS, TOLERANCE, check, cpu_compute_ops, lower, run, spec
from etnpu.backends.arm.utils.target import Target
from etnpu.backends.transforms.ops import SHARED
from etnpu.backends.transforms.rewrite.rule import Stage
from etnpu.backends.transforms.tests.faults import Bench, firings, shows_its_fault
from etnpu.exir.graph.kinds import is_op
from etnpu.exir.graph.reasons import Cause, cpu_reason
from etnpu.exir.tests.toy import Fn, Net, assert_matches, cpu_nodes, delegates

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.filterwarnings("error:Arm's backend failed")]

GEOMETRY = "convolutions", "pools", "resizes", "layers"
OWN = [name for name in RULES.rules if name not in SHARED.rules]
RUNS = [
    pytest.param(
        rule,
        sample,
        mode,
        id=f"{rule.name}{i or ''}-{mode}",
        marks=[pytest.mark.slow] * bool(i or mode != sample.modes[-1]),
    )
    for rule in RULES.rules.values()
    for i, sample in enumerate(rule.samples)
    for mode in sample.modes
    if rule.name in OWN
]


class ReferenceModel(Bench):
    """For Ethos-U, it runs the TOSA that Vela got."""

    def lower(self, sample, mode, model, inputs, off):
        with etnpu.installed(disabled_rules=off):
            return lower(model, inputs, mode, **sample.options)

    def run(self, program, inputs):
        return run(program, inputs)[0]

    def tolerance(self, sample, mode):
        return TOLERANCE.get(mode, TOLERANCE["tosa-int"])

    def cycles(self, program, off):
        return etnpu.report(program).estimated_cycles

    def is_whole(self, program):
        return (len(delegates(program)), cpu_compute_ops(program)) == (1, [])


def check_sample(sample, mode):
    check_and_run(*sample.example(), mode, whole=sample.whole, **sample.options)


def check_and_run(model, inputs, mode, whole=True, **options):
    """For Ethos-U, the TOSA that Vela got is run too."""
    edge = check(model, inputs, mode, whole=whole, **options)
    if mode in ETHOS_TARGETS:
        assert_matches(run(edge, inputs)[0], tree_leaves(model(*inputs)), TOLERANCE["tosa-int"])


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("rule", "sample", "mode"), RUNS)
def test_the_sample_is_right(rule, sample, mode):
    with firings() as fired:
        check_sample(sample, mode)
    assert rule.name in fired


@pytest.mark.slow
@pytest.mark.parametrize("mode", TOLERANCE)
@pytest.mark.parametrize("name", [name for name in RULES.rules if name not in OWN])
def test_a_shared_rule_is_right_here_too(name, mode):
    """TOSA may lack a piece, which then runs on the CPU. A sample that HTP runs only in float is not quantized."""
    for sample in RULES.rules[name].samples:
        if mode == "tosa-fp":
            check(*sample.example(), mode)
        elif "8a8w" in sample.modes:  # A formula of several steps adds up their rounding.
            check(*sample.example(), mode, tolerance=1.5 * TOLERANCE[mode])


def test_a_shared_rule_gives_the_quantizer_ops_that_it_knows():
    check(
        Fn(lambda x, y: (x.lerp(y, 0.3), 1 - x.abs().sum())), (torch.randn(8), torch.randn(8)), "tosa-int", whole=True
    )


@pytest.fixture(scope="module")
def bench():
    return ReferenceModel().warmed_up("tosa-fp", "u55")


@pytest.mark.faults
@pytest.mark.parametrize("name", OWN)
def test_the_fault_is_still_there_without_the_rule(name, bench):
    is_shown, seen = shows_its_fault(RULES.rules[name], bench)
    assert is_shown, seen


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["tosa-fp", "tosa-int", "u55"])
def test_an_op_that_a_pass_fails_on_is_left_on_the_cpu(mode, monkeypatch):
    def failing(self, module):
        if any(is_op(node, torch.ops.aten.tanh) for node in module.graph.nodes):
            raise ValueError("planted")
        return stock(self, module)

    stock = DecomposeErfinvPass.__call__
    monkeypatch.setattr(DecomposeErfinvPass, "__call__", failing)
    with pytest.warns(UserWarning, match=r"(?s)aten\.tanh.*toy\.py:\d+.*planted"):
        edge = check(Fn(lambda x: (x + x).tanh().abs()), (torch.randn(8),), mode)
    assert (len(delegates(edge)), cpu_compute_ops(edge)) == (2, ["aten.tanh.default"])
    assert Cause.COMPILE_FAILED in {cpu_reason(node).cause for node in cpu_nodes(edge)}


def test_quantizing_keeps_int64_outputs_and_indices():
    module = Fn(lambda x, i: (i + 1, x.take(i) * 2, x.take_along_dim(i, 0)))
    check(module, (torch.randn(8), torch.randint(8, (3,))), "tosa-int")


def test_doubles_are_not_quantized():
    module = Fn(lambda x: ((x + x).softmax(1, torch.float64), (x.double() * 3).float().tanh()))
    check(module, (torch.randn(2, 8),), "tosa-int")


def test_a_write_whose_size_depends_on_the_data_runs_on_the_cpu():
    module = Fn(lambda x, mask, row: (x + x).index_put((mask,), row, accumulate=True))
    check(module, (torch.randn(5, 5), torch.arange(5) > 2, torch.randn(5)), "tosa-int")


def test_a_16_bit_log_softmax_stays_whole():
    check_and_run(Fn(lambda x: x.log_softmax(1)), (torch.randn(4, 100) / 2,), "u85", scheme="16a8w")


def shifted(x):
    y = x.sigmoid()
    y[..., :2] = y[..., :2] * 2 - 1
    with torch.no_grad():
        y[0, 1].zero_()
    return y


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["tosa-int", "u55"])
def test_a_write_to_a_view_survives_quantization(mode):
    check_and_run(Fn(shifted), (torch.randn(2, 3, 6),), mode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_write_to_a_buffer_survives_quantization(dtype):
    module = Net(lambda m, x: m.total * 2 + m.total.add_(x), total=torch.ones(8, dtype=dtype))
    calls = [(torch.randint(9, (8,)).to(dtype),) for _ in range(3)]
    with torch.no_grad():
        assert judge(Case(module, calls), TARGETS["TOSA"], MODES["8a8w"])[0] in RIGHT


def test_constants_are_folded():
    module = Net(lambda m, x: x * m.gain.lgamma() + torch.arange(8).cumprod(0), gain=torch.rand(8) + 1)
    check(module, (torch.randn(8),), whole=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", TOLERANCE)
def test_rank_0_stays_rank_0(mode):
    def f(m, x):
        return torch.stack([x * m.gain, x]).expand(2, 2), x >= 0.5, x + m.shift

    module = Net(f, gain=torch.tensor(0.7))
    module.register_buffer("shift", torch.tensor(3.0), persistent=False)
    check(module, (torch.tensor(2.0),), mode)


REWRITES = [each for each in RUNS if each.values[0].at == Stage.ANNOTATION and each.values[0].family in GEOMETRY]


@pytest.mark.parametrize(("rule", "sample", "mode"), REWRITES)
@torch.no_grad()
def test_the_rewrite_equals_eager(rule, sample, mode):
    model, example = sample.example()
    module = torch.export.export(model, example).module(check_guards=False)
    rewrite_aten(module, Target(spec(mode).tosa_spec))

    @settings(max_examples=4)
    @given(st.integers(0, 2**31))
    def holds(seed):
        torch.manual_seed(seed)
        inputs = sample.example()[1]
        assert_matches(tree_leaves(module(*inputs)), tree_leaves(model(*inputs)), 1e-5)

    holds()


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
@torch.no_grad()
def test_windows_of_any_geometry_keep_their_values(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    kernel, stride, dims = number(1, 7), number(1, 6), number(1, 2)
    window = {"kernel_size": kernel, "stride": stride, "padding": number(0, kernel // 2)}
    kind, options = data.draw(
        st.sampled_from(
            [
                (
                    "Conv",
                    {**window, "in_channels": 64, "out_channels": 2, "dilation": 1 if stride > 1 else number(3, 6)},
                ),
                ("MaxPool", {**window, "ceil_mode": bool(number(0, 1))}),
                ("AvgPool", {**window, "ceil_mode": bool(number(0, 1)), "count_include_pad": bool(number(0, 1))}),
                *((name, {"output_size": kernel}) for name in ("AdaptiveAvgPool", "AdaptiveMaxPool")),
            ]
        )
    )
    model, x = getattr(nn, f"{kind}{dims}d")(**options), torch.randn(number(1, 2), 64, *[number(37, 42)] * dims)
    module = torch.export.export(model, (x,)).module(check_guards=False)
    rewrite_aten(module, Target(spec("u55").tosa_spec))
    torch.testing.assert_close(module(x), model(x), atol=1e-4, rtol=0)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("pad", [(4, 0), (0, 3), (1, 2)])
def test_a_pad_joins_its_convolution(pad):
    model, x = nn.Sequential(nn.ZeroPad1d(pad), nn.Conv1d(16, 16, 3, dilation=2)), torch.randn(1, 16, 64) + 1
    check_and_run(model, (x,), "u85")
    cycles = [etnpu.report(lower(each, (x,), "u85")).estimated_cycles for each in (model, model[1])]
    assert cycles[0] < 1.1 * cycles[1]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.reciprocal, torch.linspace(0.1, 10, 512)),
        (lambda x: (x - x.flip(0)).exp().sum(1).log(), torch.linspace(-1.9, 1.9, 512).view(256, 2)),
        (lambda x: (x * 0 + 3) // x, torch.cat([3 / (torch.arange(1, 16) - 0.05), torch.tensor([8])])),
    ],
    ids=["near the pole", "a sum that is no softmax's", "a rounded quotient"],
)
def test_a_16_bit_table_is_not_used_where_it_is_too_coarse(function, values):
    edge = lower(Fn(function), (values,), "u85", scheme="16a8w")
    assert_matches(run(edge, (values,))[0], [function(values)], 0.02)


def test_a_16_bit_norm_that_is_written_out_stays_whole():
    norm = Fn(lambda x: x * (x * x).mean(-1, keepdim=True).add(1e-5).rsqrt())
    check_and_run(norm, (torch.randn(8, 64),), "u85", scheme="16a8w")


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.logit, torch.linspace(0.002, 0.998, 125)),
        (lambda x: x.logit(0.6), torch.linspace(0.05, 0.95, 10)),
        (lambda x: torch.linalg.norm(x, -torch.inf), torch.tensor([0.3, -4, 7, 2, -1])),
    ],
    ids=["logit", "logit with crossed bounds", "least size"],
)
def test_a_function_that_stock_decomposes_badly_is_right_in_16_bits(function, values):
    edge = lower(Fn(function), (values,), "u85", scheme="16a8w")
    assert_matches(run(edge, (values,))[0], [function(values)], 0.02)


def test_equal_ops_with_two_encodings_stay_two():
    twice = Fn(lambda x, y: (torch.cat([x.abs(), y]), x.abs() * -1))
    check_and_run(twice, (torch.randn(8), torch.randn(8) * 5), "u85")
