"""Loops that read and write weights, as is right under DDP. Each gives PyTorch's values."""

import copy
import pickle
import time

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.optim import SGD
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import shardwise.torch as swt
from plain_loops import step, with_sgd
from ranks import on_ranks
from training import (
    STAGES,
    Net,
    Weights,
    adamw,
    expect_parity,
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
@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("how", ["in place", "assigned", "in forward", "assigned in forward"])
def test_a_write_to_a_weight_counts(stage, mixed_precision, how):
    def clamp(w):
        if "assigned" in how:
            w.data = w.data.clamp(max=1)
        else:
            w.data.clamp_(max=1)

    class Clamping(Weights):
        def forward(self, **gradients):
            if "forward" in how:
                clamp(self.w)
            return super().forward(**gradients)

    @on_ranks(2)
    def _(rank):
        model = Clamping(w=[0.0] * 200)
        model, optimizer = swt.shard(
            model, SGD(model.parameters(), 1), stage, mixed_precision=mixed_precision
        )
        for gradient in (-4.0, 0.5):
            step(model, optimizer, w=gradient)
            if "forward" not in how:
                clamp(model.w)
        state = swt.full_state_dict(model)
        assert rank or state["w"].tolist() == [0.5] * 200


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_write_to_a_weight_counts_when_its_unit_is_recomputed(use_reentrant):
    class Recomputing(Net):
        def through(self, block, x):
            return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=use_reentrant)

    def run(model, optimizer, ranks):
        model.blocks[1].up.weight.data.mul_(0.5)
        train(model, optimizer, ranks)
        return model

    @on_ranks(2)
    def _(rank):
        plain = run(model := seeded(Recomputing), adamw(model), range(2))
        expect_weights(run(*sharded(Recomputing, adamw, 3), [rank]), plain)


@STAGES
def test_one_rank_swaps_other_weights_in_and_out_again(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, w=[1.0, 2.0])
        if rank == 0:
            old, model.w.data = model.w.data, torch.tensor([5.0, 5.0])
            with torch.no_grad():
                assert model(w=1.0) == 10
            model.w.data = old
            del old
        step(model, optimizer, w=1.0)
        expect_values(model, w=[0, 1])


@STAGES
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_a_state_dict_is_a_view_of_the_weights(stage, mixed_precision):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, options={"mixed_precision": mixed_precision}, w=[1.0, 2])
        state = model.state_dict()
        step(model, optimizer, w=2.0**-10)
        assert state["w"].tolist() == [1 - 2**-10, 2 - 2**-10]
        state["w"].mul_(2)
        assert model(w=1.0).item() == pytest.approx(6, abs=0.01)
        model.load_state_dict({"w": torch.tensor([3 + 2**-12, 0])})
        step(model, optimizer, w=1.0)
        assert model.state_dict()["w"].tolist() == [2 + 2**-12, -1]


@STAGES
def test_one_rank_copies_and_saves_the_model_after_the_other_has_ended(stage, tmp_path):
    plain = seeded(Net)
    train(plain, adamw(plain), range(2))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, stage)
        train(model, optimizer, [rank])
        if rank == 0:
            time.sleep(0.1)
            torch.save(optimizer.state_dict(), tmp_path / "optimizer")
            for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert_close(other.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
                assert other.head.weight is other.embed.weight
            assert type(other.head.weight) is nn.Parameter

    restored = adamw(plain)
    restored.load_state_dict(torch.load(tmp_path / "optimizer"))
    assert all(state["step"] == 3 for state in restored.state.values()) and restored.state


@STAGES
def test_an_averaged_model_and_hooks_that_log_weights_see_the_plain_values(stage):
    def run(model, optimizer, ranks):
        averaged, logged = AveragedModel(model), []
        watched = model.blocks[2].up.weight
        model.blocks[0].register_forward_hook(lambda *_: logged.append(watched.detach().std()))
        model.blocks[0].up.weight.register_hook(lambda _: logged.append(watched.abs().max()))
        for number in range(3):
            train(model, optimizer, ranks, [number])
            averaged.update_parameters(model)
        return averaged.state_dict(), logged[-2:]

    plain = seeded(Net)
    expected = run(plain, sgd(plain), range(2))

    @on_ranks(2)
    def _(rank):
        assert_close(run(*sharded(Net, sgd, stage), [rank]), expected, rtol=1e-5, atol=1e-6)


class FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).t() @ x.flatten(0, 1)


@STAGES
def test_a_function_may_be_given_the_heads_weight_outside_the_model(stage):
    class Headless(Net):
        def forward(self, tokens):
            return self.blocks[1](self.blocks[0](self.embed(tokens)))

    def loss(model, batch):
        return FusedHead.apply(model(batch), model.head.weight).square().mean()

    on_ranks(2, lambda rank: expect_parity(rank, 2, stage, Headless, loss=loss) and None)


def test_copies_of_weights_that_the_program_has_dropped_are_freed():
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, 3)
        wholes = optimizer._driver.engine_state.wholes
        for param in model.parameters():
            assert param.data.view(-1).isfinite().all() and len(wholes._copies) == 1
        loss_of(model, tokens(0, rank))
        assert not wholes
