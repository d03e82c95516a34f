"""Restarts, deadlines and failures of a job on one machine."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwise
import shardwise.torch as swt
from ranks import on_ranks, wait_until
from training import Weights, expect_values


def sharded():
    model = Weights(w=0.0)
    return swt.shard(model, torch.optim.SGD(model.parameters(), 1))


def test_the_attempt_after_a_restart_trains():
    """As under torchrun, the store outlives the attempts, whose ranks came differently far."""

    def attempt(rank, port, dies_at):
        def come_to(place):
            if rank == 1 and place == dies_at:
                time.sleep(0.2)  # Rank 0 goes on meanwhile.
                os._exit(3)

        dist.init_process_group(
            "shardwise", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2
        )
        come_to("shard")
        model, optimizer = sharded()
        sampler = swt.DistributedSamplerWrapper([1, 3])
        for epoch in range(2):
            come_to(epoch)
            model(w=float(*sampler)).backward()
            optimizer.step()
            optimizer.zero_grad()
        expect_values(model, w=-4)

    program = (
        "import sys, torch.distributed as dist\n"
        "store = dist.TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False)\n"
        "print(store.port, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as agent:
        port = int(agent.stdout.readline())
        for place in ("shard", 1):
            with pytest.raises(shardwise.Error):
                on_ranks(2, lambda rank, place=place: attempt(rank, port, place))
        on_ranks(2, lambda rank: attempt(rank, port, None))


def expect_deadline(rank, wait, match, folder):
    if rank == 1:
        return wait_until((folder / "over").exists)
    with pytest.raises(shardwise.DeadlineError, match=match):
        wait()
    (folder / "over").touch()


def test_the_backend_heeds_the_timeout_in_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "2")

    @on_ranks(2)
    def _(rank):
        dist.init_process_group("shardwise")
        expect_deadline(rank, dist.barrier, r"\b2 s.*SHARDWISE_TIMEOUT", tmp_path)


@pytest.mark.parametrize("backend", ["gloo", "shardwise"])
def test_shard_heeds_the_timeout_of_the_process_group(backend, tmp_path):
    @on_ranks(2)
    def _(rank):
        dist.init_process_group(backend, timeout=timedelta(seconds=3))
        model, optimizer = sharded()

        def step():
            model(w=1.0).backward()
            optimizer.step()

        expect_deadline(rank, step, r"\b3 s(?!.*SHARDWISE_TIMEOUT)", tmp_path)


def test_a_longer_timeout_of_the_process_group_holds_too(monkeypatch):
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "0.2")

    @on_ranks(2)
    def _(rank):
        dist.init_process_group("gloo", timeout=timedelta(hours=2))
        model, optimizer = sharded()
        time.sleep(rank)
        model(w=1.0).backward()
        optimizer.step()
        expect_values(model, w=-1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_workers_exception_arrives_though_its_output_is_on_a_full_disk(fails):
    def body(rank):
        sys.stdout = open("/dev/full", "w")  # noqa: SIM115
        print("a line")
        return [][0] if fails else None

    with pytest.raises(IndexError if fails else OSError):
        on_ranks(2, body)
