"""A training step of GPT-2 on one rank, beside plain PyTorch with fused AdamW.

The host's time is that of a step on a few tokens, for which the GPU never makes it wait. Where the
host's share of the real step nears 100%, faster kernels gain nothing.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch_support import DEVICE, IS_TINY, print_row, race
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import shardwise.torch

PEER = "fused AdamW"
SHAPE = {"n_layer": 2, "n_embd": 24, "vocab_size": 100} if IS_TINY else {}
CONFIG = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, **SHAPE)


def trainer(stage: int | None) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes a step in bf16 autocast and gives its loss."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(CONFIG).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), foreach=True)
    if stage is not None:
        model, optimizer = shardwise.torch.shard(model, optimizer, stage, units=GPT2Block)
        clip = optimizer.clip_grad_norm_

    def step(tokens: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


steps = {PEER: trainer(None), "stage 2": trainer(2), "stage 3": trainer(3)}
batch = torch.randint(CONFIG.vocab_size, (2, 16) if IS_TINY else (8, 1024), device=DEVICE)
losses = {name: [step(batch).item() for _ in range(3)] for name, step in steps.items()}
for each in losses.values():
    torch.testing.assert_close(each, losses[PEER], rtol=2e-3, atol=0)

whole, host = (
    race({name: functools.partial(step, tokens) for name, step in steps.items()})
    for tokens in (batch, batch[:1, :8])
)
for name in ("stage 2", "stage 3"):
    print_row(f"GPT-2 step, {name}", whole[name], PEER, whole[PEER])
    print_row(f"GPT-2 step, {name}, the host's time", host[name], PEER, host[PEER])
shares = (f"{name} {min(host[name] / whole[name], 1):.0%}" for name in steps)
print("figure", "the host's share of a GPT-2 step", ", ".join(shares), sep="\t")
