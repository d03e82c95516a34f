#!/usr/bin/env python3
"""Runs a part of Shardwise's CUDA tests and benchmarks on this machine's GPUs.

Part 1 has the kernels' tests and the benchmarks. Part 2 has the PyTorch suites, and then NCCL.
Part 3 has the C++ suites, and then the sanitizers.

It leaves table.txt and logs.tar.gz. The status is 1 if a test has failed or hung, and 3 if the time
has run out first.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import table
from jobs import Outcome, Suite, run_suite
from machine import Machine, enter
from parts import PARTS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", type=int, choices=PARTS)
    parser.add_argument("--out", type=Path, default=".", help="the folder for the two files")
    parser.add_argument("--only", type=re.compile, default="", help='a regex for "suite: test"')
    parser.add_argument("--seconds", type=float, default=450, help="the time for the whole part")
    workers = max(2, len(os.sched_getaffinity(0)) // 3)
    parser.add_argument("--workers", type=int, default=workers, help="tests that run at once")
    return parser.parse_args()


def select(suites: list[Suite], only: re.Pattern[str]) -> list[Suite]:
    for suite in suites:
        suite.jobs = [job for job in suite.jobs if only.search(f"{suite.name}: {job.name}")]
    return [suite for suite in suites if suite.jobs or (suite.lacks and only.search(suite.name))]


def heading(machine: Machine, part: int) -> str:
    if not machine.gpus:
        return f"Part {part}, with NO GPU. PyTorch runs on the CPU, and there are no times."
    text = f"Part {part}, on {len(machine.gpus)} x {machine.gpus[0]}."
    if machine.is_simulated:
        text += " This is the SIMULATOR. PyTorch runs on the CPU, and there are no times."
    return text


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    machine = enter(Path(__file__).resolve().parent)
    suites = select(PARTS[arguments.part](machine), arguments.only)
    if not any(suite.jobs for suite in suites):
        reasons = sorted({f"\nSome need {suite.lacks}." for suite in suites if suite.lacks})
        sys.exit("No test of this part can run here, or matches --only." + "".join(reasons))

    rows, times, outcomes = [heading(machine, arguments.part)], [], set()
    print(rows[0], flush=True)
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        (logs / "info.log").write_text(machine.info)
        for index, suite in enumerate(suites):
            # The time that a suite does not need goes to those after it.
            weights = suite.weight + sum(each.weight for each in suites[index + 1 :] if each.jobs)
            start = time.monotonic()
            seconds = (deadline - start) * suite.weight / weights
            results = run_suite(suite, seconds, arguments.workers, logs)
            news = table.suite_rows(suite, results, time.monotonic() - start)
            print(*news, sep="\n", flush=True)
            rows += news
            times += table.time_rows(results, machine.torch_device == "cuda")
            outcomes |= {result.outcome for result in results}
        shutil.make_archive(str(out / "logs"), "gztar", logs)
    if times:
        times = ["", table.TIMES_HEADER, *times]
        print(*times, sep="\n")
    (out / "table.txt").write_text("\n".join([*rows, *times, ""]))
    if outcomes & {Outcome.FAILED, Outcome.HUNG}:
        return 1
    return 3 if Outcome.UNFINISHED in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
