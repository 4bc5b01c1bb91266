"""Lowers models with `etnpu.lower` on one set of inputs, and runs each file on other ids, positions, masks and calls.

It counts the files that passed the check and are wrong, and the right ones that were refused.
"""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import sys
import warnings
from pathlib import Path

import torch

import etnpu
from conformance.trust_cases import Call, TrustCase, draw
from etnpu._lower.result import LoweredModel
from etnpu._verify.execution import run_lowered
from upstream_suites.forking import run_in_fork
from upstream_suites.journal import Result

RIGHT, REFUSED, PASSED_WRONGLY, REFUSED_WRONGLY = "right", "rightly refused", "passed wrongly", "wrongly refused"
_TOLERANCES = {None: 0.02, "auto": 0.17}  # As the manual gives them. A fixed scheme has 0.1.
_ROOM = 2  # Other samples of the same floats reach a little further than those that were checked.
_LAST_CALLS = 16


def error_on(calls: list[Call], case: TrustCase, result: LoweredModel) -> float:
    model = copy.deepcopy(case.model)
    scores = [model.scores(*call) for call in calls][-_LAST_CALLS:]
    got = [outputs[0] for outputs in run_lowered(result.program, [("forward", call) for call in calls])][-_LAST_CALLS:]
    return model.error(torch.stack(got), torch.stack(scores), torch.stack([call[-1] for call in calls[-_LAST_CALLS:]]))


def outcome(seed: str, soc: str) -> Result:
    case = draw(seed)
    tolerance = _TOLERANCES.get(case.scheme, 0.1)
    try:
        result = etnpu.lower(case.model, case.shown[0], soc=soc, quantize=case.scheme, calibration=case.shown)
    except etnpu.CheckError as refusal:
        error = error_on(case.shown, case, refusal.result)
        verdict = REFUSED_WRONGLY if error < tolerance / _ROOM else REFUSED
        return Result(seed, verdict, {"": f"{case}: error {error:.3f}. {str(refusal).splitlines()[0]}"})
    error = error_on(case.unseen, case, result)
    return Result(seed, RIGHT if error <= _ROOM * tolerance else PASSED_WRONGLY, {"": f"{case}: error {error:.3f}"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.trust", description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as 0:17, in place of --seed and --count")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--soc", default="SM8650")
    parser.add_argument("--logs", type=Path, default="build/conformance/trust")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    warnings.simplefilter("ignore")
    etnpu.lower(torch.nn.Linear(2, 2), x := torch.rand(2, 2), soc=options.soc, quantize="8a8w", calibration=[x])
    tally = collections.Counter[str]()
    for seed in options.cases or (f"{options.seed}:{number}" for number in range(options.count)):
        result = run_in_fork(seed, functools.partial(outcome, seed, options.soc), options.logs / f"{seed}.log", 300)
        tally[result.outcome] += 1
        if result.outcome != RIGHT or options.cases:
            print(seed, result.outcome, *result.failures.values(), sep="  ", flush=True)
    print(", ".join(f"{count} {name}" for name, count in tally.most_common()))
    return int(bool(tally.keys() - {RIGHT, REFUSED}))


if __name__ == "__main__":
    sys.exit(main())
