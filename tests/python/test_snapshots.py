"""PyTorch jobs that fail, and go on from their snapshots."""

import multiprocessing
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._sharding import sharding_of
from shardwise.torch._snapshots import use_folder

STEPS = 6


def restarting(body, ranks=2, restarts=10):
    return shardwise.spawn(body, ranks, start_method="fork", max_restarts=restarts)


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def make(stage=2, kind=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 70), nn.BatchNorm1d(70), nn.Dropout(0.3), nn.Linear(70, 1)]
    model = nn.Sequential(*layers)
    return swt.shard(model, kind(model.parameters(), lr=0.01), stage=stage, **options)


def take_step(model, optimizer):
    noise = random.random() + np.random.rand()  # noqa: NPY002
    model(torch.randn(5, 8) + noise).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def train(rank, folder, disturb=lambda step: None, **options):
    model, optimizer = make(**options)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)
    for step in range(swt.resume(folder, model, optimizer) or 0, STEPS):
        take_step(model, optimizer)
        disturb(step)
        assert swt.snapshot(model, optimizer, extra=step + 1)
    return swt.full_state_dict(model)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0},
        {"stage": 3, "units": nn.Linear},
        {"stage": 2, "kind": torch.optim.Adafactor},
        {"stage": 3, "state_bits": 8, "mixed_precision": True},
    ],
    ids=str,
)
def test_kills_and_exceptions_leave_the_bits_of_an_undisturbed_run(tmp_path, options):
    def disturbed(rank):
        def disturb(step):
            if step == 2 * attempt() and rank == attempt() % 2:
                os.kill(os.getpid(), signal.SIGKILL) if step != 2 else 1 / 0

        return train(rank, tmp_path, disturb, **options), attempt()

    weights, restarts = restarting(disturbed)
    assert restarts == 3
    assert_close(
        weights, on_ranks(2, lambda rank: train(rank, tmp_path, **options)), rtol=0, atol=0
    )
    assert not any(tmp_path.iterdir())


def test_a_job_that_fails_at_one_step_stops_with_the_first_error_and_keeps_its_work(
    tmp_path, capfd
):
    def failing(rank):
        def disturb(step):
            if step == 4 and rank == 1:
                raise ValueError(f"in attempt {attempt()}")

        train(rank, tmp_path, disturb)

    with pytest.raises(ValueError, match="in attempt 0"):
        restarting(failing, restarts=1000)
    assert "ValueError: in attempt 3\nThe job starts again" in capfd.readouterr().err
    steps = on_ranks(3, lambda rank: swt.resume(tmp_path, *make()))
    assert steps == 4
    expected = on_ranks(2, lambda rank: train(rank, tmp_path / "other"))
    assert_close(on_ranks(2, lambda rank: train(rank, tmp_path)), expected, rtol=0, atol=0)


def test_no_sample_is_lost_or_repeated_on_other_ranks(tmp_path):
    def consume(rank, last_batch):
        model, optimizer = make()
        sampler = swt.DistributedSampler(range(60))
        if state := swt.resume(tmp_path / "saves", model, optimizer):
            sampler.load_state_dict(state)
        for index, batch in enumerate(torch.utils.data.DataLoader(range(60), 2, sampler=sampler)):
            if index == last_batch:
                raise ValueError("enough")
            with open(tmp_path / "seen", "a") as seen:
                seen.write(f"{batch[0]} {batch[1]} ")
            swt.snapshot(model, optimizer, extra=sampler.state_dict())

    with pytest.raises(ValueError, match="enough"):
        on_ranks(3, lambda rank: consume(rank, 4))
    on_ranks(2, lambda rank: consume(rank, None))
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(60))


def damage(checkpoint):
    shard = max(checkpoint.glob("shard-*"))
    data = bytearray(shard.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    shard.write_bytes(data)


def test_resume_takes_the_newest_whole_state_and_warns_of_the_rest(tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = make()
        assert swt.resume(tmp_path, model, optimizer) is None
        swt.save(tmp_path / "b", model, optimizer, extra="first save")
        swt.snapshot(model, optimizer, extra=f"snapshot of {rank}")
        assert swt.resume(tmp_path, model, optimizer) == f"snapshot of {rank}"
        swt.save(tmp_path / "a", model, optimizer, extra="second save")
        assert swt.resume(tmp_path, model, optimizer) == "second save"

    def resume(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return swt.resume(tmp_path, *make()), [str(each.message) for each in caught]

    damage(tmp_path / "a")
    extra, [warning] = on_ranks(2, resume)
    assert extra == "first save" and "passed over" in warning and "a/shard-00001" in warning
    (tmp_path / "b" / "shardwise-manifest.json").write_text("{")
    with pytest.raises(shardwise.FileError, match="nothing whole to resume from"):
        on_ranks(2, resume)


def test_under_another_launcher_snapshot_warns_once_and_resume_uses_the_folder(tmp_path):
    @on_ranks(1)
    def _(rank):
        del os.environ["SHARDWISE_SNAPSHOTS"]
        model, optimizer = make()
        swt.save(tmp_path, model, optimizer, extra="saved")
        with pytest.warns(UserWarning, match="holds no snapshots") as caught:
            assert not any([swt.snapshot(model, optimizer, extra=step) for step in range(3)])
        assert len(caught) == 1
        assert swt.resume(tmp_path, model, optimizer) == "saved"


def test_each_model_needs_its_own_folder(tmp_path):
    @on_ranks(2)
    def _(rank):
        first, second = make(), make()
        for name, each in (("first", first), ("second", second)):
            swt.resume(tmp_path / name, *each)
        for _ in range(3):
            swt.snapshot(*first, extra="first")
            swt.snapshot(*second, extra="second")
        assert swt.resume(tmp_path / "first", *second) == "first"
        swt.snapshot(*second)
        with pytest.raises(shardwise.ArgumentError, match="take turns"):
            swt.snapshot(*first)


def test_snapshots_from_before_a_folder_was_named_are_resumed(tmp_path):
    def body(rank):
        model, optimizer = make()
        if attempt() > 0:
            return swt.resume(tmp_path, model, optimizer)
        swt.snapshot(model, optimizer, extra="early")
        raise ValueError

    assert restarting(body) == "early"


def test_should_stop_keeps_the_programs_handler_and_spares_no_forked_child():
    @on_ranks(2)
    def _(rank):
        model, handled = make()[0], []
        signal.signal(signal.SIGUSR2, lambda number, frame: handled.append(number))
        assert not swt.should_stop(model)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
        child.start()
        while child.is_alive():  # A signal in the very moment of the fork is only noted.
            child.terminate()
            child.join(0.1)
        assert child.exitcode == -signal.SIGTERM and not swt.should_stop(model)
        if rank == 1:
            signal.raise_signal(signal.SIGUSR2)
        assert swt.should_stop(model)
        assert handled == [signal.SIGUSR2] * rank


@pytest.mark.filterwarnings("error:there is no snapshot")
def test_a_subfolder_of_an_earlier_training_is_not_pointed_out(tmp_path):
    @on_ranks(1)
    def _(rank):
        model, optimizer = make()
        swt.resume(tmp_path / "first", model, optimizer)
        use_folder(sharding_of(model), tmp_path / "first/reference-0")
        swt.snapshot(model, optimizer, extra="kept")
        assert swt.resume(tmp_path / "second", *make()) is None


def test_a_folder_that_changes_with_each_start_is_pointed_out(tmp_path):
    def body(rank):
        model, optimizer = make()
        if attempt() > 0:
            with pytest.warns(UserWarning, match="there is one for .*run-0. A job must name"):
                return swt.resume(tmp_path / "run-1", model, optimizer)
        swt.resume(tmp_path / "run-0", model, optimizer)
        swt.snapshot(model, optimizer, extra="kept")
        raise ValueError

    assert restarting(body, ranks=1, restarts=1) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_draws_no_seed_too_many_in_or_after_an_epoch(tmp_path, workers):
    def body(rank, kills):
        model, optimizer = make()
        sampler = swt.DistributedSampler(data := torch.randn(24, 8))
        loader = torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=workers)
        step = 0
        if state := swt.resume(tmp_path, model, optimizer):
            step = state["step"]
            sampler.load_state_dict(state["sampler"])
        for epoch in range(sampler.epoch, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                swt.snapshot(
                    model, optimizer, extra={"step": step, "sampler": sampler.state_dict()}
                )
                if step in kills and rank == 0:
                    signal.raise_signal(signal.SIGKILL)
        return swt.full_state_dict(model)

    actual = restarting(lambda rank: body(rank, [1, 6]))
    assert_close(actual, on_ranks(2, lambda rank: body(rank, [])), rtol=0, atol=0)


def test_a_job_that_adds_a_group_resumes_twice_to_learn_its_step(tmp_path):
    def body(rank):
        model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1).requires_grad_(False))
        model, optimizer = swt.shard(model, torch.optim.AdamW(model[0].parameters()))
        is_resumed = swt.resume(tmp_path, model) == "unfrozen"
        optimizer.add_param_group({"params": model[1].requires_grad_().parameters()})
        if is_resumed:
            swt.resume(tmp_path, model, optimizer)
            return int(optimizer.state[model[1].bias]["step"])
        take_step(model, optimizer)
        swt.snapshot(model, optimizer, extra="unfrozen")
        raise ValueError

    assert restarting(body, restarts=1) == 1
