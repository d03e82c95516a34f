"""Unusual training loops give what plain PyTorch does, or an error."""

import contextlib

import pytest
import torch
from torch import nn

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import (
    STAGES,
    Net,
    Weights,
    expect_values,
    expect_weights,
    loss_of,
    seeded,
    sgd,
    sharded,
    tokens,
    train,
)


@STAGES
def test_every_way_of_clearing_gradients_works(stage):
    def by_hand(model, _):
        for param in model.parameters():
            param.grad = None

    ways = [by_hand, lambda m, _: m.zero_grad(), lambda m, _: m.zero_grad(False)]
    ways += [lambda _, o: o.zero_grad(), lambda _, o: o.zero_grad(False)]

    def run(model, optimizer, factor):
        for clear in ways:
            model(a=100.0, b=100.0).backward()
            clear(model, optimizer)
            model(a=factor).backward()  # With zeros in place of None, b decays.
            optimizer.step()
            clear(model, optimizer)

    plain = Weights(a=1.0, b=1.0)
    run(plain, torch.optim.AdamW(plain.parameters(), 0.1), 1.5)

    @on_ranks(2)
    def _(rank):
        model = Weights(a=1.0, b=1.0)
        run(*swt.shard(model, torch.optim.AdamW(model.parameters(), 0.1), stage), rank + 1.0)
        expect_weights(model, plain)


@STAGES
def test_takes_gradients_that_are_set_by_hand_sparse_or_strided(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(a=torch.zeros(2, 2), b=[0, 0])
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters(), 1), stage)
        model.a.grad = torch.tensor([[1.0, 2], [3, 4]]).T * (2 * rank)
        model.b.grad = torch.tensor([0.0, 5]).to_sparse()
        assert rank or swt.full_grad(model, model.b).tolist() == [0, 5]
        assert not rank or swt.full_grad(model, model.b) is None
        optimizer.step()
        expect_values(model, a=[[-1, -3], [-2, -4]], b=[0, -5])


def test_a_rank_that_skips_its_backward_pass_adds_zero():
    @on_ranks(2)
    def _(rank):
        model = Weights(w=0.0)
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters(), 1))
        if rank == 1:
            model(w=2.0).backward()
        optimizer.step()
        expect_values(model, w=-1)


@pytest.mark.parametrize("stage", [0, 2])
def test_writes_to_the_weights_reach_the_master_weights(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.ones(200, dtype=torch.bfloat16))
        model, optimizer = swt.shard(model, torch.optim.SGD(model.parameters(), 1), stage)
        model.load_state_dict({"w": torch.full([200], 8.0)})
        model(w=1.0).backward()
        optimizer.step()
        expect_values(model, w=[7] * 200)


@STAGES
def test_a_graph_from_before_a_step_is_an_error(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, stage)
        stale = loss_of(model, tokens(0, rank))
        train(model, optimizer, [rank], range(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        optimizer.zero_grad()
        train(model, optimizer, [rank], range(1))


@STAGES
def test_state_dict_may_be_overridden_without_arguments(stage):
    class OnlyBlocks(Net):
        def state_dict(self):
            return {k: 2 * v for k, v in super().state_dict().items() if k.startswith("blocks")}

    @on_ranks(2)
    def _(rank):
        plain = seeded(OnlyBlocks)
        train(plain, sgd(plain), [0, 1])
        model, optimizer = sharded(OnlyBlocks, sgd, stage)
        train(model, optimizer, [rank])
        expect_weights(model, plain)


@STAGES
def test_hooks_for_loading_may_rename_keys(stage):
    def make():
        return nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))

    @on_ranks(2)
    def _(rank):
        old = {"bias": torch.ones(2), "weight_g": torch.ones(2, 1), "weight_v": torch.eye(2, 3)}
        plain = make()
        plain.load_state_dict(old)
        model, _ = sharded(make, sgd, stage)
        with pytest.raises(shardwise.ArgumentError, match="fit: other is not in the model$"):
            swt.load_full_state_dict(model, {**old, "other": torch.ones(1)})
        swt.load_full_state_dict(model, None if rank else old)
        expect_weights(model, plain, 0)


def test_loops_that_would_differ_from_plain_pytorch_are_errors():
    def begun(**options):
        model = Weights(a=1.0, b=1.0, frozen=1.0)
        model.frozen.requires_grad_(False)
        plain = torch.optim.SGD(model.parameters(), 1)
        model, optimizer = swt.shard(model, plain, **options)
        if not options:
            model(a=1.0, b=1.0).backward()
        return model, optimizer, plain

    for message, misuse in [
        ("use the one that shard", lambda m, o, plain: plain.step()),
        (
            '"a" has been given another type',
            lambda m, o, _: (setattr(m.a, "data", torch.ones(()).half()), o.step()),
        ),
        ("is frozen", lambda m, o, _: (setattr(m.frozen, "grad", torch.ones(())), o.step())),
        ("use the one that", lambda m, o, plain: plain.state_dict()),
        ("use the one that", lambda m, o, plain: plain.load_state_dict({})),
        ("change the shape", lambda m, o, _: m.a.grad.unsqueeze_(0)),
        ("sharded already", lambda m, o, _: swt.shard(m, o)),
    ]:
        with pytest.raises(shardwise.OrderError, match=message):
            misuse(*begun())
    model, optimizer, _ = begun()
    optimizer.add_param_group({"params": [nn.Parameter()]})
    with pytest.raises(shardwise.ArgumentError, match="not a parameter of the model"):
        optimizer.step()
    model, *_ = begun(strict=True)
    with pytest.raises(shardwise.OrderError, match='"b" has no gradient'):
        model(a=1.0).backward()


def fails_in_backward(model, optimizer, back):
    def fail(_):
        raise MemoryError

    hook = model.blocks[1].up.weight.register_hook(fail)
    with pytest.raises(MemoryError):
        back()
    hook.remove()
    model.zero_grad()
    back()


def freezes_before_clipping(model, optimizer, back):
    back()
    model.blocks[1].requires_grad_(False)
    back()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    model.blocks[1].requires_grad_(True)


def freezes_all_and_then_clears(model, optimizer, back):
    back()
    optimizer.step()
    model.requires_grad_(False)
    model.blocks[0](torch.ones(12, requires_grad=True)).sum().backward()
    model.requires_grad_(True).zero_grad()
    back()


def zeroes_in_both_ways(model, optimizer, back):
    for clear in (lambda: None, model.zero_grad):
        back()
        optimizer.zero_grad(set_to_none=False)
        assert model.embed.weight.grad.mul_(2).norm() == 0
        clear()
        model.blocks[0](torch.ones(12)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def scales_by_assignment_and_in_a_hook(model, optimizer, back):
    def halve(param):
        param.grad.div_(2)

    hook = model.blocks[0].up.weight.register_post_accumulate_grad_hook(halve)
    back()
    hook.remove()
    model.to("cpu").embed.weight.grad.data /= 3


def assigns_weights(model, optimizer, back):
    with (
        swt.gathered(model, writable=True)
        if hasattr(model, "no_sync")
        else contextlib.nullcontext()
    ):
        model.blocks[0].up.weight.data = torch.full((24, 12), 0.1)
    back()


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    "act",
    [
        fails_in_backward,
        freezes_before_clipping,
        freezes_all_and_then_clears,
        zeroes_in_both_ways,
        scales_by_assignment_and_in_a_hook,
        assigns_weights,
    ],
)
def test_a_loop_that(act, stage):
    def run(model, optimizer, ranks):
        batch = torch.cat([tokens(0, rank) for rank in ranks])
        for _ in range(2):
            act(model, optimizer, lambda: loss_of(model, batch).backward())
            optimizer.step()
            optimizer.zero_grad()

    run(plain := seeded(Net), sgd(plain), range(2))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, stage)
        run(model, optimizer, [rank])
        expect_weights(model, plain, 1e-5)
