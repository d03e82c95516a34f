"""A GPU's work goes to the right streams. Most of that shows without a GPU, too."""

import contextlib
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._backend.work_queue import WorkQueue
from shardwise.torch._tensors import stream_of
from training import (
    ANY_DEVICE,
    DEVICE,
    STAGES,
    Net,
    adamw,
    expect_parity,
    seeded,
    sharded,
    tokens,
    train,
)


def test_the_stream_of_a_gpu_is_its_current_one(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda gpu: SimpleNamespace(cuda_stream=100 + gpu.index)
    )
    assert stream_of(torch.device("cuda:3")) == 103 and stream_of(torch.device("cpu")) is None


def insist_on_streams():
    """Returns the names of the methods that have been given one, from now on."""
    called = set()

    def insisting(name, method):
        def call(*args, **kwargs):
            assert "stream" in kwargs, f"{name} got no stream"
            called.add(name)
            return method(*args, **kwargs)

        return call

    for kind in (shardwise.Engine, shardwise.Communicator):
        for name, method in list(vars(kind).items()):
            if name != "__init__" and "stream: " in (method.__doc__ or ""):
                setattr(kind, name, insisting(name, method))
    return called


@STAGES
def test_no_call_that_takes_a_stream_is_left_to_the_default_one(stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        called = insist_on_streams()
        dist.init_process_group("shardwise")
        dist.all_gather_object([None] * 2, rank)
        for make in (adamw, lambda model: torch.optim.RMSprop(model.parameters())):
            model, optimizer = sharded(Net, make, stage, max_grad_norm=1.0)
            train(model, optimizer, [rank])
            swt.save(tmp_path, model, optimizer)
            swt.load(tmp_path, model, optimizer)
            with swt.gathered(model, writable=True):
                optimizer.consolidate_state_dict()
        assert called > {"add_grads", "update", "clip", "save", "all_gather", "gather_begin"}


@ANY_DEVICE
@pytest.mark.parametrize("stage", [2, 3])
def test_training_on_a_side_stream_matches_one_process(stage):
    @on_ranks(2)
    def _(rank):
        streams = torch.get_device_module(DEVICE)
        with streams.stream(streams.Stream()):
            expect_parity(rank, 2, stage)


ENDS_WITH_WORK_QUEUED = """
import sys, time, shardwise, shardwise.torch as swt, training as t
rank = shardwise.Communicator().rank
model, optimizer = t.sharded(t.Net, t.adamw, int(sys.argv[1]))
t.train(model, optimizer, [rank], range(2))
time.sleep(1 - rank)  # On a GPU, rank 1 reaches its end before rank 0 begins the last step.
t.train(model, optimizer, [rank], range(2, 3))
if rank == 0:
    print("the last step was skipped:", optimizer.report().skipped)
"""


@ANY_DEVICE
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_ends_with_work_queued_does_not_fail_the_others(stage):
    launcher = Path(shardwise.__file__).parent / "bin" / "shardwise"
    own_machine = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$0" "$@"']
    script = [sys.executable, "-c", ENDS_WITH_WORK_QUEUED, str(stage)]
    result = subprocess.run(
        [launcher, "run", "-n", "2", "--", *own_machine, *script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    assert "the last step was skipped: False" in result.stdout and "died" not in result.stderr


@ANY_DEVICE
def test_buffers_are_broadcast_after_the_reductions_and_before_later_work():
    def make():
        return torch.nn.Sequential(Net(), torch.nn.BatchNorm1d(5))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(make, adamw, 2)
        calls = []

        def record(kind, name):
            method = getattr(kind, name)
            setattr(kind, name, lambda *a, **k: (calls.append(name), method(*a, **k))[1])

        record(shardwise.Communicator, "broadcast")
        for name in ("backward_end", "join", "norm"):
            record(shardwise.Engine, name)
        train(model, optimizer, [rank], range(1))
        assert calls == ["backward_end", "norm", "join", "broadcast", "join"]
        model.eval()(tokens(0, rank))
        rank_0s = seeded(make)
        train(rank_0s, adamw(rank_0s), [0], range(1))
        torch.testing.assert_close(model[1].running_mean, rank_0s[1].running_mean)


class FakeCuda:
    """Stands in for torch.cuda's streams and events, and logs what is queued on which."""

    def __init__(self, monkeypatch):
        self.log = log = []
        cuda = self

        class Stream:
            def __init__(self, device=None, priority=0, name="side"):
                self.name = name

            def wait_stream(self, other):
                log.append(f"{self.name} waits for {other.name}")

            def wait_event(self, event):
                self.wait_stream(event.stream)

        class Event:
            def record(self, stream):
                self.stream = stream

            def query(self):
                return False

        @contextlib.contextmanager
        def stream(inner):
            outer, cuda.current = cuda.current, inner
            yield
            cuda.current = outer

        self.current = Stream(name="main")
        fakes = {"Stream": Stream, "Event": Event, "stream": stream}
        fakes.update(current_stream=lambda _: self.current, is_current_stream_capturing=bool)
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)


def test_an_asynchronous_call_runs_on_a_side_stream_and_holds_its_tensors(monkeypatch):
    cuda, queue = FakeCuda(monkeypatch), WorkQueue(shardwise.Communicator)

    def start(tensor):
        def call(_):
            cuda.log.append(f"{cuda.current.name} reads {len(tensor)}")

        return queue.run_on_side_stream(call, [], torch.device("cuda:0")), weakref.ref(tensor)

    work, tensor = start(torch.ones(3))
    work.get_future()
    gc.collect()
    assert cuda.log == ["side waits for main", "side reads 3"] and tensor() is not None
    work.wait()
    assert cuda.log[2:] == ["main waits for side"] and tensor() is None
    queue.close()
