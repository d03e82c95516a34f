"""What a step asks of a GPU: calls that grow with buckets, no wait, and PyTorch's own memory."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._shard import allocator
from training import (
    ANY_DEVICE,
    DEVICE,
    STAGES,
    Net,
    Weights,
    adamw,
    expect_parity,
    loss_of,
    seeded,
    sgd,
    sharded,
    tokens,
    train,
)

CLIPS = {
    "method": lambda model, optimizer: optimizer.clip_grad_norm_(0.1),
    "function": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.1),
}


def count_engine_calls():
    """Of the methods that queue work or wait, from now on."""
    calls = Counter()

    def counting(name, method):
        def call(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        return call

    for kind in (shardwise.Engine, shardwise.Communicator):
        for name, method in list(vars(kind).items()):
            queues = name != "__init__" and "stream: " in (method.__doc__ or "")
            if queues or name in ("wait", "report"):
                setattr(kind, name, counting(name, method))
    return calls


class CountedOperations(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[str(func)] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("clip", CLIPS)
def test_a_step_makes_as_many_calls_for_many_tensors_as_for_few_and_never_waits(stage, clip):
    @on_ranks(2)
    def _(rank):
        calls, counts = count_engine_calls(), []
        for tensors in (2, 50):
            gradients = {f"w{i}": torch.ones(70) for i in range(tensors)}
            model = Weights(**gradients)
            model, optimizer = swt.shard(model, sgd(model), stage)
            for _ in range(2):
                calls.clear()
                model(**gradients).backward()
                with CountedOperations(calls):
                    CLIPS[clip](model, optimizer)
                optimizer.step()
                optimizer.zero_grad()
            counts.append(dict(calls))
        assert counts[0] == counts[1] and calls["add_grads"] == 1
        assert calls["wait"] == calls["report"] == 0


def test_a_bucket_is_reduced_as_soon_as_its_last_gradient_has_come():
    @on_ranks(1)
    def _(rank):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model, optimizer = swt.shard(model, sgd(model), 2, bucket_cap_mb=80 / 2**20)
        reduced = []
        for layer in model:
            layer.bias.register_hook(
                lambda _: reduced.append(optimizer.engine.phase("reduce").count)
            )
        model(torch.ones(4)).sum().backward()
        total = optimizer.engine.phase("reduce").count
        assert reduced == [0, total // 3, 2 * total // 3] and total >= 3


def test_the_norm_of_a_large_gradient_keeps_its_digits():
    @on_ranks(1)
    def _(rank):
        model = Weights(w=torch.zeros(1 << 22))
        swt.shard(model, torch.optim.SGD(model.parameters(), 1))
        model(w=0.1).backward()
        assert model.w.grad.norm().item() == pytest.approx(204.8, rel=1e-6)


def test_clipping_takes_a_list_of_sharded_and_plain_gradients():
    @on_ranks(1)
    def _(rank):
        model, other = Weights(w=[0.0]), Weights(w=[0.0])
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters(), 1))
        (model(w=3.0) + other(w=4.0)).backward()
        assert nn.utils.clip_grad_norm_([model.w, other.w], 1) == 5
        optimizer.step()
        assert [model.w.item(), other.w.grad.item()] == pytest.approx([-0.6, 0.8])


@ANY_DEVICE
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("clip", ["method", "function"])
def test_pytorch_sees_no_wait_for_the_gpu_in_a_step(stage, clip):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, stage)
        batch = tokens(0, rank)
        for step in range(3):
            loss_of(model, batch).backward()
            if DEVICE == "cuda" and step == 2:
                torch.cuda.set_sync_debug_mode("error")
            norm = CLIPS[clip](model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")
        assert norm.item() == pytest.approx(optimizer.report().norm)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Engines take their passing buffers from PyTorch on the CPU too."""
    monkeypatch.setattr(allocator, "is_needed", lambda device, stage: True)


@STAGES
def test_training_on_pytorchs_memory_matches_one_process(stage, as_on_a_gpu):
    on_ranks(2, lambda rank: expect_parity(rank, 2, stage) and None)


@ANY_DEVICE
def test_a_unit_has_pytorchs_memory_only_from_its_prefetch_to_its_release(as_on_a_gpu):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(lambda: Net(layers=4), sgd, 3)
        storages = [
            model._shardwise.units.by_module[id(block)].storages[0].storage
            for block in model.blocks
        ]
        train(model, optimizer, [rank], range(1))
        assert [storage.nbytes() for storage in storages] == [0] * 4
        seen = []
        for block in model.blocks:
            block.up.register_forward_hook(
                lambda *_: seen.append([i for i, each in enumerate(storages) if each.nbytes()])
            )
        train(model, optimizer, [rank], range(1))
        assert seen == [[0, 1], [1, 2], [2, 3], [3]]


def test_running_out_of_pytorchs_memory_raises_its_own_error(as_on_a_gpu, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    @on_ranks(1)
    def _(rank):
        model, _ = swt.shard(seeded(Net), None, 3)
        monkeypatch.setattr(allocator.Allocator, "allocate", fail)
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            model(tokens(0, 0))
