"""An attention mask does not set the range of the scores, with Arm's own quantizer and its default config."""

import pytest
import torch
import torch.nn.functional as F

from etnpu.backends.arm.tests.harness import check, fresh
from etnpu.exir.tests.toy import Net

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.slow
def test_each_way_to_mask_attention(installed):
    def attend(m, a, b, c, q, keep):
        masked = [a + m.windows, b + m.causal, c.masked_fill(keep, -torch.inf)]
        return *(each.softmax(-1) for each in masked), F.scaled_dot_product_attention(q, q, q, keep)

    torch.manual_seed(0)
    model = Net(attend, windows=torch.full((8, 8), -100.0).triu(2), causal=torch.full((8, 8), LOWEST).triu(1))
    inputs = *torch.randn(3, 1, 2, 8, 8), torch.randn(1, 2, 8, 4), (torch.arange(8) < 5).view(1, 1, 1, 8)
    check(model, fresh(inputs), "tosa-int", tolerance=0.07)
    assert model.causal.min() == LOWEST
