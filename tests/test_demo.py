import runpy
from pathlib import Path

import pytest
import torch
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn

from etnpu.backends.qualcomm.tests.harness import specs
from etnpu.backends.qualcomm.utils.sdk import ensure_sdk


@pytest.fixture
def demo():
    return runpy.run_path(Path(__file__).parents[1] / "examples" / "demo.py")


def test_the_demo_matches_eager(demo, capsys):
    demo["main"]()
    assert "Matches eager PyTorch on the HTP emulator in 5 calls" in capsys.readouterr().out


@pytest.mark.slow
def test_stock_aborts_on_the_demos_model(demo):
    ensure_sdk()
    with pytest.raises(RuntimeError, match="was not decomposed or delegated"):
        to_edge_transform_and_lower_to_qnn(demo["Tagger"]().eval(), (torch.randn(8, 16),), specs())
