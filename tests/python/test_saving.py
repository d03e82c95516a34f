"""Saves and loads that could lose or change stored work."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import STAGES, Net, Weights, adamw, expect_values, expect_weights, seeded, sharded


def one(stage=2, w=(1.0, 2.0), make_optimizer=lambda params: SGD(params, 1)):
    model = Weights(w=list(w))
    return swt.shard(model, make_optimizer(model.parameters()), stage)


def several(stage=2, value=1.0):
    model = Weights(a=[value] * 3, b=[value] * 3)
    return swt.shard(model, [SGD([param], 1) for param in model.parameters()], stage)


def test_rotation_spares_the_best_and_other_models_and_goes_on_after_a_resume(tmp_path):
    @on_ranks(2)
    def _(rank):
        swt.save(tmp_path / "other", *one(), keep_last=2)
        trained = one()
        swt.save(tmp_path / "best", *trained)
        for step in range(3):
            swt.save(tmp_path / f"step-{step}", *trained, keep_last=2)
        swt.load(shardwise.latest_checkpoint(tmp_path), *(resumed := one()))
        swt.save(tmp_path / "step-3", *resumed, keep_last=2)

    assert sorted(os.listdir(tmp_path)) == ["best", "other", "step-2", "step-3"]


@pytest.mark.parametrize("make", [one, several])
@pytest.mark.parametrize("path, cause", [("", "empty"), ("s3://bucket/x", "URL"), ("~/x", "~")])
def test_refuses_a_path_that_is_not_what_it_seems(make, path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @on_ranks(2)
    def _(rank):
        with pytest.raises(shardwise.Error, match=cause):
            swt.save(path, *make())

    assert os.listdir(tmp_path) == []


FAILING_SAVE = """
import resource, signal, sys, numpy, shardwise
engine = shardwise.Engine(shardwise.Communicator(), [shardwise.Param("w", numpy.ones(9999, "f"))])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
engine.save(sys.argv[1], background=True)
"""


@pytest.mark.parametrize("ending", ["", "del engine", "sys.exit(0)"])
def test_a_last_save_that_fails_in_the_background_fails_the_program(ending, tmp_path):
    command = [sys.executable, "-c", FAILING_SAVE + ending, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0 and "ulimit -f" in done.stderr


def test_a_last_save_that_fails_in_the_background_fails_the_spawn(tmp_path):
    def save(rank):
        sys.argv[1:] = [tmp_path]
        exec(FAILING_SAVE, {})

    with pytest.raises(shardwise.Error):
        on_ranks(2, save)


@pytest.mark.parametrize("make", [one, several])
def test_a_checkpoint_is_its_own_latest_and_a_broken_one_is_an_error(make, tmp_path):
    for name in ("old", "new"):
        swt.save(tmp_path / name, *make())
    assert str(shardwise.latest_checkpoint(tmp_path / "old")) == str(tmp_path / "old")
    next((tmp_path / "new").rglob("shard-*")).unlink()
    with pytest.raises(shardwise.FileError, match="shard-"):
        shardwise.latest_checkpoint(tmp_path)


@pytest.mark.parametrize("make", [one, several])
def test_each_rank_gets_its_own_extra(make, tmp_path):
    @on_ranks(2)
    def _(rank):
        torch.manual_seed(rank)
        swt.save(tmp_path / "own", *make(), extra={"rng": torch.get_rng_state()})
        swt.save(tmp_path / "first", *make(), extra=None if rank else "rank 0's")

    @on_ranks(3)
    def _(rank):
        expected = torch.manual_seed(rank % 2).get_state()
        assert torch.equal(swt.load(tmp_path / "own", *make())["rng"], expected)
        assert swt.load(tmp_path / "first", *make()) == "rank 0's"


@STAGES
@pytest.mark.parametrize("damaged", [0, -1])
def test_a_load_that_meets_a_flipped_bit_leaves_the_old_weights(stage, damaged, tmp_path):
    on_ranks(2, lambda rank: swt.save(tmp_path, *several(stage, 3.0)))
    shard = sorted(tmp_path.rglob("shard-00000-*"))[damaged]
    data = bytearray(shard.read_bytes())
    data[data.rindex(np.float32(3).tobytes())] ^= 1
    shard.write_bytes(data)

    @on_ranks(2)
    def _(rank):
        model, optimizers = several(stage)
        with pytest.raises(shardwise.FileError, match="is damaged"):
            swt.load(tmp_path, model, optimizers)
        assert model(a=1.0, b=1.0) == 6


@STAGES
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RAdam])
def test_resumes_with_a_rate_from_numpy(stage, kind, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = one(stage, make_optimizer=kind)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step + 1))
        swt.save(tmp_path, model, optimizer, extra=scheduler.state_dict())
        model, optimizer = one(stage, make_optimizer=kind)
        assert swt.load(tmp_path, model, optimizer)["_last_lr"] == [1e-3 * np.cos(1)]
        assert optimizer.param_groups[0]["lr"] == 1e-3 * np.cos(1)


class Observed(nn.Module):
    """As in quantization-aware training, its first pass gives its buffers their shapes."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(3))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("lowest", torch.tensor([]))
        self.register_buffer("table", None)

    def forward(self, x):
        self.scale.resize_(3).copy_(x)
        self.lowest, self.table = x - 1, x.long()
        return (self.w * x).sum()


@STAGES
def test_resumes_with_buffers_that_have_changed_their_shapes(stage, tmp_path):
    def make():
        model = Observed()
        return swt.shard(model, SGD(model.parameters(), 1), stage)

    @on_ranks(2)
    def _(rank):
        (model, optimizer), x = make(), torch.tensor([2.0, 3, 4])
        model(x).backward()
        optimizer.step()
        swt.save(tmp_path, model, optimizer)
        swt.load(tmp_path, *(resumed := make()))
        expected = {"scale": x, "lowest": x - 1, "table": x.long()}
        assert_close(dict(resumed[0].named_buffers()), expected)


@STAGES
def test_a_save_leaves_gradients_out_and_in_place(stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = one(stage)
        model(w=1.0).backward()
        swt.save(tmp_path, model, optimizer)
        model(w=2.0).backward()
        optimizer.step()
        expect_values(model, w=[-2, -1])
        optimizer.zero_grad()
        model(w=5.0).backward()
        swt.load(tmp_path, model, optimizer)
        model(w=1.0).backward()
        optimizer.step()
        expect_values(model, w=[0, 1])


@STAGES
@pytest.mark.filterwarnings("ignore:left out")
def test_a_load_in_which_no_name_matches_is_an_error(stage, tmp_path):
    state = {f"module.{key}": value.clone() for key, value in seeded(Net, 5).state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")

    @on_ranks(2)
    def _(rank):
        model, _ = sharded(Net, adamw, stage)
        with pytest.raises(shardwise.ArgumentError, match=r"no name.*module\."):
            swt.load_full_state_dict(model, state, strict=False)
        with pytest.raises(shardwise.Error, match="no name|nothing"):
            swt.load(tmp_path, model, strict=False)
        expect_weights(model, seeded(Net))
