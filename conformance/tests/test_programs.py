import networkx as nx
import pytest
import torch

from conformance.generator import generate, generate_chains, generate_layers, generate_sequences
from conformance.judge import in_eager
from conformance.modes import MODES
from conformance.program import Leaf, Program, case_from, names_in, values_of
from conformance.shrinker import shrink

FP16 = MODES["fp16"]


def program(*lines, maker="floats((4, 3)"):
    return Program((Leaf("x0", maker, 0),), lines, (lines[-1].split()[0],), 1)


@pytest.mark.parametrize("seed", range(6))
def test_a_seed_gives_one_program_whose_source_runs(seed):
    drawn = generate(seed, FP16)
    assert drawn == generate(seed, FP16) != generate(seed + 1, FP16)
    assert 5 <= len(drawn.lines) <= 15
    values = values_of(drawn, FP16)
    torch.testing.assert_close(in_eager(case_from(drawn.source()))[0], [values[name] for name in drawn.outputs])


@pytest.mark.parametrize("draw", [generate_chains, generate_layers, generate_sequences])
def test_chains_share_no_tensor(draw):
    drawn = draw(0, FP16)
    connections = nx.Graph((names[0], name) for line in drawn.lines for names in [names_in(line)] for name in names)
    assert nx.number_connected_components(connections) >= 8
    values = values_of(drawn, FP16)
    torch.testing.assert_close(in_eager(case_from(drawn.source()))[0], [values[name] for name in drawn.outputs])


@pytest.mark.parametrize(
    ("lines", "is_fair"),
    [
        (["v0 = x0 + 0.125", "v1 = v0.floor()"], True),
        (["v0 = x0 + 1", "v1 = v0.floor()"], False),  # on a step
        (["v0 = x0 + 1000", "v1 = v0 - 1000"], False),  # cancels
        (["v0 = (x0 * 8).exp()"], False),  # overflows
        (["v0 = x0.view(5)"], False),
    ],
)
def test_programs_that_rounding_would_spoil_are_not_kept(lines, is_fair):
    assert (values_of(program(*lines, maker="quarters((4, 3)"), FP16) is not None) == is_fair


def test_shrinking_keeps_the_lines_that_a_failure_needs():
    lines = "v0 = x0.tanh()", "v1 = v0 * 2", "v2 = v1[1:]", "v2.zero_()", "v4 = v1.sum(0)", "v5 = v4 + 3"
    small = shrink(program(*lines), FP16, lambda candidate: "v2.zero_()" in candidate.lines)
    assert small.lines == ("v1 = x101.clone()", "v2 = v1[1:]", "v2.zero_()")
