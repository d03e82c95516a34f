"""The peak memory of a rank in a training step, which it prints in MiB.

    memory.py WORKLOAD RANKS RIVAL...

It is a program of its own, since malloc reads its settings when a process starts.
"""

import json
import re
import sys
import threading
from pathlib import Path

import torch
from rivals import import_deepspeed, make_step
from workloads import WORKLOADS

from ranks import on_two_cores


def mebibytes() -> float:
    """This process's share of its anonymous and shared pages."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", text))) / 1024


def peak_of(rank: int, rival: str) -> float:
    """On the rank that has most, over the third and fourth steps."""
    torch.distributed.barrier()  # A rank's share of the parent's pages depends on the others.
    before = mebibytes()
    step = make_step(rival, workload)
    step(), step()
    peak, is_over = torch.tensor(0.0), threading.Event()

    def sample() -> None:
        while not is_over.wait(0.005):
            peak.clamp_(min=mebibytes() - before)

    sampler = threading.Thread(target=sample)
    sampler.start()
    step(), step()
    is_over.set()
    sampler.join()
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return peak.item()


workload, ranks, rivals = WORKLOADS[sys.argv[1]], int(sys.argv[2]), sys.argv[3:]
workload.block()  # What it imports is no rival's memory.
if any(rival.startswith("deepspeed") for rival in rivals):
    import_deepspeed()
print(json.dumps({rival: on_two_cores(peak_of, rival, ranks=ranks) for rival in rivals}))
