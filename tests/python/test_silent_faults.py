"""Loops that could give a wrong number in silence. Each gives the right one, or an error."""

import contextlib
import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD

import shardwise
import shardwise.torch as swt
from ranks import on_ranks, wait_until
from training import STAGES, Block, Net, Weights, expect_values, seeded, sgd, sharded, tokens, train


def step(model, optimizer, **gradients):
    model(**gradients).backward()
    optimizer.step()
    optimizer.zero_grad()


def sharded_weights(stage, make_optimizer=lambda params: SGD(params, 1), *, w=0.0, **options):
    model = Weights(w=w)
    return swt.shard(model, make_optimizer(model.parameters()), stage, **options)


@STAGES
def test_an_optimizer_that_shard_has_not_seen_cannot_train_unaveraged(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=0.0)
        optimizer = SGD(model.parameters(), 1)
        swt.shard(model, stage=stage)
        with pytest.raises(shardwise.OrderError, match="without an optimizer"):
            step(model, optimizer, w=[1.0, 3.0][rank])
        expect_values(model, w=0)


@STAGES
def test_a_parameter_that_is_added_after_shard_is_averaged(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(stage)
        step(model, optimizer, w=1.0)
        model.late = nn.Parameter(torch.zeros(()))
        step(model, SGD([model.late], 1), w=1.0, late=float(rank))
        expect_values(model, w=-1, late=-0.5)


def test_a_parameter_that_is_added_with_different_values_cannot_be_trained_so():
    @on_ranks(2)
    def _(rank):
        model, _ = sharded_weights(2)
        model.late = nn.Parameter(torch.tensor(float(rank)))
        with pytest.raises(shardwise.OrderError, match="other values"):
            model(w=1.0, late=1.0).backward()


@STAGES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_all_ranks_write_while_gathered_stays(stage, dtype):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.zeros(3, dtype=dtype), base=torch.ones(3, dtype=dtype))
        model.base.requires_grad_(False)
        model, optimizer = swt.shard(model, SGD([model.w], 1), stage)
        step(model, optimizer, w=[-1.0, -2, -3])
        with swt.gathered(model):
            model.base.data += model.w.data  # So an adapter is merged.
            model.w.data = torch.zeros(3, dtype=dtype) if stage == 3 else model.w.data.zero_()
        assert model(base=1.0) == 9
        step(model, optimizer, w=1.0)
        expect_values(model, w=[-1, -1, -1], base=[2, 3, 4])


class OwnAdamW(torch.optim.AdamW):
    def step(self):
        super().step()


@STAGES
@pytest.mark.parametrize("kind", [torch.optim.RAdam, OwnAdamW, torch.optim.Adafactor])
def test_ranks_cannot_step_one_tensor_at_two_rates(stage, kind):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(stage, lambda params: kind(params, 0.1), w=[1.0, 2.0])
        step(model, optimizer, w=1.0)
        optimizer.param_groups[0]["lr"] = [0.1, 0.01][rank]
        with pytest.raises(shardwise.MismatchError, match=r"lr.*0\.01"):
            step(model, optimizer, w=1.0)


@STAGES
@pytest.mark.parametrize("kind", [SGD, torch.optim.RAdam])
@pytest.mark.filterwarnings("ignore:a gradient is inf or NaN")
def test_skips_are_counted_and_a_long_run_of_them_is_an_error(stage, kind, capfd):
    @on_ranks(2)
    def last(rank):
        model, optimizer = sharded_weights(stage, lambda params: kind(params, 1))
        with pytest.raises(shardwise.DivergedError, match="20 steps in a row"):
            for number in range(1, 201):
                is_bad = rank == 1 and (number == 3 or number >= 20)
                step(model, optimizer, w=torch.nan if is_bad else 1.0)
        return number

    log = capfd.readouterr().err
    assert last in (39, 40) and "1 of 3 steps skipped" in log and "21 of 39 steps skipped" in log


@pytest.mark.parametrize("kind", [swt.ShardedGradScaler, torch.amp.GradScaler])
def test_a_loss_scale_that_has_fallen_to_its_floor_is_an_error(kind):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(2)
        scaler = kind("cpu")
        with pytest.raises(shardwise.DivergedError):
            for _ in range(45):
                scaler.scale(model(w=torch.nan)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert 2**-6 <= scaler.get_scale() <= 1


@STAGES
def test_assigned_gradients_are_clipped_only_as_their_mean(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(stage)
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
            for is_assigned in (True, False):
                if is_assigned:
                    model.w.grad = torch.tensor([10.0, -2.0][rank])
                else:
                    with model.no_sync():
                        model(w=[10.0, -2.0][rank]).backward()
                clip(model.parameters(), 1)
                with pytest.raises(shardwise.OrderError, match="still this rank's own"):
                    optimizer.step()
                optimizer.zero_grad()
        model.w.grad = torch.tensor([10.0, -2.0][rank])
        assert optimizer.clip_grad_norm_(1) == 4
        optimizer.step()
        expect_values(model, w=-1)

        other = nn.Parameter(torch.zeros(()))
        other.grad = torch.tensor(3.0)
        assert nn.utils.clip_grad_norm_(other, 1) == 3


@STAGES
def test_a_gradient_may_be_assigned_to_a_parameter_that_the_pass_left_unused(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(used=0.0, unused=0.0)
        model, optimizer = swt.shard(model, SGD(model.parameters(), 1), stage)
        model(used=1.0).backward()
        model.unused.grad = torch.tensor([1.0, 3.0][rank])
        optimizer.step()
        expect_values(model, used=-1, unused=-2)


@STAGES
def test_the_step_averages_the_values_that_assigned_gradients_then_show(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(stage)
        model.w.grad = torch.tensor([10.0, -2.0][rank])
        model.w.grad.clamp_(max=4)
        assert model.w.grad == [4, -2][rank]
        optimizer.step()
        expect_values(model, w=-1)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("optimizer_class", [SGD, torch.optim.RAdam])
def test_hidden_writes_that_differ_by_rank_are_an_error(stage, mixed_precision, optimizer_class):
    @on_ranks(2)
    def _(rank):
        def write_after_clipping(model, _):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            model.blocks[1].up.weight.data[0, 0] += rank

        model, optimizer = sharded(
            Net, lambda m: optimizer_class(m.parameters()), stage, mixed_precision=mixed_precision
        )
        train(model, optimizer, [rank])
        with pytest.raises(shardwise.OrderError, match=r"different values .*blocks\.1\.up"):
            train(model, optimizer, [rank], [3], before_step=write_after_clipping)


def test_a_hidden_write_in_a_forward_pass_is_an_error_at_stage_3():
    class Clamping(Weights):
        def forward(self, **gradients):
            self.w.view(-1).data.clamp_(max=1)
            return super().forward(**gradients)

    @on_ranks(2)
    def _(rank):
        model = Clamping(w=[5.0, 0.0])
        model, optimizer = swt.shard(model, SGD(model.parameters(), 1), 3)
        with pytest.raises(shardwise.OrderError, match=r'"w" was written to .* lost'):
            step(model, optimizer, w=1.0)


def test_a_hidden_write_is_an_error_at_stage_3_without_an_optimizer_too():
    class Clamping(Weights):
        def forward(self):
            self.w.view(-1).data.clamp_(max=1)

    @on_ranks(2)
    def _(rank):
        model, _ = swt.shard(Clamping(w=[5.0, 0.0]), stage=3)
        with pytest.raises(shardwise.OrderError, match=r'"w" was written to .* lost'):
            model()


def test_hidden_writes_that_differ_by_rank_are_not_saved(tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(2)
        model.w.data.add_(1 + rank)
        with pytest.raises(shardwise.OrderError, match="different values"):
            swt.save(tmp_path / "refused", model, optimizer)
        with pytest.raises(shardwise.OrderError, match="different values"):
            swt.full_state_dict(model)
        with swt.gathered(model, writable=True):
            pass
        step(model, optimizer, w=3.0)
        expect_values(model, w=-2)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_parameter_has_a_gradient_only_if_some_rank_has_used_it(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(both=0.0, one=0.0, none=0.0)
        model, optimizer = swt.shard(model, SGD(model.parameters(), 1), stage)
        for _ in range(2):
            model(both=1.0, **({"one": 4.0} if rank else {})).backward()
            assert [p.grad is not None for p in model.parameters()] == [True, True, False]
            optimizer.step()
            optimizer.zero_grad()
        expect_values(model, both=-2, one=-4, none=0)


def test_a_numpy_view_of_a_gathered_weight_keeps_its_values():
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, 3)
        views = []

        def look(module, *_):
            views.append(module.weight.detach().numpy())
            views.append(np.asarray(module.weight[:].data))
            views.append(np.from_dlpack(module.weight.T.T.detach()))

        hook = model.blocks[0].up.register_forward_hook(look)
        with torch.no_grad():
            model(tokens(0, rank))
        hook.remove()
        with swt.gathered(model):
            look(model.blocks[0].up)
        train(model, optimizer, [rank])
        expected = seeded(Net).blocks[0].up.weight.detach().numpy()
        assert [np.array_equal(view, expected) for view in views] == [True] * 6


def test_packed_floats_arrive_whole():
    def packed(first):
        return torch.arange(first, first + 8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    def bytes_in(tensor):
        return tensor.view(torch.uint8).tolist()

    @on_ranks(2)
    def _(rank):
        dist.init_process_group("shardwise")
        own = packed(1 + 8 * rank)
        calls = [(lambda t: dist.broadcast(t, 0), lambda a, b: dist.all_gather_into_tensor(b, a))]
        with contextlib.suppress(BufferError):  # Old releases of PyTorch do not export the type.
            own.__dlpack__(max_version=(1, 1))
            comm = shardwise.Communicator()
            calls.append((comm.broadcast, comm.all_gather))
        for broadcast, gather in calls:
            broadcast(values := packed(1 + 8 * rank))
            assert bytes_in(values) == list(range(1, 9))
            gather(own, both := torch.zeros(16, dtype=torch.uint8).view(own.dtype))
            assert bytes_in(both) == list(range(1, 17))
        (dist.recv if rank else dist.send)(own, 1 - rank)
        assert bytes_in(own) == list(range(1, 9))


@STAGES
@pytest.mark.parametrize("mixed", [False, True])
def test_a_model_that_is_dropped_frees_its_memory_without_the_collector(stage, mixed):
    def resident_mib():
        ctypes.CDLL(None).malloc_trim(0)  # The allocator keeps some of what has been freed.
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) / 256

    def trial():
        model = nn.Sequential(Block(1024), nn.BatchNorm1d(1024))  # 16 MiB.
        model, optimizer = swt.shard(model, sgd(model), stage, units=Block, mixed_precision=mixed)
        model(torch.ones(2, 1024)).sum().backward()
        optimizer.step()
        return weakref.ref(model)

    @on_ranks(2)
    def _(rank):
        gc.disable()
        trial(), trial()
        before = resident_mib()
        assert all(trial()() is None for _ in range(6))
        wait_until(lambda: resident_mib() < before + 64)  # Another thread frees the last one.


@STAGES
def test_a_copy_of_a_model_with_every_hook_is_plain(stage):
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model, _ = swt.shard(model, sgd(model), stage, mixed_precision=True)
        with swt.gathered(model):
            other = copy.deepcopy(model)
        if rank == 0:
            other(torch.eye(2).bfloat16()).sum().backward()
            assert type(other[0].weight.grad) is type(other.state_dict()["0.bias"]) is torch.Tensor


EDITS = {
    "number": lambda params, value: [param.grad.div_(value) for param in params],
    "tensor": lambda params, value: [param.grad.mul_(torch.tensor(value)) for param in params],
    "keyword": lambda params, value: [param.grad.clamp_(max=value) for param in params],
    "element": lambda params, value: [param.grad[7].fill_(value) for param in params],
    "norm": nn.utils.clip_grad_norm_,
    "value": nn.utils.clip_grad_value_,
}


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_ranks_cannot_scale_their_shards_of_a_gradient_differently(stage, edit):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded_weights(stage, w=[0.0] * 200)
        model(w=4.0).backward()
        EDITS[edit]([model.w], 2.0 + rank)
        with pytest.raises(shardwise.MismatchError, match="different numbers"):
            optimizer.step()
        optimizer.zero_grad()
        model(w=4.0).backward()
        model.w.grad.div_(2)
        optimizer.step()
        expect_values(model, w=[-2] * 200)


def test_a_write_that_rank_0_has_not_made_while_gathered_is_an_error():
    @on_ranks(2)
    def _(rank):
        model, _ = sharded_weights(3)
        with pytest.raises(shardwise.OrderError, match="not on rank 0"), swt.gathered(model):
            model.w.data.fill_(rank)
