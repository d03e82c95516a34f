import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import (
    ANY_DEVICE,
    Net,
    Weights,
    adamw,
    expect_values,
    expect_weights,
    seeded,
    sgd,
    sharded,
    train,
)


@pytest.mark.parametrize("saved_at, size, stage", [(2, 1, 0), (1, 3, 3), (3, 8, 1)])
def test_resumes_on_other_ranks_at_another_stage(saved_at, size, stage, tmp_path):
    def make(stage, lr):
        model = Weights(w=[1, 2, 3, 4, 5])
        return swt.shard(model, torch.optim.AdamW(model.parameters(), lr, weight_decay=0), stage)

    def step(model, optimizer, scaler, gradient):
        scaler.scale(model(w=gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    @on_ranks(2)
    def _(rank):
        model, optimizer = make(saved_at, 0.1)
        scaler = swt.ShardedGradScaler("cpu", init_scale=8)
        for gradient in ([1, 2, 3, 4, 5], [5, 4, 3, 2, 1]):
            step(model, optimizer, scaler, gradient)
        swt.save(tmp_path, model, optimizer, extra=scaler.state_dict(), background=True)

    @on_ranks(size)
    def _(rank):
        model, optimizer = make(stage, 7.0)
        scaler = swt.ShardedGradScaler("cpu")
        scaler.load_state_dict(swt.load(tmp_path, model, optimizer))
        step(model, optimizer, scaler, [1, -1, 1, -1, 1])
        expect_values(model, w=[0.736282, 1.744621, 2.710099, 3.750416, 4.746478])
        assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (8, 3)


@ANY_DEVICE
@pytest.mark.parametrize("saved_at, stage", [(2, 3), (3, 1)])
def test_training_that_is_saved_and_loaded_matches_one_process(saved_at, stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, saved_at)
        train(model, optimizer, [rank], range(2))
        swt.save(tmp_path, model, optimizer, background=True)

    @on_ranks(1)
    def _(rank):
        model, optimizer = sharded(Net, adamw, stage, seed=1)
        swt.load(tmp_path, model, optimizer)
        train(model, optimizer, range(2), range(2, 4))
        train(plain := seeded(Net), adamw(plain), range(2), range(4))
        expect_weights(model, plain, 1e-5)


class Stateful(nn.Module):
    """It has every kind of state besides trained parameters."""

    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full([3, 2], value / 3).T)
        self.codes = nn.Parameter(torch.tensor([-value], dtype=torch.int8), requires_grad=False)
        self.register_buffer("count", torch.tensor(2**24 + value))
        self.register_buffer("mask", torch.tensor([value == 1, True]))
        self.register_buffer("turns", torch.tensor([value * 1j]))
        self.register_buffer("ids", torch.tensor([value, 5]).expand(3, 2))
        self.register_buffer("links", (value * torch.eye(2)).to_sparse())
        self.register_buffer("cache", torch.ones(value), persistent=False)
        self.note = f"note {value}"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.parametrize("stage", [2, 3])
def test_keeps_buffers_of_every_kind_even_if_they_are_rebound(stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(lambda: Stateful(1), sgd, stage)
        model.count = model.count + 5
        swt.save(tmp_path / "saved", model, optimizer)
        model, optimizer = sharded(lambda: Stateful(2), sgd, stage)
        model.ids = model.ids.contiguous()  # PyTorch itself cannot load into an expanded tensor.
        swt.load(tmp_path / "saved", model, optimizer)
        expected = {**Stateful(1).state_dict(), "count": torch.tensor(2**24 + 6)}
        with swt.gathered(model):
            state = model.state_dict()
        assert state.pop("_extra_state") == expected.pop("_extra_state") and len(model.cache) == 2
        assert_close(dict(state), expected)

    shardwise.Checkpoint(tmp_path / "saved").consolidate(tmp_path / "whole.safetensors")
    whole = load_file(tmp_path / "whole.safetensors")
    assert whole["count"] == 2**24 + 6 and whole["codes"] == -1 and "cache" not in whole


def test_loads_ordinary_weights_and_says_what_does_not_fit(tmp_path):
    state = {key: value.clone() for key, value in seeded(Net, 5).state_dict().items()}
    del state["head.weight"]
    save_file(state, tmp_path / "model.safetensors")

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, 3)
        assert swt.load(tmp_path, model) is None
        whole = swt.full_state_dict(model)
        assert rank or assert_close(whole, seeded(Net, 5).state_dict()) is None

        deeper, _ = sharded(lambda: Net(layers=4), adamw, 3)
        for load in (
            lambda: swt.load(tmp_path, deeper),
            lambda: swt.load_full_state_dict(deeper, whole),
        ):
            with pytest.raises(shardwise.Error, match=r"blocks\.3\.norm\.weight"):
                load()
        with pytest.warns(UserWarning, match=r"blocks\.3"):
            swt.load(tmp_path, deeper, strict=False)
        with pytest.raises(shardwise.FileError, match="absent"):
            swt.load(tmp_path / "absent", model, optimizer)


def test_refuses_what_could_not_be_resumed(tmp_path):
    model, optimizer = sharded(Net, adamw, 2)
    with pytest.raises(shardwise.ArgumentError, match="weights_only=True"):
        swt.save(tmp_path, model, optimizer, extra=Net())
    swt.save(tmp_path, model, optimizer)
    with pytest.raises(shardwise.ArgumentError, match="state of AdamW.*this SGD"):
        swt.load(tmp_path, *sharded(Net, sgd, 2))


def test_consolidates_a_mixed_model_for_the_reference_reader(tmp_path):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.ones(2, 1).bfloat16(), frozen=torch.tensor([3.0]).bfloat16())
        model.frozen.requires_grad_(False)
        model.tied = model.w
        model.register_buffer("count", torch.tensor(2**24 + 1))
        model, optimizer = swt.shard(model, torch.optim.SGD([model.w], 2**-12), 3)
        model(w=1.0).backward()
        optimizer.step()
        optimizer.zero_grad()
        swt.save(tmp_path / "saved", model, optimizer)

    shardwise.Checkpoint(tmp_path / "saved").consolidate(tmp_path / "whole")
    master = torch.full([2, 1], 1 - 2**-12)  # In bf16 it is 1.
    rest = {"frozen": torch.tensor([3.0]).bfloat16(), "count": torch.tensor(2**24 + 1)}
    assert_close(
        load_file(tmp_path / "whole"), {"w": master, "tied": master, **rest}, rtol=0, atol=0
    )
    data = (tmp_path / "whole").read_bytes()
    header = data[8:][: int.from_bytes(data[:8], "little")]
    assert len(header) % 8 == 0 and header.rstrip(b" ").endswith(b"}")


def test_the_latest_checkpoint_may_be_of_several_optimizers(tmp_path):
    model = Weights(a=1.0, b=2.0)
    several = swt.shard(model, [torch.optim.SGD([param], 1) for param in model.parameters()])
    for name, saved in (("b", sharded(Net, sgd, 2)), ("c", several), ("a", several)):
        swt.save(tmp_path / name, *saved)
        assert Path(shardwise.latest_checkpoint(tmp_path)) == tmp_path / name
    (tmp_path / "a" / "optimizers.json").write_text("{}")
    with pytest.raises(shardwise.FileError, match=r"optimizers\.json.*may be the latest"):
        shardwise.latest_checkpoint(tmp_path)


def test_refuses_to_hide_a_save_behind_one_of_several_optimizers(tmp_path):
    model = Weights(a=1.0, b=2.0)
    optimizers = [torch.optim.SGD([param], 1) for param in model.parameters()]
    swt.save(tmp_path, *swt.shard(model, optimizers))
    with pytest.raises(shardwise.ArgumentError, match="several optimizers"):
        swt.save(tmp_path, *sharded(Net, sgd, 2))


def test_muon_with_adamw_rotates_in_the_background_and_works_with_the_command(tmp_path):
    def muon_and_adamw(model):
        matrices = [block.up.weight for block in model.blocks]
        rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
        return [torch.optim.AdamW(rest, 0.01, eps=1e-4), torch.optim.Muon(matrices, 0.001)]

    def command(*words):
        program = Path(shardwise.__file__).parent / "bin" / "shardwise"
        return subprocess.check_output([program, "checkpoint", *words], text=True)

    saves = tmp_path / "saves"
    plain = seeded(Net)
    train(plain, plain_optimizers := muon_and_adamw(plain), range(2))

    @on_ranks(2)
    def _(rank):
        model, optimizers = sharded(Net, muon_and_adamw, 2)
        for step in range(3):
            train(model, optimizers, [rank], [step])
            swt.save(saves / f"step-{step}", model, optimizers, keep_last=2, background=True)
        swt.wait_for_save(model)

    assert sorted(os.listdir(saves)) == ["step-1", "step-2"]
    latest = shardwise.latest_checkpoint(saves)
    assert "is whole" in command("verify", latest)
    listed = json.loads(command("inspect", latest, "--json"))
    assert [group["algorithm"] for group in listed["groups"]] == ["adamw", "external"]
    command("consolidate", latest, tmp_path / "whole")
    assert_close(load_file(tmp_path / "whole"), dict(plain.state_dict()), rtol=0, atol=1e-4)
    train(plain, plain_optimizers, range(2), [3])

    @on_ranks(1)
    def _(rank):
        model, optimizers = sharded(Net, muon_and_adamw, 3, seed=1)
        swt.load(latest, model, optimizers)
        train(model, optimizers, range(2), [3])
        expect_weights(model, plain, 1e-4)  # Muon rounds to bfloat16.
        swt.save(saves / "step-3", model, optimizers, keep_last=2)

    assert sorted(os.listdir(saves)) == ["step-2", "step-3"]
