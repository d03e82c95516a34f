"""A whole training step of a transformer with 49 million parameters, beside the peers.

step.py [RIVAL...]
"""

import itertools
import re
import statistics
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW
from transformer import Transformer

import shardwise.torch
from ranks import on_two_cores, race, record, summary

WORDS, TOKENS, LR = 8192, 64, 1e-4
PEERS = {"stage2": ["ddp", "ddp_zero", "fairscale"], "stage3": ["fsdp2"]}


def trainer(name: str, rank: int) -> Callable[[], float]:
    """Returns a function that takes a step and gives its loss."""
    torch.manual_seed(0)
    model = plain = Transformer(WORDS, width=768, layers=6, heads=12)

    def clip() -> object:
        return nn.utils.clip_grad_norm_(plain.parameters(), 1.0, foreach=True)

    if name in PEERS:
        optimizer = AdamW(model.parameters(), LR)
        model, optimizer = shardwise.torch.shard(model, optimizer, int(name[-1]))
    elif name == "fairscale":
        optimizer = OSS(model.parameters(), AdamW, lr=LR, fused=True)
        model = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)  # For one machine.
    elif name == "fsdp2":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*plain.layers, plain):
            fully_shard(module, mesh=mesh)
        optimizer = AdamW(model.parameters(), LR, fused=True)
    elif name == "alone":  # Forward and backward, as a floor.
        optimizer = torch.optim.SGD(model.parameters())
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = (
            AdamW(model.parameters(), LR, fused=True)
            if name == "ddp"
            else ZeroRedundancyOptimizer(model.parameters(), AdamW, lr=LR, fused=True)
        )
    own_clip = getattr(optimizer, "clip_grad_norm_", getattr(optimizer, "clip_grad_norm", None))
    seeds = itertools.count(rank, 2)

    def step() -> float:
        generator = torch.Generator().manual_seed(next(seeds))
        tokens = torch.randint(WORDS, (1, TOKENS), generator=generator)
        loss = nn.functional.cross_entropy(model(tokens)[0], tokens[0].roll(-1))
        loss.backward()
        if name != "alone":
            own_clip(1.0) if own_clip else clip()
            optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def times_of(rank: int, names: list[str]) -> dict[str, list[float]]:
    steps = {name: trainer(name, rank) for name in names}
    losses = {name: [step() for _ in range(3)] for name, step in steps.items() if name != "alone"}
    for name, each in losses.items():
        torch.testing.assert_close(each, losses[names[0]], rtol=0, atol=1e-3, msg=name)
    return race(steps, 1, turns=25)


def mebibytes() -> float:
    """This process's share of its anonymous and shared pages."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", text))) / 1024


def peak_of(rank: int, name: str) -> float:
    """On the rank that has more, over the third and fourth steps."""
    before = mebibytes()
    step = trainer(name, rank)
    step(), step()
    peak, is_over = torch.tensor(0.0), threading.Event()

    def sample() -> None:
        while not is_over.wait(0.02):
            peak.clamp_(min=mebibytes() - before)

    sampler = threading.Thread(target=sample)
    sampler.start()
    step(), step()
    is_over.set()
    sampler.join()
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    return peak.item()


names = sys.argv[1:] or [*PEERS, *itertools.chain(*PEERS.values()), "alone"]
times = on_two_cores(times_of, names)
peaks = {name: on_two_cores(peak_of, name) for name in names}
record("step", times, mebibytes=peaks)
for name in names:
    ours = next((own for own, peers in PEERS.items() if name in peers and own in names), None)
    ratio = ours and statistics.median(times[name]) / statistics.median(times[ours])
    print(
        f"{name:10}{summary(times[name], 1e-3):32} ms {peaks[name]:6.0f} MiB",
        f"  {ours} is {ratio:.2f}x as fast" if ours else "",
        flush=True,
    )
