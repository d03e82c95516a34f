"""Loops that read and write gradients, as is right under DDP. Each gives PyTorch's values."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from plain_loops import BACKENDS, with_sgd
from ranks import on_ranks
from shardwise.torch._shard.grad_sums import GradSums
from training import (
    STAGES,
    Net,
    adamw,
    expect_values,
    loss_of,
    sharded,
    tokens,
)


@STAGES
def test_one_rank_reads_gradients_while_the_other_has_gone_on_to_the_step(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, w=[0.0] * 200)
        for passes in (1, 2):
            model(w=torch.arange(200.0) * (1 + 2 * rank)).backward()
            if rank == 0:
                time.sleep(0.05)
                assert model.w.grad.isfinite().all() and model.w.grad.abs().max() == 398 * passes
                total = nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
                assert_close(total, 2 * passes * torch.arange(200.0).norm())
        optimizer.step()
        assert model.w.grad[-1] == 796
        expect_values(model, w=[-4.0 * i for i in range(200)])


@STAGES
@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_read_under_no_sync_waits_for_a_slow_ranks_part_of_the_last_step(stage, is_cleared):
    """The pass rescales the sums that RMSprop's step has left, and zeroes what was cleared."""

    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, torch.optim.RMSprop, w=[0.0] * 200, other=[0.0])
        model(w=torch.full([200], 2.0), other=torch.ones(1)).backward()
        optimizer.step()
        if is_cleared:
            model.w.grad = None
        if rank == 0:
            apply_edits = GradSums.apply_edits
            GradSums.apply_edits = lambda *a, **k: time.sleep(0.1) or apply_edits(*a, **k)
        with model.no_sync():
            model(w=torch.ones(200)).backward()
        assert model.w.grad.tolist() == [1 if is_cleared else 3] * 200


@STAGES
def test_norms_and_scalings_read_no_gradient_whole(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, stage)
        loss_of(model, tokens(0, rank)).backward()
        optimizer._driver.grads.sums.read = None
        before = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        nn.utils.clip_grad_norm_(model.parameters(), 1, torch.inf)
        for param in model.parameters():
            param.grad /= 2
        norms = torch.stack([param.grad.norm() for param in model.parameters()])
        assert before > 0.1 and norms.norm().item() == pytest.approx(0.005, rel=1e-4)
        nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()


@STAGES
def test_a_gradient_that_is_repaired_is_stepped(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, w=[0.0, 0.0])
        model(w=[[torch.nan, 1.0], [1.0, 3.0]][rank]).backward()
        model.w.grad.nan_to_num_(5)
        optimizer.step()
        expect_values(model, w=[-5, -2])


@STAGES
def test_gradients_and_their_views_that_the_program_keeps_behave_as_tensors(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, w=[0.0, 0.0])
        model(w=[2.0 * rank, 2.0]).backward()
        first = model.w.grad
        optimizer.zero_grad()
        model(w=4.0).backward()
        view = model.w.grad.view(-1)
        model(w=1.0).backward()
        assert first.tolist() == [1, 2] and view.tolist() == [5, 5]
        view += first
        assert optimizer.clip_grad_norm_(85**0.5 / 2).item() == pytest.approx(85**0.5)
        assert_close(view, torch.tensor([3, 3.5]))
        view[0] = 0
        optimizer.step()
        expect_values(model, w=[0, -3.5])


@STAGES
@pytest.mark.parametrize("kind", [swt.ShardedGradScaler, torch.amp.GradScaler])
def test_unscaled_gradients_can_be_read_and_written(stage, kind):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, a=[0.0, 0.0], b=0.0)
        scaler = kind("cpu")
        scaler.scale(model(a=[2.0 * rank, 8.0], b=3.0)).backward()
        scaler.unscale_(optimizer)
        assert model.a.grad.tolist() == [1, 8] and model.b.grad.norm() == 3
        model.a.grad.clamp_(max=5)
        model.b.grad += 1
        scaler.step(optimizer)
        expect_values(model, a=[-1, -5], b=-4)
        scaler.update()
        model(b=1.0).backward()  # It adds to what the step has left.
        optimizer.step()
        expect_values(model, a=[-2, -10], b=-9)


@STAGES
def test_a_weighted_gradient_is_the_mean_over_the_tokens_and_is_used_up(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(stage, options={"weighted": True}, w=[0.0, 0.0])
        for total in (2, 2):
            model(w=[2.0, 6.0][rank]).backward()
            optimizer.add_weight(1 + 2 * rank)
            assert model.w.grad.tolist() == [total, total]
        model.w.grad[0] = 7
        optimizer.step()
        expect_values(model, w=[-7, -2])
        model(w=1.0).backward()
        optimizer.add_weight(1)
        with pytest.raises(shardwise.OrderError, match=r"call zero_grad\(\) between"):
            optimizer.step()


@BACKENDS
def test_collectives_take_gradients_and_released_weights(backend):
    @on_ranks(2)
    def _(rank):
        dist.init_process_group(backend)
        model, optimizer = with_sgd(3, w=[0.0, 0.0])
        model(w=2.0 * rank).backward()
        dist.all_reduce(model.w.grad, async_op=True).wait()
        if rank == 0:
            model.w.data.fill_(7)
        dist.broadcast(model.w.data, 0)
        optimizer.step()
        expect_values(model, w=[5, 5])


def test_a_write_to_a_gradient_on_one_rank_alone_is_an_error():
    def body(rank):
        model, optimizer = with_sgd(2, w=[0.0, 0.0])
        model(w=1.0).backward()
        if rank == 0:
            model.w.grad[0] = 0
        optimizer.step()

    with pytest.raises(shardwise.MismatchError, match="changed the averaged gradients"):
        on_ranks(2, body)
