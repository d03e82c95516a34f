"""That a GPU's work goes to the current stream, as far as that shows without a GPU."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._tensors import stream_of
from training import STAGES, Net, adamw, sharded, train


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
        assert called > {"add_grad", "update", "clip", "save", "all_gather", "gather_begin"}
