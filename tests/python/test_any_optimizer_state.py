"""Loops that change an optimizer's state, as is right under DDP. Each gives PyTorch's values."""

import collections
import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from plain_loops import step, with_sgd
from ranks import on_ranks
from training import (
    STAGES,
    Weights,
    expect_values,
)

RESETS = {
    "zeroed": lambda o: [t.zero_() for state in o.state.values() for t in state.values()],
    "cleared": lambda o: o.state.clear(),
    "assigned": lambda o: setattr(o, "state", collections.defaultdict(dict)),
    "replaced": lambda o: [s.update(momentum_buffer=torch.zeros(200)) for s in o.state.values()],
}


class OwnSGD(SGD):
    pass


@STAGES
@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("kind, partition", [(SGD, None), (OwnSGD, None), (OwnSGD, "none")])
def test_a_change_of_the_optimizers_state_counts(stage, reset, kind, partition):
    @on_ranks(2)
    def _(rank):
        options = {"partition": partition}
        model, optimizer = with_sgd(stage, lambda p: kind(p, 1, 0.5), options, w=[0.0] * 200)
        assert not optimizer.state
        step(model, optimizer, w=1.0)
        assert rank == 0 or optimizer.state[model.w]["momentum_buffer"].tolist() == [1] * 200
        RESETS[reset](optimizer)
        step(model, optimizer, w=1.0)
        expect_values(model, w=[-2] * 200)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RAdam, torch.optim.Adafactor])
def test_a_change_of_the_state_on_one_rank_alone_is_an_error(kind):
    def body(rank):
        model, optimizer = with_sgd(2, kind, w=[1.0, 2.0])
        step(model, optimizer, w=1.0)
        if rank == 1:
            optimizer.state[model.w]["step"] += 5
        step(model, optimizer, w=1.0)

    with pytest.raises(shardwise.MismatchError, match="changes of the state|set_tensor"):
        on_ranks(2, body)


def test_what_a_wrapper_keeps_in_the_state_stays_and_is_saved(tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(2, torch.optim.Adam, w=[0.0, 0.0])
        step(model, optimizer, w=1.0)
        optimizer.state[model.w]["slow"] = torch.tensor([1.0, 2.0])
        optimizer.state["count"] = 3
        step(model, optimizer, w=1.0)
        optimizer.state[model.w]["slow"] += 1
        swt.save(tmp_path, model, optimizer)
        model, optimizer = with_sgd(3, torch.optim.Adam, w=[0.0, 0.0])
        swt.load(tmp_path, model, optimizer)
        assert optimizer.state[model.w]["slow"].tolist() == [2, 3] and optimizer.state["count"] == 3
        assert optimizer.state[model.w]["step"] == 2


class ScheduleFree(torch.optim.Optimizer):
    """It trains at a point between its iterate `z` and their average, and evaluates the average."""

    def __init__(self, params):
        super().__init__(params, {"k": 0, "is_training": True})

    @torch.no_grad()
    def _move(self, weight, is_training):
        for group in self.param_groups:
            if group["is_training"] != is_training:
                for param in (p for p in group["params"] if "z" in self.state[p]):
                    param.lerp_(self.state[param]["z"], weight)
                group["is_training"] = is_training

    def eval(self):
        self._move(-1, False)

    def train(self):
        self._move(0.5, True)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                z = self.state[param].setdefault("z", param.clone())
                param.lerp_(z, 1 / group["k"]).add_(param.grad, alpha=-0.5 - 0.5 / group["k"])
                z.sub_(param.grad)


@STAGES
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_an_optimizers_own_methods_move_the_weights(stage, mixed_precision):
    def run(model, optimizer, export):
        exported = []
        for gradient in (2.0**-6, 2.0**-9, 2.0**-7, 2.0**-8):
            optimizer.train()
            step(model, optimizer, w=gradient)
            optimizer.eval()
            exported.append(copy.deepcopy(export(model)))
        return exported

    plain = Weights(w=[1.0] * 200)
    expected = run(plain, ScheduleFree(plain.parameters()), nn.Module.state_dict)

    @on_ranks(2)
    def _(rank):
        for export in (nn.Module.state_dict, swt.full_state_dict):
            options = {"mixed_precision": mixed_precision}
            exported = run(*with_sgd(stage, ScheduleFree, options, w=[1.0] * 200), export)
            if exported[0]:
                assert_close(exported, expected, rtol=0, atol=1e-6)
