import pytest

from conformance import trust
from etnpu._lower import preparation


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_sweep_sees_a_file_that_is_wrong_only_after_many_calls(monkeypatch):
    cases = {seed: str(trust.draw(seed)) for seed in map(str, range(60))}
    seed = next(seed for seed, case in cases.items() if "running mean" in case and case.endswith("16a8w"))
    assert trust.outcome(seed, "SM8650").outcome == trust.RIGHT
    monkeypatch.setattr(preparation, "with_room_for_the_unseen", lambda _, programs: programs)
    assert trust.outcome(seed, "SM8650").outcome == trust.PASSED_WRONGLY
