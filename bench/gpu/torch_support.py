"""Timing PyTorch on a GPU. The programs print rows for the table of tools/gpu-kit."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch

# With the argument "tiny" a program only shows that it runs, on the CPU.
IS_TINY = "tiny" in sys.argv
DEVICE = "cpu" if IS_TINY else "cuda"


def race(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Returns the median seconds of a call of each. They take turns, and the first is not timed."""
    calls, turns = (1, 2) if IS_TINY else (10, 8)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(turns):
        for name, call in rivals.items():
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            torch.get_device_module(DEVICE).synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def print_row(work: str, ours: float, peer: str, theirs: float, target: float = 0) -> None:
    """The target is the least speed-up; 0 for none."""
    print("time", work, ours, peer, theirs, target, sep="\t", flush=True)
