"""Between machines, under torchrun: collectives beside Gloo, or a training step beside DDP on Gloo.

machines.py LINK

LINK is "unlimited", for the collectives, or the rate to which the link is shaped, for the step.
"""

import itertools
import statistics
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from sweep import race_collectives
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW
from transformer import Transformer

import shardwise.torch
from ranks import race, record, summary

WORDS, TOKENS, LR = 2048, 64, 1e-4


def trainer(name: str) -> Callable[[], float]:
    """Returns a function that takes a step of a model with 2.1 million parameters."""
    torch.manual_seed(0)
    model = plain = Transformer(WORDS, width=256, layers=2, heads=4)
    if name == "Shardwise":
        model, optimizer = shardwise.torch.shard(model, AdamW(model.parameters(), LR), 2)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = AdamW(model.parameters(), LR, fused=True)
    seeds = itertools.count(dist.get_rank(), dist.get_world_size())

    def step() -> float:
        generator = torch.Generator().manual_seed(next(seeds))
        tokens = torch.randint(WORDS, (1, TOKENS), generator=generator)
        loss = nn.functional.cross_entropy(model(tokens)[0], tokens[0].roll(-1))
        loss.backward()
        if name == "Shardwise":
            optimizer.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(plain.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def race_steps(link: str) -> None:
    steps = {name: trainer(name) for name in ("Shardwise", "DDP")}
    ours, theirs = ([step() for _ in range(3)] for step in steps.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    times = race(steps, 3, turns=9)
    if dist.get_rank() == 0:
        record("machines_step", times, link=link, ranks=dist.get_world_size())
        ratio = statistics.median(times["DDP"]) / statistics.median(times["Shardwise"])
        print(
            *(f"{name} {summary(each, 1e-3)} ms" for name, each in times.items()), f"{ratio:.2f}x"
        )


dist.init_process_group("gloo")
if sys.argv[1] == "unlimited":
    race_collectives("machines_torch", [8, *(16 << power for power in range(0, 23, 2))], turns=5)
else:
    race_steps(sys.argv[1])
dist.barrier()
dist.destroy_process_group()
