"""Between machines, under torchrun: collectives beside Gloo, or a training step beside DDP on Gloo.

machines.py LINK

LINK is "unlimited", for the collectives, or the rate to which the link is shaped, for the step.
With "compress" it is the step with each codec beside the exact one, on whatever link there is.
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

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


def trainer(name: str, compress: str | None = None) -> Callable[[], float]:
    """Returns a function that takes a step of a model with 2.1 million parameters."""
    torch.manual_seed(0)
    model = plain = Transformer(WORDS, width=256, layers=2, heads=4)
    if name == "Shardwise":
        model, optimizer = shardwise.torch.shard(
            model, AdamW(model.parameters(), LR), 2, compress=compress
        )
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


def sent_bytes() -> int:
    """What this machine has sent, with all headers, once every rank has come here."""
    dist.barrier()
    return int(Path("/proc/thread-self/net/dev").read_text().partition("eth0:")[2].split()[8])


def race_codecs() -> None:
    codecs = {"int8": "int8", "int4": "int4", "exact": None}
    steps = {name: trainer("Shardwise", codec) for name, codec in codecs.items()}
    losses = [[step() for _ in range(3)] for step in steps.values()]
    torch.testing.assert_close(losses[:2], [losses[2]] * 2, rtol=0.01, atol=0)
    sent = {}
    for name, step in steps.items():
        before = sent_bytes()
        for _ in range(4):
            step()
        sent[name] = (sent_bytes() - before) / 4
    times = race(steps, 3, turns=9)
    if dist.get_rank() == 0:
        record("compress", times, link_bytes=sent)


dist.init_process_group("gloo")
if sys.argv[1] == "unlimited":
    race_collectives("machines_torch", [8, *(16 << power for power in range(0, 23, 2))], turns=5)
elif sys.argv[1] == "compress":
    race_codecs()
else:
    race_steps(sys.argv[1])
dist.barrier()
dist.destroy_process_group()
