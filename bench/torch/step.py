"""A whole training step beside the peers, in time and in memory.

step.py WORKLOAD...
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from rivals import import_deepspeed, make_step
from workloads import WORKLOADS

from ranks import on_two_cores, race, record, summary

ON_LLAMA = ["stage2", "ddp", "deepspeed2", "stage3", "fsdp2", "deepspeed3"]
# The rivals on each workload, and the number of turns.
RACES = {
    "llama": (ON_LLAMA, 7),
    "llama_bf16": (ON_LLAMA, 9),
    "short": (["stage2", "ddp", "ddp_zero", "fairscale", "stage3", "fsdp2", "alone"], 25),
    "many_tensors": (["stage2", "stage3", "ddp", "alone"], 101),
}
# With this, malloc gives every tensor back to the system as soon as it is freed.
EAGER_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def times_of(rank: int, name: str) -> dict[str, list[float]]:
    rivals, turns = RACES[name]
    steps = {rival: make_step(rival, WORKLOADS[name]) for rival in rivals}
    losses = {rival: [step() for _ in range(3)] for rival, step in steps.items()}
    for rival in losses.keys() - {"alone"}:
        torch.testing.assert_close(losses[rival], losses[rivals[0]], rtol=0, atol=1e-3, msg=rival)
    clock = time.process_time if name == "many_tensors" else time.perf_counter
    return race(steps, 1, turns, clock, leaves_work=True)  # Stage 3 gives back its idle pages.


def record_peaks(name: str, rivals: list[str], *, ranks: int, is_eager: bool) -> None:
    command = [sys.executable, str(Path(__file__).with_name("memory.py")), name, str(ranks)]
    settings = {**os.environ, **(EAGER_MALLOC if is_eager else {})}
    output = subprocess.check_output([*command, *rivals], env=settings, text=True)
    peaks = json.loads(output.splitlines()[-1])
    record("peak", {}, workload=name, ranks=ranks, is_eager=is_eager, mebibytes=peaks)
    rounded = ", ".join(f"{rival} {peak:.0f}" for rival, peak in peaks.items())
    print(f"{name}, MiB on {ranks} ranks{', eager malloc' * is_eager}: {rounded}", flush=True)


for name in sys.argv[1:]:
    is_llama = name.startswith("llama")
    if is_llama:
        import_deepspeed()
    times = on_two_cores(times_of, name)
    record("step", times, workload=name)
    for rival, each in times.items():
        print(f"{name}, {rival:10}{summary(each, 1e-3)} ms", flush=True)
    if name != "many_tensors":
        record_peaks(name, RACES[name][0], ranks=2, is_eager=is_llama)
    if is_llama:
        for ranks, is_eager in (2, False), (4, True), (4, False):
            record_peaks(name, ["stage3", "fsdp2"], ranks=ranks, is_eager=is_eager)
