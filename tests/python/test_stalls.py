"""A job starts again when all its ranks hang, and not when they are only slow.

The jobs mostly wait, so they all run at once.
"""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import shardwise
import shardwise.torch as swt
import trainers as t
from disturbed_trainers import attempt
from tiny_models import save_llama

# The launcher allows the timeout and 6 s more. Ranks that compute get three timeouts and 6 s.
TIMEOUT, LONGER, STILL_LONGER = 5, 15, 26


def deadlock(model):
    def log_now_and_then():
        while True:
            time.sleep(0.2)

    threading.Thread(target=log_now_and_then).start()
    threading.Event().wait()


def compute(seconds, now_and_then=lambda: None):
    """Takes a fifth of a core, so that the other jobs get theirs."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.4)
        burst_end = time.process_time() + 0.1
        while time.process_time() < burst_end:
            pass
        now_and_then()


def compute_in_a_child(model):
    child = multiprocessing.get_context("fork").Process(target=compute, args=[LONGER])
    child.start()
    child.join()
    assert child.exitcode == 0


def spin(model):
    compute(math.inf)


def call_slowly(model):
    for _ in range(LONGER):
        time.sleep(1)
        swt.should_stop(model)


def upload_slowly(model):
    with open("/dev/zero", "rb") as file:
        for _ in range(LONGER):
            time.sleep(1)
            file.read(1 << 20)


class SlowRows(list):
    def __getitem__(self, index):
        time.sleep(1)
        return super().__getitem__(index)


def evaluate_slowly(model):
    with tempfile.TemporaryDirectory() as folder:
        trainer = t.plain_trainer(save_llama(Path(folder)), folder, per_device_eval_batch_size=1)
        t.sharded(trainer, 2, snapshot_folder=folder).shard_now()
        trainer.evaluate(SlowRows(t.ROWS[:LONGER]))


def sleep_with_a_longer_timeout(model):
    with shardwise.Communicator(timeout=600):
        time.sleep(LONGER)


# What the ranks do after their first snapshot, and the options of their job.
HUNG = {
    "the only rank is stopped": (lambda model: signal.raise_signal(signal.SIGSTOP), {}),
    "all ranks deadlock": (deadlock, {"nprocs": 2}),
    "all ranks spin": (spin, {"nprocs": 2}),
}
SLOW = {
    "it computes": (lambda model: compute(LONGER), {}),
    "it evaluates": (lambda model: compute(STILL_LONGER, lambda: model(torch.ones(2))), {}),
    "it gives heartbeats": (lambda model: compute(STILL_LONGER, shardwise.heartbeat), {}),
    "its child computes": (compute_in_a_child, {}),
    "it reads": (upload_slowly, {}),
    "its Trainer evaluates": (evaluate_slowly, {}),
    "it calls the library": (call_slowly, {}),
    "it has a longer timeout": (sleep_with_a_longer_timeout, {}),
    "it has no restarts": (lambda model: time.sleep(LONGER), {"max_restarts": 0}),
}
# These do so in every attempt.
REPEATED = {
    "always": (deadlock, {}),
    "long work": (lambda model: compute(STILL_LONGER), {"max_restarts": 3}),
    "the last attempt": (lambda model: compute(STILL_LONGER) if attempt() else sys.exit(1), {}),
}


def run_job(name, folder):
    """Returns the number of restarts."""
    wait, options = (HUNG | SLOW | REPEATED)[name]

    def program(rank):
        model = torch.nn.Linear(2, 2)
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters()))
        if swt.resume(folder, model, optimizer) is None or name in REPEATED:
            swt.snapshot(model, optimizer, extra=1)
            wait(model)
        return attempt()

    os.environ["SHARDWISE_TIMEOUT"] = str(TIMEOUT)
    options = {"nprocs": 1, "max_restarts": 1, **options}
    return shardwise.spawn(program, start_method="fork", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def jobs(folder):
    names = [*HUNG, *SLOW, *REPEATED]
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("fork")) as pool:
        yield {name: pool.submit(run_job, name, folder / name) for name in names}


@pytest.mark.parametrize("name", HUNG)
def test_a_job_starts_again_if_no_rank_is_left_to_wait(name, jobs):
    assert jobs[name].result() == 1


@pytest.mark.parametrize("name", SLOW)
def test_a_job_that_takes_no_snapshot_for_long_is_left_alone(name, jobs):
    assert jobs[name].result() == 0


@pytest.mark.parametrize("name", ["long work", "the last attempt"])
def test_work_that_looks_like_spinning_gets_its_time_in_the_end(name, jobs):
    assert jobs[name].result() == 1


def test_a_stall_with_no_restart_left_names_the_timeout_and_keeps_the_snapshot(jobs, folder):
    with pytest.raises(shardwise.Error, match="stalled: for over 5 s .* raise SHARDWISE_TIMEOUT"):
        jobs["always"].result()
    with shardwise.Checkpoint(folder / "always/snapshot") as checkpoint:
        checkpoint.verify()
