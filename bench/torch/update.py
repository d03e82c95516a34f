"""Unscale, clip, AdamW and a cast on GPT-2's tensors, beside PyTorch on as many threads."""

import os
import timeit

import torch
from torch_updates import checked_updates

from ranks import record, summary


def compare(threads: int) -> None:
    torch.set_num_threads(threads)
    rivals = checked_updates("cpu", threads=threads)
    rivals["foreach"]()
    turns = [[timeit.timeit(call, number=1) for call in rivals.values()] for _ in range(7)]
    times = dict(zip(rivals, map(list, zip(*turns, strict=True)), strict=True))
    record("update", times, threads=threads)
    for name, each in times.items():
        print(f"{threads} threads, {name:10}{summary(each, 1e-3)} ms", flush=True)


for count in sorted({1, len(os.sched_getaffinity(0))}):
    compare(count)
