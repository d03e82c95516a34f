"""16-bit weights beside fp32 masters: the program sees one set of values, and loses no bits."""

import copy
import io

import pytest
import torch
import torch._dynamo.backends.common  # Each rank that compiles would import these two.
import torch._inductor.pattern_matcher
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks, wait_until
from shardwise import _exit
from training import STAGES, Weights

KINDS = pytest.mark.parametrize("kind", ["mixed", "bf16"])
# In bf16 each of them is 1.
PRECISE = 1 + torch.arange(1, 6) / 4096


def sharded(stage, kind="mixed", make_optimizer=SGD, **values):
    model = Weights(**values)
    if kind == "bf16":
        model.bfloat16()
    optimizer = make_optimizer(model.parameters(), 1)
    return swt.shard(model, optimizer, stage, mixed_precision=kind == "mixed")


def step(model, optimizer, gradient):
    model(w=gradient).backward()
    optimizer.step()
    optimizer.zero_grad()


def expect_export(model, **expected):
    for name, value in swt.full_state_dict(model).items():
        assert value.tolist() == torch.as_tensor(expected[name]).tolist()


class OwnSgd(SGD):
    def step(self):
        super().step()


@STAGES
@KINDS
@pytest.mark.parametrize("optimizer_kind", [SGD, OwnSgd])
def test_a_write_through_data_reaches_the_next_step(stage, kind, optimizer_kind):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(stage, kind, optimizer_kind, w=[0.0, 0.0, 0.0])
        for gradient in (-4.0, 0.5):
            step(model, optimizer, gradient)
            with swt.gathered(model):
                model.w.data.clamp_(max=1)
        expect_export(model, w=[0.5] * 3)


@STAGES
@KINDS
def test_what_was_evaluated_is_what_is_exported_and_saved(stage, kind, tmp_path):
    @on_ranks(2)
    def _(rank):
        for use in (lambda m: expect_export(m, w=[2, 3, 4]), lambda m: swt.save(tmp_path, m)):
            model, optimizer = sharded(stage, kind, w=[0.0, 0.0, 0.0])
            step(model, optimizer, 1.0)
            with swt.gathered(model):
                model.w.data.copy_(torch.tensor([2.0, 3, 4]))
            use(model)
        fresh, _ = sharded(stage, kind, w=[0.0, 0.0, 0.0])
        swt.load(tmp_path, fresh)
        expect_export(fresh, w=[2, 3, 4])


@STAGES
def test_a_write_to_one_element_leaves_the_others_their_bits(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(stage, w=PRECISE.clone())
        with swt.gathered(model):
            model.w.data[1] = 7
        step(model, optimizer, 0.0)
        expect_export(model, w=PRECISE.index_fill(0, torch.tensor(1), 7))


@STAGES
def test_passes_without_sync_add_up_in_fp32(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(stage, w=[0.0, 0.0])
        with model.no_sync():
            for _ in range(299):
                model(w=1.0).backward()
        step(model, optimizer, 1.0)
        expect_export(model, w=[-300, -300])


@STAGES
def test_exports_and_state_dicts_have_the_fp32_values(stage, tmp_path):
    def make(values):
        model = Weights(w=values.clone(), frozen=values.clone())
        model.frozen.requires_grad_(False)
        return swt.shard(model, SGD([model.w], 2**-12), stage, mixed_precision=True)

    @on_ranks(2)
    def _(rank):
        model, optimizer = make(PRECISE)
        step(model, optimizer, 1.0)
        expected = {"w": PRECISE - 2**-12, "frozen": PRECISE}
        expect_export(model, **expected)
        with swt.gathered(model):
            torch.save(model.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        assert_close(dict(state), expected, rtol=0, atol=0)

        swt.save(tmp_path, model, optimizer)
        model, optimizer = make(torch.zeros(5))
        swt.load(tmp_path, model, optimizer)
        expect_export(model, **expected)
        model, optimizer = make(torch.zeros(5))
        with swt.gathered(model):
            model.load_state_dict(state)
        expect_export(model, **expected)


@pytest.mark.parametrize("stage", [1, 2])
def test_rank_0_alone_reads_the_state_dict_even_after_the_others_have_left(stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(stage, w=PRECISE.clone())
        step(model, optimizer, 2**-12)
        if rank == 1:
            wait_until((tmp_path / "read").exists)
            _exit.finish_all()  # As at the end of a program.
            return (tmp_path / "left").touch()
        assert model.state_dict()["w"].tolist() == (PRECISE - 2**-12).tolist()
        (tmp_path / "read").touch()
        wait_until((tmp_path / "left").exists)
        assert model.state_dict()["w"].tolist() == (PRECISE - 2**-12).tolist()


@pytest.mark.parametrize("stage", [0, 2])
def test_a_state_dict_follows_the_steps_and_writes_through_as_a_plain_one(stage):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(stage, w=[0.0] * 5)
        state = model.state_dict()
        kept = copy.deepcopy(state)
        step(model, optimizer, 1.0)
        assert (state["w"] == -1).all() and (kept["w"] == 0).all()
        shardwise.Communicator().barrier()
        state["w"].copy_(PRECISE)
        expect_export(model, w=PRECISE)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)
        self.gain = nn.Parameter(torch.ones(2))
        nn.init.zeros_(self.linear.weight), nn.init.ones_(self.linear.bias)

    def forward(self, x, label):
        return (label - self.linear(x.clamp(max=5) * self.gain)).sum()


@STAGES
@pytest.mark.parametrize("compiles", [False, True])
def test_an_input_is_rounded_only_where_it_meets_a_weight(stage, compiles):
    @on_ranks(2)
    def _(rank):
        model = Regressor()
        model, optimizer = swt.shard(model, SGD(model.parameters(), 1), stage, mixed_precision=True)
        call = torch.compile(model, backend="aot_eager") if compiles else model
        for expected in (998, 995):
            loss = call(torch.ones(1, 2), label=torch.tensor([999.0]))
            assert type(loss) is torch.Tensor and loss.item() == expected
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
