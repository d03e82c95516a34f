"""`state_bits=8`, and `compress` on the two machines of tests/on-machines."""

import copy
import os

import pytest
import safetensors.torch
import torch
from torch import nn

import shardwise
import shardwise.torch as swt
from ranks import on_ranks, on_two_machines
from training import STAGES, Net, Weights, adamw, loss_of, seeded, sgd, sharded, tokens, train

BF16 = {"compute_dtype": torch.bfloat16}
on_machines = pytest.mark.skipif("TEST_MACHINES" not in os.environ, reason="needs two machines")


def flat(tensors):
    return torch.cat([each.detach().float().flatten() for each in tensors])


def masters_of(model, optimizer):
    masters = {name: torch.empty(param.shape) for name, param in model.named_parameters()}
    for name, values in masters.items():
        optimizer.engine.read(name, "master", values)
    return masters


def expect_same_progress(model, optimizer, plain, share):
    """The weights differ from the plain model's by at most that share of how far those moved."""
    start, end = flat(seeded(Net).parameters()), flat(plain.parameters())
    assert (flat(masters_of(model, optimizer).values()) - end).norm() < share * (end - start).norm()


def clip(model, _):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


@STAGES
@pytest.mark.parametrize(("make_optimizer", "options"), [(adamw, {}), (sgd, BF16)])
def test_training_with_8_bit_state_follows_plain_pytorch(stage, make_optimizer, options):
    @on_ranks(2)
    def _(rank):
        plain = seeded(Net)
        train(plain, make_optimizer(plain), range(4), before_step=clip)
        model, optimizer = sharded(Net, make_optimizer, stage, state_bits=8, **options)
        train(model, optimizer, [2 * rank, 2 * rank + 1], before_step=clip)
        expect_same_progress(model, optimizer, plain, 0.03)


def test_a_loss_scale_and_edits_of_the_gradients_work_on_sums_in_bf16():
    @on_ranks(2)
    def _(rank):
        model = Weights(w=torch.zeros(200, dtype=torch.float16))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model, optimizer = swt.shard(model, optimizer, 2, state_bits=8)
        scaler = swt.ShardedGradScaler("cpu", init_scale=2.0**15)
        for _ in range(2):  # The first step overflows.
            scaler.scale(model(w=torch.full((200,), 1.0 + rank))).backward()
            scaler.unscale_(optimizer)
            model.w.grad[150] = 4
            model.w.grad.mul_(0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert model.w.tolist() == [-0.75] * 150 + [-2] + [-0.75] * 49


@pytest.mark.parametrize("stage", [2, 3])
def test_state_dicts_of_8_bit_state_restore_every_bit_and_load_into_plain_pytorch(stage, tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, adamw, stage, state_bits=8, **BF16)
        train(model, optimizer, [rank])
        weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
        swt.save(tmp_path / "saved", model, optimizer)
        plain = Net()
        if rank == 0:
            shardwise.Checkpoint(tmp_path / "saved").consolidate(tmp_path / "model.safetensors")
            plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
            torch.testing.assert_close(plain.state_dict(), weights, rtol=0, atol=0)
            adamw(plain).load_state_dict(state)

        train(model, optimizer, [rank], steps=[3])
        expected = masters_of(model, optimizer)
        for is_rank_0_alone in (False, True):
            train(model, optimizer, [rank], steps=[4])
            if is_rank_0_alone:
                with swt.gathered(model, writable=True):
                    if rank == 0:
                        model.load_state_dict(weights)
            else:
                model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            train(model, optimizer, [rank], steps=[3])
            torch.testing.assert_close(masters_of(model, optimizer), expected, rtol=0, atol=0)


def test_wrong_options_are_named():
    @on_ranks(1)
    def _(rank):
        for options, words in [({"state_bits": 4}, "8 or 32"), ({"compress": "fp8"}, "int8")]:
            with pytest.raises(shardwise.ArgumentError, match=words):
                sharded(Net, adamw, 2, **options)
        with pytest.raises(shardwise.ArgumentError, match="RMSprop keeps its state itself"):
            sharded(Net, lambda model: torch.optim.RMSprop(model.parameters()), 2, state_bits=8)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=0.003, eps=1e-2)


@on_machines
def test_compressed_training_follows_plain_pytorch():
    def body(rank):
        for make_optimizer in (sgd, rmsprop):
            plain = seeded(Net)
            train(plain, make_optimizer(plain), range(2), before_step=clip)
            for stage in range(4):
                model, optimizer = sharded(Net, make_optimizer, stage, compress="int8")
                train(model, optimizer, [rank], before_step=clip)
                expect_same_progress(model, optimizer, plain, 0.1)

    assert on_two_machines(body, 29520) == [0, 0]


@on_machines
def test_what_the_program_reads_and_writes_of_compressed_weights_is_exact():
    def body(rank):
        for stage, options in [(2, BF16), (3, {}), (3, BF16)]:
            model, optimizer = sharded(Net, adamw, stage, compress="int4", **options)
            train(model, optimizer, [rank])
            with torch.no_grad():
                loss_of(model, tokens(0, rank))
            masters = masters_of(model, optimizer)
            state = model.state_dict()
            torch.testing.assert_close(
                {key: state[key] for key in masters}, masters, rtol=0, atol=0
            )
            for writable in (False, True):
                with swt.gathered(model, writable=writable), torch.no_grad():
                    model.embed.weight[int(writable)] = masters["embed.weight"][int(writable)] = 2
            swt.full_state_dict(model)
            torch.testing.assert_close(masters_of(model, optimizer), masters, rtol=0, atol=0)

    assert on_two_machines(body, 29521) == [0, 0]


class ClearsARow(nn.Embedding):
    def __init__(self):
        super().__init__(17, 12)

    def forward(self, tokens):
        self.weight.data[0] = 0
        return super().forward(tokens)


@on_machines
def test_a_write_in_the_forward_pass_does_not_round_the_other_weights_to_8_bits():
    def body(rank):
        model = seeded(ClearsARow)
        before = model.weight.detach().clone()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        model, optimizer = swt.shard(model, optimizer, 3, compress="int8")
        for _ in range(2):
            model(torch.tensor([0])).sum().backward()
            optimizer.step()
        after = masters_of(model, optimizer)["weight"]
        assert not after[0].any()
        assert torch.equal(after[1:], before[1:])

    assert on_two_machines(body, 29522) == [0, 0]


class Halves(Weights):
    def forward(self, **gradients):
        with torch.no_grad():
            self.w.mul_(0.5)
        return super().forward(**gradients)


@on_machines
def test_a_write_in_each_forward_pass_keeps_steps_that_are_smaller_than_a_code():
    def body(rank):
        model = Halves(w=[[127.0, 0.0]])
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model, optimizer = swt.shard(model, optimizer, 3, compress="int8")
        for _ in range(3):
            model(w=[0.0, -(2.0**-6)]).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert masters_of(model, optimizer)["w"][0].tolist() == [127 / 8, 1.75 * 2.0**-6]

    assert on_two_machines(body, 29523) == [0, 0]
