"""Runs the kit's commands, each within a limit of its own and within its suite's time."""

import contextlib
import enum
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Job:
    name: str
    command: list[str]
    # Past this it has hung.
    seconds: float
    # Added to the kit's environment.
    env: dict[str, str] = field(default_factory=dict)
    # It is pytest on a file, which keeps each test's limit itself.
    has_many_tests: bool = False


@dataclass
class Suite:
    name: str
    jobs: list[Job]
    # Its share of its part's time, relative to the others'.
    weight: float
    # Why it has no jobs here, if it has none.
    lacks: str = ""


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    HUNG = "HUNG"
    # The suite's time ran out before it had finished, or begun.
    UNFINISHED = "UNFINISHED"


@dataclass
class Result:
    job: Job
    outcome: Outcome
    output: str = ""


def file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)


def run_job(job: Job, deadline: float, log: Path) -> Result:
    left = deadline - time.monotonic()
    if left <= 0:
        return Result(job, Outcome.UNFINISHED)
    with log.open("w") as file:
        process = subprocess.Popen(
            job.command,
            env=os.environ | job.env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        outcome = Outcome.PASSED if process.wait(min(job.seconds, left)) == 0 else Outcome.FAILED
    except subprocess.TimeoutExpired:
        outcome = Outcome.HUNG if job.seconds <= left else Outcome.UNFINISHED
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Result(job, outcome, log.read_text(errors="replace"))


def run_suite(suite: Suite, seconds: float, workers: int, logs: Path) -> list[Result]:
    deadline = time.monotonic() + seconds
    folder = logs / file_name(suite.name)
    folder.mkdir(exist_ok=True)

    def run(job: Job) -> Result:
        return run_job(job, deadline, folder / f"{file_name(job.name)}.log")

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, suite.jobs))
