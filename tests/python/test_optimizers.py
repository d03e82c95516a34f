"""Optimizers that run fused, on shards and on whole tensors."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import (
    STAGES,
    Block,
    Net,
    adamw,
    expect_parity,
    expect_weights,
    seeded,
    sharded,
    train,
)


class Custom(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            for param in params:
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = 0.9 * state.get("mean", torch.zeros_like(param)) + param.grad
                param.data = param.data - group["lr"] * self.direction(param, state, params)


class Smooth(Custom):
    def direction(self, param, state, params):
        return state["mean"].tanh()


class Lamb(Custom):
    def direction(self, param, state, params):
        return state["mean"] * (param.norm() + 1) / state["mean"].norm()


class GloballyNormed(Custom):
    def direction(self, param, state, params):
        return state["mean"] / sum(each.grad.square().sum() for each in params).sqrt()


class DecaysMatrices(Custom):
    def direction(self, param, state, params):
        return state["mean"] + (param if param.ndim > 1 else 0)


class Halving(optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad.div_(2)
        super().step()


def in_groups(model):
    params = list(model.parameters())
    return [{"params": params[:5], "lr": 0.02}, {"params": params[5:], "weight_decay": 0.3}]


KINDS = {
    "AdamW": ("Fused", lambda m: optim.AdamW(in_groups(m), torch.tensor(0.01), eps=1e-4)),
    "Adam": ("Fused", lambda m: optim.Adam(in_groups(m), 0.01, eps=1e-4, fused=True)),
    "SGD": ("Fused", lambda m: optim.SGD(in_groups(m), 0.01, 0.9, dampening=0.2)),
    "Nesterov": ("Fused", lambda m: optim.SGD(m.parameters(), 0.01, 0.9, nesterov=True)),
    "amsgrad": ("Element", lambda m: optim.AdamW(in_groups(m), eps=1e-4, amsgrad=True)),
    "maximize": ("Element", lambda m: optim.SGD(m.parameters(), 0.001, maximize=True)),
    "Adagrad": ("Element", lambda m: optim.Adagrad(in_groups(m), initial_accumulator_value=0.1)),
    "RMSprop": ("Element", lambda m: optim.RMSprop(in_groups(m), 0.001, eps=1e-3, foreach=True)),
    "NAdam": ("Element", lambda m: optim.NAdam(m.parameters(), eps=1e-4)),
    "ASGD": ("Element", lambda m: optim.ASGD(m.parameters())),
    "Smooth": ("Element", lambda m: Smooth(m.parameters())),
    "a subclass": ("Element", lambda m: Halving(m.parameters(), 0.01)),
    "Adafactor": ("Tensor", lambda m: optim.Adafactor(in_groups(m))),
    "Lamb": ("Tensor", lambda m: Lamb(m.parameters())),
    "a global norm": ("Tensor", lambda m: GloballyNormed(m.parameters())),
    "a look at shapes": ("Tensor", lambda m: DecaysMatrices(m.parameters())),
}


@pytest.mark.parametrize("kind", KINDS)
def test_state_moves_between_plain_optimizers_checkpoints_and_ranks(kind, tmp_path):
    rule, make = KINDS[kind]
    plain = seeded(Net)
    reference = make(plain)
    train(plain, reference, range(6), range(1))
    first = copy.deepcopy((plain.state_dict(), reference.state_dict()))
    train(plain, reference, range(6), range(1, 4))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, make, 2, seed=1)
        assert optimizer._driver.rule.stored_name == f"{rule}Rule"
        swt.load_full_state_dict(model, None if rank else first[0])
        optimizer.load_state_dict(first[1])
        train(model, optimizer, range(rank, 6, 2), range(1, 2))
        swt.save(tmp_path, model, optimizer)

    @on_ranks(3)
    def third(rank):
        model, optimizer = sharded(Net, make, 3, seed=2)
        swt.load(tmp_path, model, optimizer)
        train(model, optimizer, range(rank, 6, 3), range(2, 3))
        optimizer.consolidate_state_dict()
        return swt.full_state_dict(model), rank or optimizer.state_dict()

    model = Net()
    optimizer = make(model)
    model.load_state_dict(third[0])
    optimizer.load_state_dict(third[1])
    train(model, optimizer, range(6), range(3, 4))
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
    assert_close(
        optimizer.state_dict()["state"], reference.state_dict()["state"], rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("stage, options", [(0, {}), (1, {}), (3, {"shard_ranks": 2})])
@pytest.mark.parametrize("kind", ["RMSprop", "Adafactor"])
def test_other_optimizers_run_with_replicas(stage, options, kind):
    on_ranks(
        4, lambda rank: expect_parity(rank, 4, stage, Net, KINDS[kind][1], options, 1e-5) and None
    )


def test_an_optimizer_that_has_stepped_keeps_its_state():
    @on_ranks(2)
    def _(rank):
        plain, model = seeded(Net), seeded(Net)
        train(plain, adamw(plain), range(2))
        train(model, optimizer := adamw(model), range(2), range(1))
        train(*swt.shard(model, optimizer), [rank], range(1, 3))
        expect_weights(model, plain)


def test_an_optimizer_is_never_given_other_mathematics():
    class LaterNormed(Custom):
        def direction(self, param, state, params):
            return state["mean"] / (state["mean"].norm() if state["count"] > 3 else 1)

    for message, make, options in [
        ("LBFGS cannot be sharded", optim.LBFGS, {}),
        ("SparseAdam cannot be sharded", optim.SparseAdam, {}),
        ("Lamb needs whole tensors", Lamb, {"partition": "elements"}),
    ]:
        with pytest.raises(shardwise.ArgumentError, match=message):
            swt.shard(model := Net(), make(model.parameters()), **options)
    with pytest.raises(shardwise.OrderError, match="which needs whole tensors"):
        train(*sharded(Net, lambda m: LaterNormed(m.parameters()), 2), [0], range(4))

    @on_ranks(2)
    def _(rank):
        options = {"partition": "tensors"}
        expect_parity(
            rank, 2, 2, Net, lambda m: LaterNormed(m.parameters()), options, steps=range(5)
        )


def muon_and_adamw(model):
    matrices = [param for param in model.blocks.parameters() if param.ndim == 2]
    rest = [param for param in model.parameters() if all(param is not m for m in matrices)]
    return [optim.Muon(matrices, 0.001), optim.AdamW(rest, 0.01, eps=1e-4)]


@STAGES
def test_muon_beside_adamw_with_one_clipping_and_one_checkpoint(stage, tmp_path):
    def clip(model, _):
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    plain = seeded(Net)
    train(plain, muon_and_adamw(plain), range(2), before_step=clip)

    @on_ranks(2)
    def _(rank):
        model, optimizers = sharded(Net, muon_and_adamw, stage)
        for step in range(2):
            train(model, optimizers, [rank], [step], before_step=clip)
            swt.save(tmp_path, model, optimizers)
        assert len(list(tmp_path.iterdir())) == 3
        model, optimizers = sharded(Net, muon_and_adamw, 3 - stage, seed=1)
        swt.load(tmp_path, model, optimizers)
        train(model, optimizers, [rank], [2], before_step=clip)
        expect_weights(model, plain, 1e-4)  # Muon rounds to bfloat16.

        swt.save(tmp_path, model, optimizers)
        model, _ = sharded(Net, adamw, stage, seed=2)
        swt.load(tmp_path, model)
        expect_weights(model, plain, 1e-4)


@STAGES
@pytest.mark.parametrize("together", [False, True])
def test_two_optimizers_step_apart_as_in_a_gan(stage, together):
    def run(pair, optimizers, ranks):
        (maker, judge), (of_maker, of_judge) = pair, optimizers
        for step in range(3):
            noises = [seeded(lambda: torch.randn(4, 12), 10 * step + rank) for rank in ranks]
            judge.zero_grad()
            for noise in noises:
                ((judge(maker(noise).detach()) - judge(noise.sin())).mean() / len(ranks)).backward()
            of_judge.step()
            maker.zero_grad()
            for noise in noises:
                (judge(maker(noise)).square().mean() / len(ranks)).backward()
            of_maker.step()

    plain = seeded(lambda: nn.ModuleList([Block(), Block()]))
    run(plain, [adamw(each) for each in plain], range(2))

    @on_ranks(2)
    def _(rank):
        pair = seeded(lambda: nn.ModuleList([Block(), Block()]))
        if together:
            run(*swt.shard(pair, [adamw(each) for each in pair], stage, units=Block), [rank])
            return expect_weights(pair, plain, 1e-5)
        run(pair, [swt.shard(each, adamw(each), stage)[1] for each in pair], [rank])
        for each, expected in zip(pair, plain, strict=True):
            expect_weights(each, expected, 1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["AdamW", "RMSprop"])
@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_scheduler_takes_effect_on_either_optimizer(kind, is_made_first):
    def schedule(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5)

    def run(model, optimizer, scheduler, ranks):
        for step in range(4):
            train(model, optimizer, ranks, [step])
            scheduler.step()

    plain = seeded(Net)
    run(plain, reference := KINDS[kind][1](plain), schedule(reference), range(2))

    @on_ranks(2)
    def _(rank):
        optimizer = KINDS[kind][1](model := seeded(Net))
        scheduler = schedule(optimizer) if is_made_first else None
        model, optimizer = swt.shard(model, optimizer)
        run(model, optimizer, scheduler or schedule(optimizer), [rank])
        expect_weights(model, plain, 1e-5)
