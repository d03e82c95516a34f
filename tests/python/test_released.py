"""What the PyTorch layer of 1.0 saved still loads. `python test_released.py FOLDER` made it."""

import sys
from pathlib import Path

import torch

import shardwise.torch as swt
from ranks import on_ranks
from training import Weights, expect_values

SAVED = Path(__file__).parents[1] / "release" / "torch-checkpoint"


def make(start):
    """An optimizer that is fused, one that steps shards, and one that needs whole tensors."""
    model = Weights(**{name: start * torch.arange(4.0).view(2, 2) for name in "abc"})
    model.register_buffer("turns", torch.tensor([start * 1j]))
    kinds = torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor
    return model, [
        kind([p], 0.1 * start) for kind, p in zip(kinds, model.parameters(), strict=True)
    ]


def train(model, optimizers, steps):
    for step in steps:
        model(**dict.fromkeys("abc", torch.tensor([[1.0, -2], [3, 4]]) + step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def save(rank, folder):
    model, optimizers = swt.shard(*make(1))
    train(model, optimizers, [0, 1])
    swt.save(folder, model, optimizers, extra={"step": 2})


def test_a_checkpoint_of_the_first_release_resumes():
    plain, optimizers = make(1)
    train(plain, optimizers, [0, 1, 2])

    @on_ranks(3)
    def _(rank):
        model, optimizers = swt.shard(*make(7), 3)
        assert swt.load(SAVED, model, optimizers) == {"step": 2}
        train(model, optimizers, [2])
        expect_values(model, **{name: p.tolist() for name, p in plain.named_parameters()})
        assert model.turns == 1j


if __name__ == "__main__":
    on_ranks(2, lambda rank: save(rank, sys.argv[1]))
