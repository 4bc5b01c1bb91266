"""Sets samples aside, to score a quantized model on inputs that calibration did not see."""

from __future__ import annotations

from collections.abc import Sequence

from etnpu._errors import InputError
from etnpu._runner import FromState, Inputs, Picked

_ONE_IN = 4
_MOST = 32


def share_of(count: int) -> int:
    return min(max(count // _ONE_IN, 1), _MOST)


def split(samples: Sequence[Inputs], held_out: int) -> tuple[Sequence[Inputs], Sequence[Inputs]]:
    """Those to calibrate on, and those to score on. The latter are evenly spaced, since data sets are often sorted."""
    count = len(samples)
    if held_out >= count:
        raise InputError(
            f"`calibration` has {count} sample{'s' * (count != 1)}, too few to set {held_out} aside to score on. "
            "Add samples, or give others as `evaluation`."
        )
    aside = {(number + 1) * count // held_out - 1 for number in range(held_out)}
    return _part(samples, [at for at in range(count) if at not in aside]), _part(samples, sorted(aside))


def _part(samples: Sequence[Inputs], places: Sequence[int]) -> Sequence[Inputs]:
    """Where a sample that sets the state is left out, the next one sets it."""
    is_resumed = isinstance(samples[0], FromState)

    def at(number: int) -> Inputs:
        since = places[number - 1] + 1 if number else 0
        passed = [samples[each] for each in range(since, places[number] + 1)] if is_resumed else []
        states = [each.state for each in passed if isinstance(each, FromState)]
        return FromState(passed[-1], states[-1]) if states else samples[places[number]]

    return Picked(range(len(places)), range(len(places)), at)
