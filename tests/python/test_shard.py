"""`shard` gives what plain PyTorch does."""

import contextlib
import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import (
    ANY_DEVICE,
    DEVICE,
    STAGES,
    Block,
    Net,
    Weights,
    adamw,
    expect_parity,
    expect_weights,
    loss_of,
    seeded,
    sgd,
    sharded,
    tokens,
    train,
)


@ANY_DEVICE
@STAGES
@pytest.mark.parametrize("size", [1, 2, 3])
def test_matches_one_process(stage, size):
    on_ranks(size, lambda rank: expect_parity(rank, size, stage) and None)


@pytest.mark.parametrize(
    "stage, options",
    [
        (2, {"shard_ranks": 2}),
        (3, {"shard_ranks": 2, "prefetch": False, "disable_reshard_on_root": False}),
        (3, {"reshard_after_forward": lambda unit: isinstance(unit, Net)}),
        (3, {"units": nn.Linear}),
        (3, {"units": None, "min_num_params": 0}),
        (None, {"preset": "zero3_min_memory"}),
        (None, {"preset": "zero3_speed"}),
        (1, {"move_params_to_cpu": True, "strict": True}),
    ],
)
def test_options_change_no_result(stage, options):
    def clip(model, _):
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    on_ranks(
        4, lambda rank: expect_parity(rank, 4, stage, options=options, before_step=clip) and None
    )


@ANY_DEVICE
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("gradients_too", [False, True])
def test_offload_changes_no_result(stage, gradients_too):
    def clip(model, _):
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    options = {"move_params_to_cpu": True, "move_grads_to_cpu": gradients_too}
    on_ranks(
        2, lambda rank: expect_parity(rank, 2, stage, options=options, before_step=clip) and None
    )


@pytest.mark.parametrize("backend", ["gloo", "shardwise"])
def test_follows_a_process_group(backend):
    @on_ranks(3)
    def _(rank):
        dist.init_process_group(backend)
        expect_parity(rank, 3, 2)
        last_two = dist.new_group([1, 2])
        if rank > 0:
            expect_parity(rank - 1, 2, 3, options={"process_group": last_two})
        dist.barrier()


def clip_by_method(model, optimizer, limit, order):
    if isinstance(optimizer, swt.ShardedOptimizer):
        return optimizer.clip_grad_norm_(limit, order)
    return nn.utils.clip_grad_norm_(model.parameters(), limit, order)


CLIPS = {
    "method": lambda m, o: clip_by_method(m, o, 0.3, 2),
    "method of another order": lambda m, o: clip_by_method(m, o, 0.3, 1),
    "method twice": lambda m, o: clip_by_method(m, o, 0.3, 2) + clip_by_method(m, o, 0.2, 2),
    "function": lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 0.3),
    "one by one": lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 0.3, foreach=False),
    "maximum": lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 0.03, math.inf),
    "some": lambda m, o: nn.utils.clip_grad_norm_(m.blocks[1].parameters(), 0.1),
    "value": lambda m, o: nn.utils.clip_grad_value_(m.parameters(), 0.01),
    "by hand": lambda m, o: torch.stack([p.grad.data.div_(3).norm() for p in m.parameters()]),
}


@pytest.mark.parametrize("stage", [0, pytest.param(2, marks=ANY_DEVICE), 3])
@pytest.mark.parametrize("kind", CLIPS)
def test_clipping_is_never_silently_lost(stage, kind):
    @on_ranks(2)
    def _(rank):
        norms = []
        expect_parity(
            rank, 2, stage, Net, sgd, before_step=lambda *both: norms.append(CLIPS[kind](*both))
        )
        assert_close(norms[3:], norms[:3])


@STAGES
def test_limits_that_are_given_once_clip_every_step(stage):
    def clip(model, optimizer):
        if not isinstance(optimizer, swt.ShardedOptimizer):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
        elif stage % 2:
            model.embed.weight.grad.norm()  # This takes another path.

    limits = {"max_grad_norm": 0.5, "max_grad_value": 0.02}
    on_ranks(
        2, lambda rank: expect_parity(rank, 2, stage, Net, sgd, limits, before_step=clip) and None
    )


@STAGES
@pytest.mark.parametrize("unsynced", [(), (0, 1), (0, 1, 2)])
def test_accumulates_with_and_without_no_sync(stage, unsynced):
    plain = seeded(Net)
    train(plain, sgd(plain), range(6), range(1))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, stage)
        for number in range(3):
            with model.no_sync() if number in unsynced else contextlib.nullcontext():
                (loss_of(model, tokens(0, 3 * rank + number)) / 3).backward()
            assert (optimizer.engine.phase("reduce").count == 0) == (number in unsynced)
        optimizer.step()
        expect_weights(model, plain)


@STAGES
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param("each block", marks=ANY_DEVICE),
        "two blocks",
        "one block twice",
        "inside a block",
    ],
)
def test_activation_checkpointing(stage, reentrant, shape):
    def saving(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    class Saving(Net):
        def through(self, block, x):
            if shape == "inside a block":
                return block(x)
            if shape == "two blocks":
                return saving(lambda x: self.blocks[0](block(x)), x)
            return saving(self.blocks[0] if shape == "one block twice" else block, x)

    def make():
        model = Saving()
        for block in model.blocks if shape == "inside a block" else ():
            block.forward = lambda x, block=block: saving(lambda x: Block.forward(block, x), x)
        return model

    on_ranks(2, lambda rank: expect_parity(rank, 2, stage, make, sgd, tolerance=1e-5) and None)


def test_reentrant_checkpoints_make_one_pass_even_if_they_come_first():
    def loss(model, batch):
        x = torch.ones(12, requires_grad=True)
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x.sum()

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, 2, bucket_cap_mb=25)
        train(model, optimizer, [rank], range(1), loss)
        assert optimizer.engine.phase("reduce").count == 1


@ANY_DEVICE
@STAGES
def test_autocast(stage):
    def loss(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss_of(model, batch) + loss_of(model, batch.flip(0))

    on_ranks(
        2, lambda rank: expect_parity(rank, 2, stage, Net, sgd, steps=range(1), loss=loss) and None
    )


@ANY_DEVICE
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("scaler_class", [swt.ShardedGradScaler, torch.amp.GradScaler])
def test_a_scaler_unscales_skips_and_grows(stage, scaler_class):
    def run(model, optimizer, scaler, ranks):
        for step in range(5):
            for rank in ranks:
                factor = math.inf if (step, rank) == (1, 1) else 1 / len(ranks)
                scaler.scale(loss_of(model, tokens(step, rank)) * factor).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                clip_by_method(model, optimizer, 0.3, 2)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.state_dict()

    @on_ranks(2)
    def _(rank):
        plain = seeded(Net)
        expected = run(plain, sgd(plain), torch.amp.GradScaler(DEVICE, growth_interval=2), range(2))
        model, optimizer = sharded(Net, sgd, stage)
        assert run(model, optimizer, scaler_class(DEVICE, growth_interval=2), [rank]) == expected
        expect_weights(model, plain)


@ANY_DEVICE
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_keeps_master_weights(stage, dtype):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=[1 + 2**-20])
        optimizer = torch.optim.SGD(model.parameters(), lr=2**-16)
        model, optimizer = swt.shard(model, optimizer, stage, compute_dtype=dtype, reduce_fp16=True)
        scaler = swt.ShardedGradScaler(DEVICE, init_scale=4)
        for _ in range(3):
            loss = model(w=torch.ones(1))
            assert loss.dtype == model.w.dtype == dtype
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        state = swt.full_state_dict(model)
        assert rank or state["w"].item() == 1 + 2**-20 - 3 * 2**-16


@ANY_DEVICE
@STAGES
def test_bf16_training_matches_plain_bf16_over_fp32_masters(stage):
    def train_plainly():
        masters, model = seeded(Net), seeded(Net).bfloat16()
        optimizer = sgd(masters)
        for step in range(2):
            for rank in range(2):
                loss = loss_of(model, tokens(step, rank))
                gradients = torch.autograd.grad(loss, list(model.parameters()))
                for master, gradient in zip(masters.parameters(), gradients, strict=True):
                    master.grad = gradient.float() / 2 + (master.grad if rank else 0)
            optimizer.step()
            model.load_state_dict(masters.state_dict())
        return masters

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, stage, mixed_precision=True)
        train(model, optimizer, [rank], range(2))
        expect_weights(model, train_plainly(), 1e-4)


def test_mixed_precision_leaves_buffers_and_running_means_their_precision():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.01), nn.Linear(1, 1))
    model.register_buffer("angle", torch.tensor(1001.0))
    swt.shard(model, sgd(model), mixed_precision=True)
    for _ in range(500):
        assert model(torch.tensor([[9.0], [11.0]])).dtype == torch.bfloat16
    assert model[0].running_mean.item() == pytest.approx(10 * (1 - 0.99**500), abs=1e-3)
    assert model.angle.item() == 1001


@pytest.mark.parametrize("stage", [2, 3])
def test_a_recurrent_net(stage):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0]

    def make():
        return nn.Sequential(nn.Embedding(17, 8), Recurrent(8, 17, batch_first=True))

    on_ranks(2, lambda rank: expect_parity(rank, 2, stage, make, sgd, {"units": nn.LSTM}) and None)


def convolutional():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    layers += [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.last = nn.Linear(6, 3)

    def forward(self, x):
        for choice in (x.flatten()[:2] > 0).tolist():  # The last expert is never used.
            x = self.experts[choice + (x.sum() > 0)](x).tanh()
        return self.last(x)


@STAGES
@pytest.mark.parametrize("make", [convolutional, Branching])
def test_matches_ddp(stage, make):
    def run(model, optimizer, rank):
        generator = torch.Generator().manual_seed(rank)
        for _ in range(6):
            model(torch.randn(5, 2, 6, 6, generator=generator)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return model.eval()(torch.ones(1, 2, 6, 6))

    @on_ranks(2)
    def _(rank):
        dist.init_process_group("gloo")
        plain = seeded(make, rank)
        expected = run(
            DistributedDataParallel(plain, find_unused_parameters=True), adamw(plain), rank
        )
        model, optimizer = sharded(make, adamw, stage, seed=rank, units=[nn.Conv2d, nn.BatchNorm2d])
        assert_close(run(model, optimizer, rank), expected, rtol=0, atol=1e-4)
        expect_weights(model, plain, 1e-4)
        assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=1e-4)
        dist.barrier()


def test_models_that_cannot_be_sharded_are_refused_and_left_as_they_were():
    def overlapping():
        model = Weights(a=[1, 2], b=[1])
        model.b.data = model.a.data[1:]
        return model

    for message, model, options in [
        ('"w" is torch.float64', Weights(w=torch.ones(1).double()), {}),
        ('"w" is torch.complex64', nn.ParameterDict({"w": torch.ones(1) * 1j}), {}),
        ('"a" and "b" are two parameters in the same memory', overlapping(), {}),
        ("has a max_norm", nn.Embedding(3, 2, max_norm=1.0), {}),
        ("has no shape yet", nn.LazyLinear(2), {}),
        ("stage must be from 0 to 3", Weights(w=1.0), {"stage": 4}),
        ("max_grad_norm must be above 0", Weights(w=1.0), {"max_grad_norm": 0}),
        ("settings of stage 3", Weights(w=1.0), {"reshard_after_forward": False}),
    ]:
        with pytest.raises(shardwise.ArgumentError, match=message):
            swt.shard(model, torch.optim.SGD(model.parameters(), 1), **options)
        assert not hasattr(model, "no_sync")
    model = Weights(a=1.0, b=1.0)
    with pytest.raises(TypeError, match="no option 'flatten_parameters'"):
        swt.shard(model, sgd(model), flatten_parameters=True)


@STAGES
def test_copies_and_unsharded_models_are_plain(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = expect_parity(rank, 2, stage)
        loss_of(model, tokens(0, rank)).backward()
        with swt.gathered(model):
            copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        for each in (*copies, swt.unshard(model)):
            assert_close(each.state_dict(), copies[0].state_dict())
            assert each.head.weight is each.embed.weight and each.head.weight.grad is None
        for each in (*copies, model):
            train(each, sgd(each), [0], range(1))
            assert_close(each.state_dict(), copies[0].state_dict())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_that_is_dropped_frees_its_engine(stage):
    @on_ranks(1)
    def _(rank):
        model, optimizer = expect_parity(rank, 1, stage)
        loss_of(model, tokens(0, rank)).backward()
        references = [weakref.ref(optimizer._driver.engine_state), weakref.ref(model.embed.weight)]
        del model, optimizer
        gc.collect()
        assert [each() for each in references] == [None, None]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_compiled_model_trains(stage):
    @on_ranks(1)
    def _(rank):
        plain = seeded(Net)
        train(plain, sgd(plain), [0])
        model, optimizer = sharded(Net, sgd, stage)
        compiled = torch.compile(model, backend="aot_eager")
        train(compiled, optimizer, [0])
        expect_weights(compiled, plain)


def test_predicts_with_the_options_of_hybrid_training():
    @on_ranks(2)
    def _(rank):
        model, _ = swt.shard(Weights(w=2.0), None, 2, shard_ranks=2)
        assert model(w=3.0) == 6
