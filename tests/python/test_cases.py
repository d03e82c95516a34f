"""Small inputs that have hurt the users of other libraries, with results worked out apart."""

import contextlib
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, AdamW
from torch.utils.checkpoint import checkpoint

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import SHARDED_STAGES, Weights, expect_values

pytestmark = SHARDED_STAGES


def with_sgd(model, lr, stage, **options):
    return swt.shard(model, SGD(model.parameters(), lr), stage, **options)


def test_a_weight_that_is_tied_across_units_counts_once(stage):
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.Embedding(3, 1), nn.Linear(1, 3, bias=False))
        model[0].weight = model[1].weight = nn.Parameter(torch.tensor([[1.0], [2], [3]]))
        model, optimizer = with_sgd(model, 0.125, stage, units=list(model))
        model(torch.tensor(0)).sum().backward()
        optimizer.step()
        assert optimizer.report().norm == pytest.approx(7.141428)
        expect_values(model, **dict.fromkeys(["0.weight", "1.weight"], [[0.125], [1.875], [2.875]]))


def test_one_unit_holds_a_frozen_weight_and_two_groups(stage):
    def run(frozen_size):
        model = Weights(f=torch.ones(frozen_size, dtype=torch.bfloat16), a=1.0, b=1.0)
        model.f.requires_grad_(False)
        groups = [{"params": [model.f, model.a], "weight_decay": 0.1}, {"params": [model.b]}]
        model, optimizer = swt.shard(model, AdamW(groups, 0.1, weight_decay=0), stage)
        model(f=1.0, a=1.0, b=1.0).backward()
        optimizer.step()
        expect_values(model, f=[1] * frozen_size, a=0.89, b=0.9)
        assert model.f.dtype == torch.bfloat16 and model.f.grad is None
        return optimizer.engine.memory().gradients, optimizer.engine.memory().optimizer

    @on_ranks(2)
    def _(rank):
        assert run(1) == run(10_000)


def test_ranks_that_own_nothing_take_part(stage, tmp_path):
    def make():
        return with_sgd(Weights(a=1.0, b=[1, 1], c=torch.ones(0, 8)), 0.5, stage)

    @on_ranks(4)
    def _(rank):
        model, optimizer = make()
        model(a=1.0, b=1.0, c=1.0).backward()
        optimizer.step()
        swt.save(tmp_path, model, optimizer)
        model, optimizer = make()
        swt.load(tmp_path, model, optimizer)
        expect_values(model, a=0.5, b=[0.5, 0.5])
        assert model.c.shape == (0, 8)


def test_unused_parameters_and_any_order_of_gradients(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(Weights(a=0.0, b=0.0, c=0.0), 1, stage, bucket_cap_mb=1e-6)
        model(**[{"a": 2.0, "b": 1.0, "c": 2.0}, {"c": 4.0, "b": 3.0}][rank]).backward()
        optimizer.step()
        expect_values(model, a=-1, b=-2, c=-3)

        model = Weights(a=1.0, b=1.0)
        model, optimizer = swt.shard(model, AdamW(model.parameters(), 0.1, weight_decay=0.1), stage)
        for gradients in ({"a": 1.0, "b": 1.0}, {"a": 1.0}):
            model(**gradients).backward()
            optimizer.step()
            optimizer.zero_grad()
        expect_values(model, b=0.89)
        optimizer.consolidate_state_dict()
        assert rank or optimizer.state_dict()["state"][1]["step"] == 1


@pytest.mark.parametrize("syncs", [False, True])
@pytest.mark.parametrize("offloads", [False, True])
def test_clipping_sees_every_micro_batch(stage, syncs, offloads):
    @on_ranks(2)
    def _(rank):
        options = {"max_grad_norm": 1, "move_params_to_cpu": offloads}
        model, optimizer = with_sgd(Weights(w=[0, 0]), 1, stage, **options)
        with contextlib.nullcontext() if syncs else model.no_sync():
            model(w=[[2.0, 0], [4.0, 0]][rank]).backward()
        model(w=[[0, 6.0], [0, 2.0]][rank]).backward()
        optimizer.step()
        assert optimizer.report().norm == 5
        expect_values(model, w=[-0.6, -0.8])


def test_uneven_inputs(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(Weights(w=0.0), 1, stage)
        for gradient, _ in swt.uneven(model, [2.0] * (2 - rank)):
            model(w=gradient).backward()
            optimizer.step()
            optimizer.zero_grad()
        expect_values(model, w=-3)
        for inputs in ([[1.0, 2.0, 3.0], [4.0]][rank], [[], [torch.tensor(5.0)]][rank]):
            with torch.no_grad():
                outputs = [(model(w=x), is_own) for x, is_own in swt.uneven(model, inputs)]
            assert [y for y, is_own in outputs if is_own] == [-3 * x for x in inputs]


def test_leaving_uneven_inputs_early_leaves_no_rank_out(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(Weights(w=0.0), 1, stage)
        for _ in swt.uneven(model, [0] * rank):
            break
        model(w=2.0).backward()
        optimizer.step()
        expect_values(model, w=-2)


def test_uneven_inputs_without_asking_for_them_are_an_error(stage):
    def body(rank):
        model, optimizer = with_sgd(Weights(w=0.0), 1, stage)
        for _ in range(2 - rank):
            model(w=2.0).backward()
            optimizer.step()
            optimizer.zero_grad()
        swt.full_state_dict(model)

    with pytest.raises(shardwise.MismatchError, match="rank 0 called.*rank 1 called"):
        on_ranks(2, body)


def test_ranks_may_make_different_numbers_of_predictions(stage):
    @on_ranks(2)
    def _(rank):
        model, _ = with_sgd(Weights(w=2.0), 1, stage, disable_reshard_on_root=False)
        with torch.no_grad():
            assert all(model(w=3.0) == 6 for _ in range([3, 1][rank]))
        expect_values(model, w=2)


@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_unit_that_one_rank_calls_is_unused_on_the_other(stage, is_uneven):
    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.extra, self.common = Weights(w=0.0), Weights(w=0.0)

        def forward(self, both):
            return (self.extra(w=2.0) if both else 0) + self.common(w=2.0)

    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(Fork(), 1, stage, units=Weights)
        for _ in swt.uneven(model, [0]) if is_uneven else [0]:
            model(rank == 0).backward()
            optimizer.step()
        expect_values(model, **{"extra.w": -1, "common.w": -2})


def test_a_mean_over_tokens_weighs_the_ranks(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(Weights(w=0.0), 1, stage, weighted=True)
        for counts, expected in ([1, 3], -1), ([1, 0], -5):
            model(w=[4.0, 0.0][rank]).backward()
            optimizer.add_weight(counts[rank])
            optimizer.step()
            optimizer.zero_grad()
            expect_values(model, w=expected)


def test_adafactor_gets_the_whole_matrix(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.ones(2, 2))
        model, optimizer = swt.shard(model, Adafactor(model.parameters(), 0.1), stage)
        model(w=[[1.0, 2], [3, -4]]).backward()
        optimizer.step()
        expect_values(model, 1e-4, w=[[0.9225, 0.8905], [0.8961, 1.0980]])


def test_all_start_from_rank_0_and_with_the_same_shapes(stage):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=[rank + 1, rank + 1])
        model.register_buffer("count", torch.tensor([rank + 1]))
        expect_values(with_sgd(model, 1, stage)[0], w=[1, 1])
        assert model.count == 1
        with pytest.raises(shardwise.Error, match=r'"w" of f32\[3, 2\].*"w" of f32\[2, 3\]'):
            with_sgd(Weights(w=torch.ones([(2, 3), (3, 2)][rank])), 1, stage)


@dataclasses.dataclass(slots=True)
class Boxed:
    value: torch.Tensor


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("box", [Boxed, lambda x: {"a": [(None, Boxed(x))]}])
def test_a_unit_is_called_again_before_its_backward_pass(stage, order, recomputes, box):
    class Scale(Weights):
        def forward(self, x):
            return box(self.w * x)

    def f(model, x):
        output = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
        return (output if box is Boxed else output["a"][0][1]).value

    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(
            Scale(w=2.0), 1, stage, disable_reshard_on_root=False, poison=True
        )
        for loss in [f(model, f(model, torch.tensor(3.0))), f(model, torch.tensor(5.0))][::order]:
            loss.backward()
        optimizer.step()
        expect_values(model, w=2 - 17)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_ranks_overflow_skips_the_step_on_all(stage, bad):
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.ones(2, dtype=torch.bfloat16))
        model, optimizer = swt.shard(model, AdamW(model.parameters(), 0.1), stage)
        model(w=[bad if rank else 1.0, 1.0]).backward()
        with pytest.warns(UserWarning, match="skips this step"):
            optimizer.step()
        assert optimizer.report().skipped and str(optimizer.report().norm) == str(bad)
        expect_values(model, w=[1, 1])
        optimizer.consolidate_state_dict()
        assert rank or optimizer.state_dict()["state"] == {}
