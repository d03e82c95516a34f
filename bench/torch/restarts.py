"""How soon a killed job trains again, and what a snapshot adds to a step.

restarts.py kills BIN_DIR    times the C demo, a PyTorch job and a Trainer, each on two ranks
restarts.py job FOLDER       is that PyTorch job
restarts.py steps            is a rank of a job that times steps with and without snapshots
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from workloads import WORKLOADS

import shardwise.torch
from ranks import process_seconds, race, record, summary

KILLS = 7


def make_training(name: str, stage: int) -> tuple[Any, Any, Callable[[], None]]:
    """Returns the model, its optimizer, and a function that takes a step."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model = workload.build()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model, optimizer = shardwise.torch.shard(
        model, optimizer, stage, max_grad_norm=1, mixed_precision=workload.is_mixed
    )
    seeds = itertools.count(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def step() -> None:
        workload.loss(model, torch.Generator().manual_seed(next(seeds))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def job(folder: str) -> None:
    """Rank 0 says when it begins to train, and how long its imports and its set-up have taken."""
    model, optimizer, step = make_training("llama", 3)
    set_up = process_seconds()
    start = shardwise.torch.resume(folder, model, optimizer) or 0
    for done in itertools.count(start):
        if os.environ["RANK"] == "0":
            print("begins" if done == start else "step", set_up, flush=True)
        step()
        shardwise.torch.snapshot(model, optimizer, extra=done + 1)


def children_of(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def restarts_of(launcher: str, program: list[str], mark: str) -> Iterator[tuple[float, str]]:
    """Kills rank 1 again and again. Yields the seconds until a line that starts with `mark`.

    Before each kill, the job prints three lines that start with "step".
    """
    command = [launcher, "run", "-n", "2", "--max-restarts", str(KILLS), "--", *program]
    settings = {**os.environ, "SHARDWISE_LOG": "off"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings) as running:

        def await_line(start: str) -> str:
            return next(line for line in running.stdout or () if line.startswith(start))

        for _ in range(KILLS):
            for _ in range(3):
                await_line("step")
            victim = children_of(children_of(running.pid)[0])[1]
            killed = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            line = await_line(mark)
            yield time.monotonic() - killed, line
        running.kill()


def kills(bin_dir: str) -> None:
    launcher = f"{bin_dir}/shardwise"
    with tempfile.TemporaryDirectory() as folder:
        # The demo's output is buffered until it reports the first step after the resume.
        demo = [f"{bin_dir}/train_lm", "--steps", "3000", "--batch", "16", "--checkpoints", folder]
        in_c = [seconds for seconds, _ in restarts_of(launcher, demo, "Resumed")]
        seconds = {"The C demo, to the end of its first step": in_c}
        trainer = [sys.executable, str(Path(__file__).with_name("restarted_trainer.py"))]
        subprocess.run([*trainer, "make", folder], check=True)
        programs = {
            "PyTorch": [sys.executable, __file__, "job", f"{folder}/torch"],
            "Trainer": [*trainer, "train", folder],
        }
        for name, program in programs.items():
            lines = restarts_of(launcher, program, "begins")
            pairs = [(total, float(line.split()[1])) for total, line in lines]
            seconds |= {
                f"{name}, to the start of its first step": [total for total, _ in pairs],
                f"{name}, its imports and set-up": [set_up for _, set_up in pairs],
                f"{name}, the rest": [total - set_up for total, set_up in pairs],
            }
    record("restart", seconds)
    for name, each in seconds.items():
        print(f"{name:45}{summary(each, 1e-3)} ms", flush=True)


def time_steps(name: str, stage: int, machines: int) -> dict[str, list[float]]:
    """The call is timed right after a step, where it waits for the step's background work."""
    model, optimizer, step = make_training(name, stage)
    in_call: list[float] = []

    def with_snapshot() -> None:
        step()
        start = time.perf_counter()
        shardwise.torch.snapshot(model, optimizer, extra=1)
        in_call.append(time.perf_counter() - start)

    # The warm-up lasts until all memory for snapshots has been allocated. Across machines that
    # takes two slow backups and their rests, and a turn is as long as a later backup and its rest.
    steps_a_backup = 20 if WORKLOADS[name].is_mixed else 10
    warm_ups, calls, turns = (3, 1, 21) if machines == 1 else (80, steps_a_backup, 5)
    for _ in range(warm_ups):
        with_snapshot()
    times = race({"with": with_snapshot, "without": step}, calls, turns, leaves_work=True)
    return times | {"snapshot": in_call[warm_ups:]}


def steps() -> None:
    dist.init_process_group("gloo")
    machines = int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"])
    # Without the instructions for it, a step in bf16 is so slow that it would flatter snapshots.
    names = ["llama", "llama_bf16"] if "bf16" in Path("/proc/cpuinfo").read_text() else ["llama"]
    for name, stage in itertools.product(names, (2, 3) if machines == 1 else (2,)):
        times = time_steps(name, stage, machines)
        if dist.get_rank() == 0:
            record("snapshot", times, workload=name, stage=stage, machines=machines)
            for rival, each in times.items():
                print(f"{name}, stage {stage}, {rival:10}{summary(each, 1e-3)} ms", flush=True)


{"kills": kills, "job": job, "steps": steps}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
