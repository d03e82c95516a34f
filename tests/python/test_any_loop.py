"""Loops with odd control flow, as is right under DDP. Each gives PyTorch's values."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from plain_loops import BACKENDS
from ranks import on_ranks
from training import (
    STAGES,
    Block,
    Net,
    expect_parity,
    expect_weights,
    loss_of,
    seeded,
    sgd,
    sharded,
    tokens,
    train,
)


@STAGES
@BACKENDS
def test_rank_0_evaluates_alone_while_the_other_waits_at_a_barrier(stage, backend):
    @on_ranks(2)
    def _(rank):
        dist.init_process_group(backend)

        def evaluate(model, _):
            with torch.no_grad():
                assert all(model(tokens(9, 9)).isfinite().all() for _ in range(3 * (rank == 0)))
            dist.barrier()

        expect_parity(rank, 2, stage, before_step=evaluate)


class Experts(Net):
    """A batch's first tokens choose its blocks, which may be none."""

    def forward(self, tokens):
        x = self.embed(tokens)
        for number in tokens[0, : tokens[1, 0] % 5].tolist():
            x = self.blocks[number % len(self.blocks)](x)
        return self.head(x)


@pytest.mark.parametrize(
    "stage, options",
    [*((n, {}) for n in range(4)), (3, {"shard_ranks": 2}), (3, {"reshard_after_forward": False})],
)
def test_ranks_may_call_different_units_in_different_orders(stage, options):
    @on_ranks(4)
    def _(rank):
        expect_parity(rank, 4, stage, lambda: Experts(layers=6), sgd, options, steps=range(8))


@STAGES
def test_two_optimizers_do_not_wait_for_each_other_when_the_ranks_differ(stage):
    def both(model):
        params = list(model.parameters())
        return [SGD([p for p in params if p.ndim == n], 0.05, momentum=0.5) for n in (1, 2)]

    @on_ranks(2)
    def _(rank):
        expect_parity(rank, 2, stage, lambda: Experts(layers=6), both, steps=range(6))


@STAGES
@pytest.mark.parametrize("use", ["with the output", "alone", "in the next block"])
def test_a_side_loss_that_each_layer_appends_to_a_list_is_trained(stage, use):
    sides = []

    class Appending(Block):
        def forward(self, x):
            if use == "in the next block" and sides:
                x = x * (1 + sides.pop())
            sides.append(self.up(x).square().mean())
            output = super().forward(x)
            sides.append(self.down(self.up(output)).abs().mean())
            return output

    def make():
        model = Net()
        model.blocks = nn.ModuleList(Appending() for _ in range(3))
        return model

    def loss(model, batch):
        sides.clear()
        main = loss_of(model, batch)
        return sum(sides) if use == "alone" else main + sum(sides)

    on_ranks(2, lambda rank: expect_parity(rank, 2, stage, make, sgd, loss=loss) and None)


class Failing(Net):
    fails_in = None

    def through(self, block, x):
        if block is self.blocks[1] and self.fails_in == "forward":
            raise torch.OutOfMemoryError
        if block is self.blocks[1] and self.fails_in == "backward":
            x.register_hook(lambda _: 1 / 0)
        return block(x)


@STAGES
@BACKENDS
@pytest.mark.parametrize("loop", ["one try", "vote before backward", "retry"])
def test_training_goes_on_when_the_ranks_vote_to_skip_a_batch_that_has_failed(stage, backend, loop):
    failures = {0: "forward", 2: "backward", 3: "forward", 4: "forward", 6: "backward"}
    if loop != "one try":
        failures = {step: where for step, where in failures.items() if where == "forward"}
    plain = seeded(Net)
    train(
        plain, sgd(plain), range(2), [s for s in range(8) if s not in failures or loop == "retry"]
    )

    def all_succeed(action):
        good = torch.ones(())
        try:
            action()
        except (torch.OutOfMemoryError, ZeroDivisionError):
            good.zero_()
        dist.all_reduce(good, dist.ReduceOp.MIN)
        return good

    def one_step(model, optimizer, batch):
        losses = []
        if loop == "retry":
            try:
                loss_of(model, batch).backward()
            except torch.OutOfMemoryError:
                time.sleep(0.15)
                model.fails_in = None
                optimizer.zero_grad()
                loss_of(model, batch).backward()
        elif loop == "one try":
            if not all_succeed(lambda: loss_of(model, batch).backward()):
                return
        elif all_succeed(lambda: losses.append(loss_of(model, batch))):
            losses[0].backward()
        else:
            time.sleep(0.15 * bool(model.fails_in))
            return
        optimizer.step()

    @on_ranks(2)
    def _(rank):
        dist.init_process_group(backend)
        model, optimizer = sharded(Failing, sgd, stage)
        for number in range(8):
            model.fails_in = failures.get(number) if rank == 1 else None
            one_step(model, optimizer, tokens(number, rank))
            (model if number % 3 else optimizer).zero_grad()
        expect_weights(model, plain)


@pytest.mark.parametrize("stages", [(2, 2), (3, 3), (2, 3), (3, 1)])
def test_two_models_may_share_a_frozen_trunk(stages, tmp_path):
    def make_models():
        torch.manual_seed(0)
        trunk = Net().requires_grad_(False)
        return [nn.Sequential(trunk, nn.Linear(17, 17)) for _ in range(2)]

    plain = make_models()
    for model in plain:
        train(model, sgd(model), range(2))

    @on_ranks(2)
    def _(rank):
        pairs = zip(make_models(), stages, strict=True)
        both = [swt.shard(model, sgd(model), stage, units=Block) for model, stage in pairs]
        for number in range(3):
            for model, optimizer in both:
                train(model, optimizer, [rank], [number])
        swt.save(tmp_path / "second", *both[1])
        swt.load(tmp_path / "second", *both[1])
        for (model, _), expected in zip(both, plain, strict=True):
            expect_weights(model, expected)
        sharing = nn.Sequential(both[0][0][1])
        with pytest.raises(shardwise.ArgumentError, match="in another sharded model"):
            swt.shard(sharing, sgd(sharing))

    alone = make_models()[1]
    swt.load(tmp_path / "second", swt.shard(alone)[0])
    assert_close(alone.state_dict(), plain[1].state_dict())
