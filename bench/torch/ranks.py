"""Two ranks with a core each, and rivals that take turns on them.

With UNPINNED in the environment they share both cores.
"""

import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwise
import shardwise.torch


def on_two_cores(body: Callable[..., Any], *args: Any, ranks: int = 2) -> Any:
    """The default group is Gloo's."""

    def rank_main(rank: int) -> Any:
        cores = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, cores if "UNPINNED" in os.environ else [cores[rank % 2]])
        os.environ.update(GLOO_SOCKET_IFNAME="lo", SHARDWISE_THREADS="1")
        dist.init_process_group("gloo")
        result = body(rank, *args)
        dist.barrier()
        return result

    return shardwise.spawn(rank_main, ranks, start_method="fork")


def race(
    rivals: Mapping[str, Callable[[], object]],
    calls: int,
    turns: int = 7,
    clock: Callable[[], float] = time.perf_counter,
    *,
    leaves_work: bool = False,
) -> dict[str, list[float]]:
    """The seconds of a call on the slower rank, in each turn.

    A turn of several calls begins with an untimed one, which warms the caches. With `leaves_work`,
    which says that a call may leave work in the background, every turn does. A rival then pays for
    what its own last call has left, and not for what another rival's has.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(turns):
        for name, call in rivals.items():
            if calls > 1 or leaves_work:
                call()
            start = clock()
            for _ in range(calls):
                call()
            seconds = torch.tensor((clock() - start) / calls)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            times[name].append(seconds.item())
    return times


def summary(times: list[float], unit: float) -> str:
    low, middle, high = (x / unit for x in (min(times), statistics.median(times), max(times)))
    return f"{middle:10.1f} ({low:.1f} to {high:.1f})"


def process_seconds() -> float:
    """Returns the time since this process was forked."""
    forked = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - forked / os.sysconf("SC_CLK_TCK")


def record(bench: str, seconds: Mapping[str, list[float]], **facts: object) -> None:
    """As in record.hpp."""
    if path := os.environ.get("BENCH_RECORDS"):
        with open(path, "a") as file:
            print(json.dumps({**facts, "bench": bench, "seconds": seconds}), file=file)
