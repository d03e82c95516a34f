"""Turns a suite's results into rows of the kit's table."""

import re

from jobs import Outcome, Result, Suite

_TIMES = "{:<46} {:>10}  {:<18} {:>10} {:>9}  {}"
TIMES_HEADER = _TIMES.format("", "ours, us", "peer", "its, us", "speed-up", "target")
# What GoogleTest and pytest print for a test.
_PASSED = re.compile(r"^\[       OK \]|^\S+::.* PASSED", re.MULTILINE)
_SKIPPED = re.compile(r"^\[  SKIPPED \].* ms\)$|^\S+::.* SKIPPED", re.MULTILINE)
_FAILED_IN_PYTEST = re.compile(r"^\S+::(.*) (?:FAILED|ERROR)", re.MULTILINE)


def row(name: str, text: str) -> str:
    return f"{name:<46} {text}"


def suite_rows(suite: Suite, results: list[Result], seconds: float) -> list[str]:
    """A summary, and a row for each test that has failed or hung."""
    if suite.lacks:
        return [row(suite.name, f"left out: it needs {suite.lacks}")]
    passed = skipped = 0
    faults = []
    for result in results:
        tests_passed, tests_skipped = (
            len(each.findall(result.output)) for each in (_PASSED, _SKIPPED)
        )
        skipped += tests_skipped
        if result.outcome is Outcome.PASSED:
            passed += tests_passed if tests_passed or tests_skipped else 1
            continue
        failed_tests = _FAILED_IN_PYTEST.findall(result.output)
        faults += [f"  FAILED {test}" for test in failed_tests]
        if result.job.has_many_tests:
            passed += tests_passed
        if result.outcome is not Outcome.UNFINISHED and not failed_tests:
            faults.append(f"  {result.outcome.value} {result.job.name}")
    unfinished = [each.job.name for each in results if each.outcome is Outcome.UNFINISHED]
    summary = f"passed {passed}, failed {len(faults)}, skipped {skipped}, in {seconds:.0f} s"
    if unfinished:
        faults.append(f"  UNFINISHED {len(unfinished)} of {len(results)}, from {unfinished[0]} on")
    return [row(suite.name, summary), *faults]


def time_rows(results: list[Result], is_real: bool) -> list[str]:
    """From the lines of a benchmark's output that have one of the forms below."""
    rows = []
    for result in results:
        for line in result.output.splitlines():
            match line.split("\t"):
                case ["time", work, _, peer, _, _] if not is_real:
                    rows.append(_TIMES.format(work, "-", peer, "-", "-", "ran"))
                case ["time", work, ours, peer, theirs, target]:
                    rows.append(_time_row(work, float(ours), peer, float(theirs), float(target)))
                case ["figure", what, text]:
                    rows.append(row(what, text if is_real else "ran"))
    return rows


def _time_row(work: str, ours: float, peer: str, theirs: float, target: float) -> str:
    speed_up = theirs / ours
    verdict = f"{target}, {'met' if speed_up >= target else 'MISSED'}" if target else ""
    cells = f"{ours * 1e6:.1f}", peer, f"{theirs * 1e6:.1f}", f"{speed_up:.2f}"
    return _TIMES.format(work, *cells, verdict)
