"""What earlier versions of the PyTorch layer saved still loads.

`python test_released.py FOLDER` made it: torch-muon with the last version that wrote
optimizers.json, and the rest with 1.0.
"""

import os
import shutil
import sys
from pathlib import Path

import torch

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import STAGES, Weights, expect_values

RELEASE = Path(__file__).parents[1] / "release"
WIDENED = [torch.bool, torch.int8, torch.int16, torch.uint16, torch.float8_e4m3fn, torch.complex64]


WITH_MUON = torch.optim.AdamW, torch.optim.Muon, torch.optim.Adafactor


def make(start, kinds=(torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor)):
    """By default an optimizer that is fused, one that steps shards, and one of whole tensors."""
    model = Weights(**{name: start * torch.arange(4.0).view(2, 2) for name in "abc"})
    model.register_buffer("turns", torch.tensor([start * 1j]))
    return model, [
        kind([p], 0.1 * start) for kind, p in zip(kinds, model.parameters(), strict=True)
    ]


def train(model, optimizers, steps):
    for step in steps:
        model(**dict.fromkeys("abc", torch.tensor([[1.0, -2], [3, 4]]) + step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def with_widened_types(start):
    """It saved these in wider types, and frozen weights under mixed precision in 16 bits."""
    model = Weights(w=[start], frozen=[start + 0.5])
    model.frozen.requires_grad_(False)
    for number, dtype in enumerate(WIDENED):
        values = (torch.arange(6.0).view(2, 3) * start).to(dtype)
        model.register_buffer(f"b{number}", values * 1j if dtype.is_complex else values)
        model.register_parameter(f"p{number}", torch.nn.Parameter(values.clone(), False))
    return model, torch.optim.SGD([model.w], 1)


def recurrent():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.RNN(2, 2))
    for number, param in enumerate(model.parameters()):
        torch.nn.init.constant_(param, number / 8)
    return model


def save_whole_model(rank, folder):
    """Its pickle names the hooks of stage 3, of mixed precision and of a recurrent layer."""
    model = recurrent()
    optimizer = torch.optim.SGD(model.parameters())
    swt.shard(model, optimizer, 3, units=[torch.nn.Linear], mixed_precision=True)
    with swt.gathered(model):
        if rank == 0:
            torch.save(model, folder / "torch-model.pt")


def save(rank, folder):
    save_whole_model(rank, folder)
    swt.save(folder / "torch-widened", *swt.shard(*with_widened_types(3), mixed_precision=True))
    model, optimizers = swt.shard(*make(1))
    train(model, optimizers, [0, 1])
    swt.save(folder / "torch-checkpoint", model, optimizers, extra={"step": 2})
    model, optimizers = swt.shard(*make(1, WITH_MUON))
    train(model, optimizers, [0, 1])
    swt.save(folder / "torch-muon", model, optimizers, extra=rank)


def test_a_checkpoint_of_the_first_release_resumes():
    plain, optimizers = make(1)
    train(plain, optimizers, [0, 1, 2])

    @on_ranks(3)
    def _(rank):
        model, optimizers = swt.shard(*make(7), 3)
        assert swt.load(RELEASE / "torch-checkpoint", model, optimizers) == {"step": 2}
        train(model, optimizers, [2])
        expect_values(model, **{name: p.tolist() for name, p in plain.named_parameters()})
        assert model.turns == 1j


def test_a_folder_with_a_list_of_optimizers_resumes_and_is_saved_over(tmp_path):
    folder = shutil.copytree(RELEASE / "torch-muon", tmp_path / "saved")
    assert shardwise.latest_checkpoint(tmp_path) == folder
    with shardwise.Checkpoint(folder) as old:
        old.verify()
        assert (old.ranks, {param.name for param in old.params}) == (2, {*"abc", "turns"})
    plain, optimizers = make(1, WITH_MUON)
    train(plain, optimizers, [0, 1, 2, 3])

    @on_ranks(2)
    def _(rank):
        for step in (2, 3):
            model, optimizers = swt.shard(*make(7, WITH_MUON), step)
            assert swt.load(folder, model, optimizers) == rank
            train(model, optimizers, [step])
            swt.save(folder, model, optimizers, extra=rank)
        expect_values(model, **{name: p.tolist() for name, p in plain.named_parameters()})

    assert [name for name in os.listdir(folder) if not name.startswith("shard")] == []


def test_a_whole_model_that_the_first_release_pickled_is_a_plain_one():
    model = torch.load(RELEASE / "torch-model.pt", weights_only=False).float()
    with model.no_sync():
        torch.testing.assert_close(model(torch.eye(2)), recurrent()(torch.eye(2)))


@STAGES
def test_types_that_the_first_release_widened_load_as_they_were(stage):
    @on_ranks(3)
    def _(rank):
        model, optimizer = swt.shard(*with_widened_types(0), stage, mixed_precision=True)
        swt.load(RELEASE / "torch-widened", model, optimizer)
        state, expected = swt.full_state_dict(model), with_widened_types(3)[0].state_dict()
        assert rank or torch.testing.assert_close(state, expected, rtol=0, atol=0) is None


if __name__ == "__main__":
    on_ranks(2, lambda rank: save(rank, Path(sys.argv[1])))
