"""Runs ExecuTorch's suites for Qualcomm on stock and with etnpu, and lists the differences.

A second run resumes the first. Flags that are not listed here, such as --host, --device, --build_folder and
--soc_model, go to the suites untouched. Without --device, the suites run on the x86 emulator.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

from upstream_suites.differences import load_expected, regressions, summarize
from upstream_suites.journal import SIDES, Journal
from upstream_suites.suites import REWORK_OPS, SUITES, run_suite

RUNNER = Path("examples/qualcomm/executor_runner/qnn_executor_runner")
DEFAULT_SOC = "SM8650"
INTERRUPTED = 130
_AGAIN = ("differences", "failures", "timeouts", "all")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m upstream_suites", description=__doc__, allow_abbrev=False)
    parser.add_argument("--checkout", type=_absolute, help="an ExecuTorch checkout, for the rework suite")
    parser.add_argument("--results", type=_absolute, default="build/upstream", help="default: %(default)s")
    parser.add_argument("--suite", choices=SUITES, help="default: all")
    parser.add_argument("--side", choices=SIDES, help="default: both")
    parser.add_argument("--match", type=_pattern, default="", metavar="REGEX", help="only tests whose names match")
    parser.add_argument("--again", choices=_AGAIN, help="also repeat these finished tests")
    parser.add_argument("--quick", action="store_true", help="on stock, run only what does not pass with etnpu")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for one test (default: %(default)s)")
    parser.add_argument("--summary", action="store_true", help="run nothing, and list the results so far")
    options, flags = parser.parse_known_args(argv)
    options.suites = [options.suite] if options.suite else SUITES
    if not options.summary:
        if "rework" in options.suites and not (options.checkout and (options.checkout / REWORK_OPS).is_file()):
            parser.error(f"--checkout must name a folder that holds {REWORK_OPS}. Or name another --suite.")
        try:
            options.flags, options.emulator_build = suite_flags(flags)
            if not options.emulator_build:
                if options.suite == "cross_backend":
                    raise ValueError("the cross_backend suite runs only on the emulator.")
                options.suites = [suite for suite in options.suites if suite != "cross_backend"]
            _claim(options.results, flags)
        except (ValueError, OSError) as error:
            parser.error(str(error))
    return options


def suite_flags(flags: list[str]) -> tuple[list[str], Path | None]:
    """The flags for the suites, and on the emulator the runner's build folder."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in ("--host", "--device", "--build_folder", "--soc_model"):
        parser.add_argument(name)
    given = parser.parse_known_args(flags)[0]
    if given.device or given.host:
        # The rework suite answers an incomplete set by running on the emulator, which would pass for a device run.
        if not (given.device and given.build_folder and given.soc_model):
            raise ValueError("a device run needs --device, --build_folder and --soc_model.")
        return flags, None
    build = _absolute(given.build_folder or "build")
    if not (build / RUNNER).is_file():
        raise ValueError(f"{build / RUNNER} is missing. Run `make runner`.")
    return [f"--soc_model={DEFAULT_SOC}", *flags, "--enable_x86_64", f"--build_folder={build}"], build


def _absolute(path: str) -> Path:
    return Path(path).resolve()


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _claim(results: Path, flags: list[str]) -> None:
    """Keeps the results of one target from being resumed on another."""
    record = results / "flags.json"
    if not record.exists():
        results.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(flags))
    elif (earlier := json.loads(record.read_text())) != flags:
        raise ValueError(f"{results} holds a run with the flags {earlier}. Name another folder with --results.")


def select(options: argparse.Namespace, suite: str, side: str, tests: list[str]) -> list[str]:
    """The tests to run. On stock, those that did not pass with etnpu come first, since they decide the verdict."""
    done = Journal(options.results, suite, side).read()
    again = {
        None: (),
        "differences": regressions(options.results, suite),
        "failures": {test for test, result in done.items() if result.failures},
        "timeouts": {test for test, result in done.items() if result.outcome == "timed out"},
        "all": done,
    }[options.again]
    tests = [test for test in tests if (test not in done or test in again) and options.match.search(test)]
    if side == "etnpu":
        return tests
    ours = Journal(options.results, suite, "etnpu").read()
    first = [test for test in tests if test in ours and ours[test].outcome != "passed"]
    return first if options.quick else list(dict.fromkeys(first + tests))


def _work(options: argparse.Namespace, suite: str, side: str, journal: Journal) -> None:
    if options.emulator_build:
        # On the emulator, the rework suite looks for the runner in ./build-x86 whatever the flags say.
        journal.folder.mkdir(parents=True, exist_ok=True)
        os.chdir(journal.folder)
        Path("build-x86").unlink(missing_ok=True)
        Path("build-x86").symlink_to(options.emulator_build)
    settings = {"checkout": options.checkout, "flags": options.flags, "timeout": options.timeout}
    sys.exit(run_suite(suite, side, journal, select=functools.partial(select, options, suite, side), **settings))


def _run(options: argparse.Namespace, suite: str, side: str) -> None:
    journal = Journal(options.results, suite, side)
    if journal.tests() and not select(options, suite, side, journal.tests()):
        return
    print(f"Running {suite} on {side}", flush=True)
    # A process for each side: stock's must never have had etnpu installed.
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(options, suite, side, journal))
    worker.start()
    try:
        worker.join()
    finally:
        worker.terminate()
        worker.join()
    if worker.exitcode:
        sys.exit(f"{suite} on {side} stopped with exit code {worker.exitcode}. The finished tests are kept.")


def main(argv: list[str]) -> int:
    options = parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the test in progress is ended too
    try:
        for suite in () if options.summary else options.suites:
            for side in [options.side] if options.side else reversed(SIDES):
                _run(options, suite, side)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return INTERRUPTED
    unexpected = 0
    for suite in options.suites:
        lines, count = summarize(options.results, suite, load_expected(suite))
        print("\n".join(lines))
        unexpected += count
    return int(unexpected > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
