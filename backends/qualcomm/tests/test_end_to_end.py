import pytest
import torch
from torch import nn

from etnpu.backends.qualcomm.tests.harness import check

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.one_in(3)
@pytest.mark.parametrize("mode", ["fp16", "8a8w", "16a8w"])
def test_small_net_is_one_delegate(mode):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))
    check(net, (torch.randn(1, 3, 6, 6),), mode, whole=True, tolerance=0.02)
