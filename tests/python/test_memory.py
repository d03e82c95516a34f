"""The memory that stage 3 leaves to the activations on the CPU."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise.torch as swt
from ranks import on_ranks
from training import Weights, sgd

MIB = 1 << 20
M_MMAP_THRESHOLD = -3


def shared_bytes():
    """Of all ranks together, since each one's share moves with what the others have mapped."""
    dist.barrier()
    text = Path("/proc/self/smaps_rollup").read_text()
    total = torch.tensor(1024 * int(re.search(r"Pss_Shmem: *(\d+)", text)[1]))
    dist.all_reduce(total)
    return total.item()


class Wide(nn.Module):
    """It has 64 MiB of weights, and saves an activation that malloc gives straight back."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
        self.head = nn.Linear(2048, 1)
        self.at_loss = 0

    def forward(self, x):
        x = self.layers(x).expand(16384, -1).exp()
        self.at_loss = shared_bytes()
        return self.head(x).mean()


@pytest.mark.parametrize("clears", ["optimizer", "model"])
def test_only_one_copy_of_the_weights_is_left_when_the_loss_is_computed(clears):
    @on_ranks(2)
    def _(rank):
        # By default malloc keeps a varying number of freed gradients. If it keeps about as much as
        # the activation has, the peak is no longer at the loss, and the engine lends nothing.
        assert ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MIB)
        dist.init_process_group("shardwise")
        before, model = shared_bytes(), Wide()
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters(), 1e-4), 3)
        for _ in range(4):
            model(torch.ones(1, 2048)).backward()
            optimizer.step()
            (optimizer if clears == "optimizer" else model).zero_grad()
            optimizer.engine.wait()  # The engine's own thread gives the pages back.
            # The sums would add 64 MiB, and so would the gradients in flight.
            assert 64 * MIB <= model.at_loss - before < 96 * MIB


@pytest.mark.parametrize("stage", [2, 3])
def test_a_gradient_that_only_another_tensor_holds_keeps_its_values(stage):
    @on_ranks(1)
    def _(rank):
        model, holder = Weights(w=[0.0]), nn.Parameter(torch.zeros(1))
        model, optimizer = swt.shard(model, sgd(model), stage)
        model(w=3.0).backward()
        holder.grad = model.w.grad
        optimizer.zero_grad()
        model(w=5.0).backward()
        assert [holder.grad.item(), model.w.grad.item()] == [3, 5]
