"""Loops that change what is trained, and by which optimizer. Plain PyTorch is the reference."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, RAdam, lr_scheduler

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch import _compat
from training import (
    STAGES,
    Block,
    Net,
    Weights,
    adamw,
    expect_values,
    expect_weights,
    loss_of,
    seeded,
    sgd,
    tokens,
    train,
)


def follows_plain_pytorch(stage, program, tolerance=2e-6, **options):
    """Runs `program(model, shard, ranks)` in one plain process, and sharded on two ranks."""

    @on_ranks(2)
    def _(rank):
        def shard(model, optimizer=None):
            options_ = {"units": Block, "poison": True, "bucket_cap_mb": 0.002, **options}
            return swt.shard(model, optimizer, stage, **options_)[1]

        plain, model = seeded(Net), seeded(Net, rank)
        program(plain, lambda model, optimizer=None: optimizer, [0, 1])
        program(model, shard, [rank])
        expect_weights(model, plain, tolerance)


def clip(model, _):
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)


@STAGES
@pytest.mark.parametrize("kind", [SGD, AdamW, RAdam, torch.optim.Adafactor])
@pytest.mark.parametrize("zeroes_first", [False, True])
def test_an_optimizer_may_be_made_after_shard(stage, kind, zeroes_first):
    def program(model, shard, ranks):
        shard(model)
        optimizer = kind(model.parameters(), lr=0.01, **({"eps": 1e-4} if kind is AdamW else {}))
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        if zeroes_first:
            optimizer.zero_grad()
        for step in range(3):
            train(model, optimizer, ranks, [step], before_step=clip)
            scheduler.step()

    follows_plain_pytorch(stage, program, 1e-5)


@STAGES
def test_a_model_takes_memory_for_training_only_once_it_is_trained(stage):
    @on_ranks(2)
    def _(rank):
        model, _ = swt.shard(Weights(w=[0.0] * 1000), stage=stage)
        model(w=1.0)
        (engine_state,) = model._shardwise.engine_states
        memory = engine_state.engine.memory()
        assert memory.gradients == memory.optimizer == 0
        with pytest.raises(shardwise.OrderError, match="without an optimizer"):
            model(w=1.0).backward()

        first = weakref.ref(engine_state)
        del engine_state
        optimizer = SGD(model.parameters(), 1)
        model(w=[1.0, 3.0][rank]).backward()
        optimizer.step()
        expect_values(model, w=[-2] * 1000)
        gc.collect()
        assert first() is None
        assert optimizer.engine.stage == stage


@STAGES
@pytest.mark.parametrize("kind", [SGD, RAdam])
@pytest.mark.parametrize("clears", ["optimizer", "model", "to zero"])
def test_an_optimizer_may_have_part_of_the_model_and_gain_groups(stage, kind, clears):
    def program(model, shard, ranks):
        settings = {"momentum": 0.9} if kind is SGD else {}
        optimizer = shard(model, kind(model.blocks[2].parameters(), lr=0.05, **settings))
        for step in range(5):
            if step == 2:
                optimizer.add_param_group({"params": model.blocks[0].parameters(), "lr": 0.01})
            for rank in ranks:
                (loss_of(model, tokens(step, rank)) / len(ranks)).backward()
            if step == 3:
                optimizer.add_param_group({"params": model.embed.parameters()})
            optimizer.step()
            (optimizer if clears == "optimizer" else model).zero_grad(clears != "to zero")

    follows_plain_pytorch(stage, program, 1e-5)


@STAGES
@pytest.mark.parametrize("is_in_optimizer", [False, True])
def test_frozen_parameters_may_be_trained_later(stage, is_in_optimizer):
    def program(model, shard, ranks):
        model.blocks[:2].requires_grad_(False)
        params = [p for p in model.parameters() if p.requires_grad or is_in_optimizer]
        optimizer = shard(model, AdamW(params, lr=0.01, eps=1e-4))
        for step in range(4):
            if step == 2:  # The last step's gradients are still there.
                model.blocks[1].requires_grad_(True)
                if not is_in_optimizer:
                    optimizer.add_param_group({"params": model.blocks[1].parameters()})
            losses = [loss_of(model, tokens(step, rank)) / len(ranks) for rank in ranks]
            optimizer.zero_grad()
            sum(losses).backward()
            clip(model, optimizer)
            optimizer.step()

    follows_plain_pytorch(stage, program, 1e-5)


@STAGES
def test_a_model_may_gain_a_layer(stage):
    def program(model, shard, ranks):
        optimizer = shard(model, sgd(model))
        train(model, optimizer, ranks, [0])
        model.blocks.append(seeded(Block, ranks[0]))
        optimizer.add_param_group({"params": model.blocks[3].parameters()})
        train(model, optimizer, ranks, [1, 2], before_step=clip)

    follows_plain_pytorch(stage, program)


@STAGES
def test_an_optimizer_may_be_replaced(stage):
    def program(model, shard, ranks):
        first = shard(model, adamw(model))
        train(model, first, ranks, [0])
        unused = SGD(model.parameters(), 100)
        train(model, first, ranks, [1])
        train(model, sgd(model), ranks, [2, 3], before_step=clip)
        if len(ranks) == 1:
            with pytest.raises(shardwise.OrderError, match="taken over"):
                first.step()
        del unused

    follows_plain_pytorch(stage, program, 1e-5)


@STAGES
@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_a_layer_may_be_replaced_and_another_frozen(stage, keeps_optimizer):
    def program(model, shard, ranks):
        optimizer = shard(model, sgd(model))
        train(model, optimizer, ranks, [0])
        for step in (1, 2):
            model.blocks[0].requires_grad_(False)
            model.blocks[step] = seeded(Block, step)
            if keeps_optimizer:
                optimizer.add_param_group({"params": model.blocks[step].parameters()})
            else:
                optimizer = sgd(model)
            train(model, optimizer, ranks, [step])

    follows_plain_pytorch(stage, program)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("can_swap", sorted({False, _compat.CAN_SWAP_MEMORY}))
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_views_of_the_weights_follow_them_or_are_an_error(stage, can_swap, mixed_precision):
    @on_ranks(2)
    def _(rank):
        _compat.CAN_SWAP_MEMORY = can_swap
        model, _ = swt.shard(Weights(w=0.0), stage=stage, mixed_precision=mixed_precision)
        view, state = model.w.data, model.state_dict()
        optimizer = SGD(model.parameters(), 1)
        model(w=2.0).backward()
        if not can_swap:
            with pytest.raises(shardwise.OrderError, match='has a view of "w"'):
                optimizer.step()
            return
        optimizer.step()
        assert view == state["w"] == -2
        view.add_(5)
        expect_values(model, w=3)


def test_regrouping_does_not_hide_writes_that_differ_by_rank():
    @on_ranks(2)
    def _(rank):
        model = Weights(a=1.0, b=1.0)
        model, optimizer = swt.shard(model, SGD([model.a], 1))
        model.a.data.fill_(rank)
        optimizer.add_param_group({"params": [model.b]})
        with pytest.raises(shardwise.OrderError, match="different values"):
            model(a=1.0).backward()


@STAGES
def test_two_optimizers_may_be_made_after_shard(stage):
    def program(model, shard, ranks):
        shard(model)
        both = [SGD(model.embed.parameters(), 0.1), AdamW(model.blocks.parameters(), eps=1e-4)]
        train(model, both, ranks)

    follows_plain_pytorch(stage, program)


@STAGES
def test_a_scheduler_may_give_sgd_momentum(stage):
    def program(model, shard, ranks):
        optimizer = shard(model, SGD(model.parameters(), 0.1, dampening=0.5))
        train(model, optimizer, ranks, [0])
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        train(model, optimizer, ranks, [1, 2, 3], before_step=lambda *_: scheduler.step())

    follows_plain_pytorch(stage, program)


@STAGES
def test_regrouping_keeps_the_fp32_values_of_mixed_precision(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(a=1 + 2**-12, b=1 + 2**-13)
        model.b.requires_grad_(False)
        model, optimizer = swt.shard(model, SGD([model.a], 1), stage, mixed_precision=True)
        for gradients in ({"a": 2**-14}, {"a": 2**-14, "b": 2**-15}):
            model(**gradients).backward()
            optimizer.step()
            optimizer.zero_grad()
            if not model.b.requires_grad:
                optimizer.add_param_group({"params": [model.b.requires_grad_(True)]})
        state = swt.full_state_dict(model)
        assert rank or state == {"a": 1 + 2**-13, "b": 1 + 2**-13 - 2**-15}


@STAGES
def test_a_rank_without_a_batch_adds_nothing_to_the_first_step(stage):
    @on_ranks(2)
    def _(rank):
        model, _ = swt.shard(Weights(w=0.0), stage=stage)
        optimizer = SGD(model.parameters(), 1)
        for gradient, _ in swt.uneven(model, [[4.0], []][rank]):
            model(w=gradient).backward()
            optimizer.step()
        expect_values(model, w=-2)


@STAGES
def test_a_late_optimizer_over_part_of_the_model_resumes(stage, tmp_path):
    def begin(model, shard):
        shard(model)
        return AdamW(model.blocks.parameters(), lr=0.01, eps=1e-4)

    def program(model, shard, ranks):
        if len(ranks) == 2:
            return train(model, begin(model, shard), ranks, range(4))
        earlier = seeded(Net)
        optimizer = begin(earlier, shard)
        train(earlier, optimizer, ranks, [0, 1])
        swt.save(tmp_path / "saved", earlier, optimizer)
        optimizer = begin(model, shard)
        swt.load(tmp_path / "saved", model, optimizer)
        train(model, optimizer, ranks, [2, 3])

    follows_plain_pytorch(stage, program, 1e-5)


def test_an_optimizer_that_wraps_the_sharded_one_leaves_the_step_to_it():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self):
            self.inner.step()

    def program(model, shard, ranks):
        train(model, Wrapper(shard(model, sgd(model))), ranks)

    follows_plain_pytorch(2, program)


def test_an_optimizer_that_is_mainly_for_another_model_stays_plain():
    @on_ranks(2)
    def _(rank):
        teacher, student = swt.shard(Weights(w=5.0))[0], Weights(w=0.0)
        optimizer = SGD([teacher.w, student.w], 1)
        student(w=teacher.w.detach()).backward()
        optimizer.step()
        assert (teacher.w, student.w) == (5, -5)


def test_a_graph_from_before_the_change_is_refused_at_stage_3():
    @on_ranks(2)
    def _(rank):
        model = Weights(a=1.0, b=1.0)
        model, optimizer = swt.shard(model, SGD([model.a], 1), 3)
        loss = model(a=1.0, b=1.0)
        optimizer.add_param_group({"params": [model.b]})
        optimizer.zero_grad()
        with pytest.raises(shardwise.OrderError, match="changed since this forward pass"):
            loss.backward()


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_data_that_is_assigned_counts_as_a_write(stage, mixed_precision):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=0.0)
        optimizer = SGD(model.parameters(), 1)
        model, optimizer = swt.shard(model, optimizer, stage, mixed_precision=mixed_precision)
        for gradient in (-4.0, 0.5):
            model(w=gradient).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.w.data = model.w.data.clamp(max=1)
        assert rank or model.w == 0.5
        assert swt.full_state_dict(model) == [{"w": 0.5}, {}][rank]

        kept, model.w.data = model.w.data, torch.full_like(model.w, 7)
        with pytest.raises(shardwise.OrderError, match="still has the old data"):
            swt.full_state_dict(model)
        model.w.data = kept
        expect_values(model, w=0.5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_cannot_be_in_ddp_or_fsdp_too(stage):
    from torch.distributed.fsdp import fully_shard

    @on_ranks(2)
    def _(rank):
        dist.init_process_group("gloo")
        for wrap, name in ((DistributedDataParallel, "DistributedData"), (fully_shard, "FSDP")):
            wrapped = wrap(seeded(Net))
            with pytest.raises(shardwise.ArgumentError, match=name):
                swt.shard(wrapped, sgd(wrapped), stage)
        model = seeded(Net)
        model, optimizer = swt.shard(model, sgd(model), stage)
        with pytest.raises(shardwise.ArgumentError, match="has been through shard"):
            DistributedDataParallel(model)
        dist.barrier()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_profiler_shows_the_work_by_name(stage):
    @on_ranks(2)
    def _(rank):
        model = seeded(Net)
        model, optimizer = swt.shard(model, sgd(model), stage, units=Block)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(model, optimizer, [rank], [0])
        work = ["reduce gradients"] if stage == 2 else ['gather "blocks.1"', 'reduce "blocks.1"']
        expected = {f"shardwise::{name}" for name in (*work, "norm", "update")}
        assert expected <= {event.name for event in profile.events()}
