import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torchao.quantization.pt2e import MinMaxObserver

import etnpu
from etnpu.backends.qualcomm.tests.harness import check, quantize
from etnpu.backends.transforms.precision.mask_observer import MaskedScores, MaskMinMaxObserver
from etnpu.exir.tests.toy import Fn, Net

LOWEST = torch.finfo(torch.float32).min


def observed(values):
    observer = MaskMinMaxObserver(MaskedScores(values.shape[-1]), gain=1.0, feeds_softmax=True)
    observer(values)
    return observer.calculate_qparams()


@settings(max_examples=60)
@given(st.integers(2, 512), st.floats(0.1, 2), st.floats(-3, 3), st.sampled_from([LOWEST, -torch.inf, -1e9, -1e4]))
def test_a_softmax_of_quantized_scores_ignores_the_masked_ones(length, spread, offset, fill):
    scores = torch.randn(length) * spread + offset
    scores[1 + length // 3 :] = fill
    scale, zero_point = observed(scores)
    codes = (scores / scale + zero_point).round().clamp(0, 255)
    assert scale < 0.15
    assert ((codes - zero_point) * scale).softmax(-1)[scores == fill].sum() < 1e-3
    assert (((codes - zero_point) * scale - scores)[scores != fill].abs() <= scale).all()


@settings(max_examples=20)
@given(st.floats(1, 1e5))
def test_large_values_that_are_data_keep_their_range(largest):
    values, plain = torch.linspace(-largest, largest, 4001), MinMaxObserver()
    plain(values)
    torch.testing.assert_close(observed(values), plain.calculate_qparams())


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode, tolerance", [("8a8w", 0.08), ("16a8w", 0.01)])
def test_each_way_to_mask_attention(installed, mode, tolerance):
    def attend(m, scores, q, keep):
        masked = [
            scores + (1.0 - keep.float()) * LOWEST,
            scores.masked_fill(keep == 0, -torch.inf),
            torch.where(keep.bool(), (scores / 5).tanh() * 5, LOWEST),
            (scores + m.causal) / 2,
        ]
        return *(each.softmax(-1) for each in masked), F.scaled_dot_product_attention(q, q, q, keep.bool())

    model = Net(attend, causal=torch.full((8, 8), LOWEST).triu(1))
    inputs = torch.randn(1, 2, 8, 8), torch.randn(1, 2, 8, 4), (torch.arange(8) < 5).long().view(1, 1, 1, 8)
    check(model, inputs, mode, whole=True, tolerance=tolerance)
    assert model.causal.min() == LOWEST


def test_a_softmax_without_a_mask_gets_stocks_ranges():
    def scales():
        torch.manual_seed(0)
        module = quantize(Fn(lambda x, y: (x + y).softmax(-1)), (torch.randn(2, 8), torch.randn(2, 8)), "8a8w")
        return [node.args[1:3] for node in module.graph.nodes if "quantize" in str(node.target)]

    with etnpu.installed():
        ours = scales()
    assert ours == scales()
