import runpy
from pathlib import Path

import pytest


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", ["fp16", "16a8w"])
def test_the_router_is_one_delegate_and_matches_eager(installed, capsys, mode):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "qualcomm" / "moe_router.py")
    assert example["main"](mode) == 0
    printed = capsys.readouterr().out
    assert "forward: 1 delegate with" in printed and ", 0 ops on the CPU" in printed
