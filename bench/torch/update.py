"""Unscale, clip, AdamW and a cast on GPT-2's tensors, beside PyTorch on as many threads."""

import os
import timeit
from collections.abc import Callable

import torch
from torch import Tensor
from torch_updates import gpt2_tensors, updates

import shardwise as sw
from ranks import record, summary


def our_update(threads: int, *lists: list[Tensor]) -> Callable[[], None]:
    context = sw.Context(threads=threads)
    params, grads, copies, moment1, moment2 = (sw.TensorList(context, each) for each in lists)
    steps = torch.zeros(len(lists[0]), dtype=torch.int64)
    norm, scale = torch.zeros(1, dtype=torch.float64), torch.ones(1)

    def update() -> None:
        grads.norm(norm)
        state = {"moment1": moment1, "moment2": moment2, "copies": copies}
        sw.update(
            params, grads, sw.adamw(), steps, norm=norm, loss_scale=scale, max_norm=1, **state
        )

    return update


def compare(threads: int) -> None:
    torch.set_num_threads(threads)
    params, grads = gpt2_tensors("cpu"), gpt2_tensors("cpu")
    own = [param.clone() for param in params]
    casts, own_casts = ([param.bfloat16() for param in params] for _ in range(2))
    moments = ([torch.zeros_like(param) for param in params] for _ in range(2))
    rivals = {"Shardwise": our_update(threads, own, grads, own_casts, *moments)}
    rivals |= updates(params, grads, casts)

    rivals["Shardwise"]()
    rivals["folded"]()
    torch.testing.assert_close(own, params)
    torch.testing.assert_close(own_casts, casts)
    rivals["foreach"]()
    turns = [[timeit.timeit(call, number=1) for call in rivals.values()] for _ in range(7)]
    times = dict(zip(rivals, map(list, zip(*turns, strict=True)), strict=True))
    record("update", times, threads=threads)
    for name, each in times.items():
        print(f"{threads} threads, {name:10}{summary(each, 1e-3)} ms", flush=True)


for count in sorted({1, len(os.sched_getaffinity(0))}):
    compare(count)
