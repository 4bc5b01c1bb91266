"""Lowers PyTorch's op samples or generated programs, runs them, and compares them with eager.

A second run resumes the first. Each case's output is kept in a log beside the results.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import functools
import random
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance import modules
from conformance.generator import generate, generate_chains, generate_layers, generate_sequences
from conformance.judge import FAULTS, LEFT_OUT, RIGHT, Case
from conformance.modes import MODES, Mode
from conformance.program import case_from
from conformance.sweep import Runner
from conformance.targets import TARGETS
from upstream_suites.__main__ import INTERRUPTED
from upstream_suites.journal import Journal, Result


@dataclass(frozen=True)
class Job:
    name: str
    mode: Mode
    draw: Callable[[], Case]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("suite", choices=_SUITES)
    add("patterns", nargs="*", default=["*"], help="of case names, such as 'cumsum:*' or '17:*'. For files, FILE:MODE")
    add(
        "--target",
        choices=TARGETS,
        default="SM8650",
        metavar="NAME",
        help="a SoC, U55, U85, TOSA or CPU (default: SM8650)",
    )
    add("--seed", type=int, default=0)
    add("--samples", type=int, default=1, help="for each op and mode (default: %(default)s)")
    add("--share", type=float, default=1, help="of the ops and modes, drawn by the seed (default: all)")
    add("--count", type=int, default=500, help="of programs (default: %(default)s)")
    add("--again", choices=("faults", "not-whole", "all"), help="run only these finished cases, again")
    add("--shrink", action="store_true", help="print each failing program, cut down to a few lines")
    add("--timeout", type=float, default=120, help="seconds for one case (default: %(default)s)")
    add("--results", type=Path, default="build/conformance", help="default: %(default)s")
    add("--summary", action="store_true", help="run nothing, and list the results so far")
    options = parser.parse_intermixed_args(argv)
    options.jobs = _SUITES[options.suite](options)
    if not options.jobs:
        parser.error(f"no case matches. The modes of {options.target} are {', '.join(TARGETS[options.target].modes)}.")
    return options


def _matches(name: str, options: argparse.Namespace) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns)


def _op_jobs(options: argparse.Namespace) -> list[Job]:
    from conformance import op_samples  # The database takes seconds to import.

    pairs = [(op, MODES[mode]) for mode in TARGETS[options.target].modes for op in op_samples.names(MODES[mode])]
    random.Random(options.seed).shuffle(pairs)  # so that a part of a sweep is a fair sample of it
    return [
        Job(f"{op}:{mode.name}#{turn}", mode, functools.partial(op_samples.draw, op, mode, turn, options.seed))
        for turn in range(options.samples)
        for op, mode in pairs[: round(len(pairs) * options.share)]
        if _matches(f"{op}:{mode.name}", options)
    ]


def _module_jobs(options: argparse.Namespace) -> list[Job]:
    modes = [MODES[name] for name in TARGETS[options.target].modes if MODES[name].dtype.is_floating_point]
    jobs = (
        Job(f"{name}:{mode.name}", mode, functools.partial(modules.draw, name, options.seed))
        for mode in modes
        for name in modules.ROWS
    )
    return [job for job in jobs if _matches(job.name, options)]


def _program_jobs(options: argparse.Namespace) -> list[Job]:
    def draw(name: str, mode: Mode) -> Case:
        source = _GENERATORS[options.suite](f"{options.seed} {name}", mode).source()
        print(source, flush=True)
        return case_from(source)

    modes = [MODES[name] for name in TARGETS[options.target].modes if MODES[name].dtype.is_floating_point]
    named = [(f"{i}:{mode.name}", mode) for i in range(options.count) for mode in [modes[i % len(modes)]]]
    return [Job(name, mode, functools.partial(draw, name, mode)) for name, mode in named if _matches(name, options)]


def _file_jobs(options: argparse.Namespace) -> list[Job]:
    """A file holds a program as `--shrink` prints it."""
    options.again = None
    parts = [(name, *name.rpartition(":")[::2]) for name in options.patterns]
    return [
        Job(name, MODES[mode], functools.partial(case_from, Path(file).read_text()))
        for name, file, mode in parts
        if mode in TARGETS[options.target].modes and Path(file).is_file()
    ]


_GENERATORS = {
    "programs": generate,
    "chains": generate_chains,
    "layers": generate_layers,
    "sequences": generate_sequences,
}
_SUITES = {"ops": _op_jobs, "modules": _module_jobs, **dict.fromkeys(_GENERATORS, _program_jobs), "files": _file_jobs}


def pending(options: argparse.Namespace, done: dict[str, Result]) -> list[Job]:
    if options.summary:
        return []
    if not options.again:
        return [job for job in options.jobs if job.name not in done or options.suite == "files"]
    outcomes = {"faults": FAULTS, "not-whole": (*FAULTS, RIGHT[1]), "all": (*FAULTS, *RIGHT)}[options.again]
    return [job for job in options.jobs if job.name in done and done[job.name].outcome in outcomes]


def _sweep(options: argparse.Namespace, journal: Journal) -> None:
    jobs = pending(options, journal.read())
    if not jobs:
        return
    journal.start([job.name for job in options.jobs])
    runner = Runner(TARGETS[options.target], options.timeout)
    runner.warm_up(job.mode for job in jobs)
    for count, job in enumerate(jobs, 1):
        result = runner.run(job.name, job.draw, job.mode, journal.log(job.name))
        journal.append(result)
        print(f"{count}/{len(jobs)} {_line(result)}", flush=True)
        if options.shrink and options.suite in _GENERATORS and result.outcome in FAULTS:
            program = _GENERATORS[options.suite](f"{options.seed} {job.name}", job.mode)
            source = runner.shrunk(program, job.mode, result, journal.log("shrinking")).source()
            journal.log(job.name).with_suffix(".py").write_text(source)
            print(source, flush=True)


def _line(result: Result) -> str:
    return f"{result.outcome:9} {result.test}  {result.failures['']}"


def tally(results: Iterable[Result]) -> str:
    counts = collections.Counter(result.outcome for result in results)
    listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (*RIGHT, *FAULTS))
    return f"{counts.total() - counts[LEFT_OUT]} cases: {listed}. {counts[LEFT_OUT]} more were left out."


def main(argv: list[str]) -> int:
    options = parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the case in progress is ended too
    journal = Journal(options.results, options.target, f"{options.suite}-{options.seed}")
    try:
        _sweep(options, journal)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return INTERRUPTED
    done = journal.read()
    results = [done[job.name] for job in options.jobs if job.name in done]
    faults = [result for result in results if result.outcome in FAULTS]
    print("", *map(_line, faults), tally(results), f"The logs are in {journal.folder}.", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
