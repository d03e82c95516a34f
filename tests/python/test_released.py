"""What the releases of the PyTorch layer have saved still loads.

`python test_released.py RELEASE FOLDER` writes a release's samples. See tests/release/README.md.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest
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


def save_as_release_1_0(rank, folder):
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


SAMPLES_OF_1_1 = RELEASE / "1.1"
STORED_TYPES = [
    *WIDENED,
    *(torch.uint32, torch.uint64, torch.complex128, torch.float8_e5m2, torch.float8_e4m3fnuz),
    *(torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
]
# There are so many that two ranks each have a part.
SIGNS = torch.tensor([1.0, -1] * 65)


def with_adapter(start, base=1):
    model = Weights(w=start * SIGNS, base=base * torch.arange(130.0))
    model.base.requires_grad_(False)
    return model, torch.optim.AdamW([model.w], 0.1 * start)


def train_adapter(model, optimizer, gradients):
    """The elements of a gradient have one magnitude, so 8-bit codes hold its moments exactly."""
    for gradient in gradients:
        model(w=gradient * SIGNS).backward()
        optimizer.step()
        optimizer.zero_grad()


def expect_adapter_to_go_on(model, optimizer, tolerance=1e-6):
    plain, plain_optimizer = with_adapter(1)
    train_adapter(plain, plain_optimizer, [4, -1, 2])
    train_adapter(model, optimizer, [2])
    if state := swt.full_state_dict(model):
        torch.testing.assert_close(state["w"], plain.w.detach(), rtol=0, atol=tolerance)
        assert state["base"].tolist() == list(range(130))


def bytes_for(dtype, first):
    values = torch.arange(first, first + 16, dtype=torch.uint8)
    return values % 2 if dtype == torch.bool else values


def with_stored_types(first):
    model = Weights(w=[1])
    for number, dtype in enumerate(STORED_TYPES):
        buffer, frozen = (bytes_for(dtype, first + number).view(dtype) for _ in range(2))
        model.register_buffer(f"b{number}", buffer)
        model.register_parameter(f"p{number}", torch.nn.Parameter(frozen, False))
    return model, torch.optim.SGD([model.w], 1)


def save_as_release_1_1(rank, folder):
    model, optimizers = swt.shard(*make(1, WITH_MUON))
    train(model, optimizers, [0, 1])
    swt.save(folder / "optimizers", model, optimizers, extra={"rank": rank}, keep_last=1)
    swt.save(folder / "types", *swt.shard(*with_stored_types(1), 3))

    model, optimizer = swt.shard(*with_adapter(1), 3, state_bits=8, compute_dtype=torch.bfloat16)
    train_adapter(model, optimizer, [4, -1])
    swt.save(folder / "8-bit", model, optimizer)

    model, optimizer = swt.shard(*with_adapter(1), 3)
    swt.resume(folder / "stopped", model, optimizer)
    train_adapter(model, optimizer, [4, -1])
    swt.save(folder / "skip-frozen", model, optimizer, skip_frozen=True)
    torch.manual_seed(rank)
    swt.snapshot(model, optimizer, extra={"step": 2})
    # The launcher writes the snapshot of a job that fails.
    swt.full_state_dict(model)
    raise InterruptedError


@pytest.mark.parametrize(
    "name", ["optimizers", "types", "8-bit", "skip-frozen", "stopped/snapshot"]
)
def test_a_sample_of_1_1_is_whole(name):
    with shardwise.Checkpoint(SAMPLES_OF_1_1 / name) as sample:
        sample.verify()
        assert sample.ranks == 2


def test_several_optimizers_of_1_1_resume_with_each_ranks_extra_and_their_rotation(tmp_path):
    folder = shutil.copytree(SAMPLES_OF_1_1 / "optimizers", tmp_path / "optimizers")
    plain, optimizers = make(1, WITH_MUON)
    train(plain, optimizers, [0, 1, 2])

    @on_ranks(3)
    def _(rank):
        model, optimizers = swt.shard(*make(7, WITH_MUON), 3)
        assert swt.load(folder, model, optimizers) == {"rank": rank % 2}
        train(model, optimizers, [2])
        expect_values(model, **{name: p.tolist() for name, p in plain.named_parameters()})
        swt.save(tmp_path / "next", model, optimizers, keep_last=1)

    assert os.listdir(tmp_path) == ["next"]


def test_the_types_of_1_1_keep_their_bits():
    @on_ranks(3)
    def _(rank):
        model, optimizer = swt.shard(*with_stored_types(0), 3)
        swt.load(SAMPLES_OF_1_1 / "types", model, optimizer)
        with swt.gathered(model):
            for number, dtype in enumerate(STORED_TYPES):
                for values in (getattr(model, f"b{number}"), getattr(model, f"p{number}")):
                    assert values.dtype == dtype
                    assert values.view(torch.uint8).equal(bytes_for(dtype, 1 + number))


def test_the_8_bit_state_of_1_1_resumes_in_8_bits_and_in_32():
    @on_ranks(3)
    def _(rank):
        for bits in (8, 32):
            options = {"state_bits": bits, "compute_dtype": torch.bfloat16}
            model, optimizer = swt.shard(*with_adapter(7, base=0), 2, **options)
            swt.load(SAMPLES_OF_1_1 / "8-bit", model, optimizer)
            # Each of three steps may round a master weight below 1 by 2 ** -15.
            expect_adapter_to_go_on(model, optimizer, 1e-4)


def test_an_adapter_of_1_1_resumes_on_its_own_base_only():
    @on_ranks(3)
    def _(rank):
        with pytest.raises(shardwise.ArgumentError, match="frozen"):
            swt.load(SAMPLES_OF_1_1 / "skip-frozen", *swt.shard(*with_adapter(7, base=2)))
        model, optimizer = swt.shard(*with_adapter(7))
        swt.load(SAMPLES_OF_1_1 / "skip-frozen", model, optimizer)
        expect_adapter_to_go_on(model, optimizer)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_snapshot_that_the_launcher_of_1_1_wrote_resumes(ranks, tmp_path):
    folder = shutil.copytree(SAMPLES_OF_1_1 / "stopped", tmp_path / "stopped")

    @on_ranks(ranks)
    def _(rank):
        model, optimizer = swt.shard(*with_adapter(7, base=0))
        torch.manual_seed(9)
        assert swt.resume(folder, model, optimizer) == {"step": 2}
        # Only the same number of ranks gets the random generators back.
        generator = torch.Generator().manual_seed(rank if ranks == 2 else 9)
        assert torch.rand(4).equal(torch.rand(4, generator=generator))
        expect_adapter_to_go_on(model, optimizer)


if __name__ == "__main__":
    save = {"1.0": save_as_release_1_0, "1.1": save_as_release_1_1}[sys.argv[1]]
    with contextlib.suppress(InterruptedError):
        on_ranks(2, lambda rank: save(rank, Path(sys.argv[2])))
