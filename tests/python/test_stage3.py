"""Weights that are freed while autograd holds views of them."""

import contextlib
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import (
    ANY_DEVICE,
    DEVICE,
    STAGES,
    Block,
    Net,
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

# Before PyTorch 2.14, a build without CUDA can give only its own message.
CAN_EXPLAIN = hasattr(torch._C, "_set_storage_data_ptr_access_error_msg")
RELEASED = "Shardwise has released these weights" if CAN_EXPLAIN else "Cannot access data pointer"


def parity(make=Net, options=(), **how):
    on_ranks(2, lambda rank: expect_parity(rank, 2, 3, make, sgd, options, 1e-5, **how) and None)


def whole_blocks(model):
    return [i for i, block in enumerate(model.blocks) if "sharded" not in repr(block.up.weight)]


def test_one_block_is_whole_at_a_time_also_if_blocks_pass_a_tensor_through():
    class Passing(Block):
        def forward(self, x, bias):
            return super().forward(x) + bias, bias

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.ones(12))
            self.blocks = nn.ModuleList(Passing() for _ in range(3))

        def forward(self):
            x, bias = torch.ones(12), self.bias * 2
            bias.register_hook(lambda _: seen.append(whole_blocks(self)))
            for block in self.blocks:
                x, bias = block(x, bias)
            return x.sum()

    seen = []

    @on_ranks(2)
    def _(rank):
        model, _ = sharded(Stack, sgd, 3)
        for block in model.blocks:
            block.up.register_forward_hook(lambda *_: seen.append(whole_blocks(model)))
            block.up.weight.register_hook(lambda _: seen.append(whole_blocks(model)))
        model().backward()
        assert seen == [[0], [1], [2], [2], [1], [0], [0]] and whole_blocks(model) == []


def test_units_are_chosen_by_size():
    def chosen(**options):
        model, _ = sharded(
            lambda: nn.Sequential(Net(layers=4), nn.Linear(17, 50)), sgd, 3, units=None, **options
        )
        return [unit.name for unit in model._shardwise.units.by_module.values()]

    assert chosen() == ["the root"]
    assert chosen(min_num_params=500) == ["the root", *(f'"0.blocks.{i}"' for i in range(4)), '"1"']


def test_saved_tensor_hooks_of_the_users_change_nothing():
    class Offloading(Block):
        def forward(self, x):
            with torch.autograd.graph.save_on_cpu():
                return super().forward(x)

    def make():
        model = Net()
        model.blocks[1] = Offloading()
        return model

    parity(make)


@pytest.mark.parametrize("frozen", ["down", "up", ""])
def test_units_may_be_partly_or_wholly_frozen(frozen):
    def make():
        model = Net()
        model.embed.requires_grad_(False)
        for block in model.blocks[1:]:
            block.get_submodule(frozen).requires_grad_(False)
        return model

    parity(make)


def test_outputs_may_be_views_of_weights_or_be_changed_in_place():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(9, 12))

        def forward(self, count):
            return self.rows[:count], self.rows

    class Odd(Net):
        def __init__(self):
            super().__init__()
            self.table, self.mix = Table(), nn.Linear(12, 12)

        def through(self, block, x):
            some, every = self.table(5)
            return self.mix(block(x * some) * every[7]).relu_()

    parity(Odd, {"units": [Block, Table, nn.Linear]})


@ANY_DEVICE
def test_parameters_may_be_used_outside_their_unit():
    class Borrowing(Net):
        def through(self, block, x):
            return block(x) * self.blocks[0].norm.weight

    def loss(model, batch):
        penalty = sum(param.square().sum() for param in model.blocks[1].parameters())
        direct = model.head(model.blocks[2].down(model.blocks[2].up(model.embed(batch))))
        return loss_of(model, batch) + 0.01 * penalty + direct.mean()

    parity(Borrowing, loss=loss)


def test_layers_of_pytorch_that_reach_into_their_children():
    def make():
        attention = nn.TransformerEncoderLayer(12, 2, 16, dropout=0, batch_first=True)
        last = nn.utils.parametrizations.weight_norm(nn.Linear(12, 17))
        return nn.Sequential(nn.Embedding(17, 12), attention, last)

    parity(make, {"units": None, "min_num_params": 0})


@STAGES
def test_gradients_of_gradients(stage):
    def loss(model, batch):
        x = (batch[..., None] * torch.linspace(0, 0.1, 12)).requires_grad_()
        y = model.blocks[1](model.blocks[0](x))
        (plain,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return (slope * plain).square().mean()

    on_ranks(
        2, lambda rank: expect_parity(rank, 2, stage, Net, sgd, tolerance=1e-4, loss=loss) and None
    )


@ANY_DEVICE
def test_reaching_freed_weights_is_an_error_and_not_a_crash_or_a_wrong_number():
    class Leaking(Block):
        def forward(self, x):
            output = super().forward(x)
            self.kept = self.up.weight.detach()[0]
            return output

    @on_ranks(2)
    def _(rank):
        model, _ = sharded(lambda: nn.Sequential(Leaking()), sgd, 3)
        model(torch.ones(12, requires_grad=True, device=DEVICE))
        with pytest.raises(RuntimeError, match=RELEASED):
            model[0].kept.sum()
        weight = model[0].up.weight
        assert weight.shape == (24, 12) and weight.numel() == 288 and weight.requires_grad


def test_training_goes_on_after_a_forward_pass_has_failed():
    plain = seeded(Net)
    train(plain, sgd(plain), range(2))

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, 3)
        with pytest.raises(RuntimeError, match="shape"):
            model.blocks[0](torch.ones(5))
        hook = model.blocks[1].up.register_forward_hook(
            lambda *_: signal.raise_signal(signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            model(tokens(0, 0))
        hook.remove()
        train(model, optimizer, [rank])
        expect_weights(model, plain)


def test_a_loss_may_be_kept_in_an_attribute():
    class Balanced(Block):
        def forward(self, x):
            output = super().forward(x)
            self.up.penalty = self.up(x).square().mean()
            return output

    def make():
        model = Net()
        model.blocks[1] = Balanced()
        return model

    parity(make, loss=lambda model, batch: loss_of(model, batch) + model.blocks[1].up.penalty)


@STAGES
def test_gathered_weights_can_be_read_run_and_written(stage):
    plain = seeded(Net)

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(Net, sgd, stage)
        with swt.gathered(model):
            state = model.state_dict()
            assert (
                len({value.untyped_storage() for value in state.values()}) == len(state) - 1
                or stage < 3
            )
            if rank == 1:
                assert_close(model(tokens(0, 0)), plain(tokens(0, 0)))
        assert_close(state, plain.state_dict())
        with swt.gathered(model, model.blocks[1], writable=True):
            model.blocks[1].up.weight.data.fill_(0.1 + rank)
        plain.blocks[1].up.weight.data.fill_(0.1)
        train(plain, sgd(plain), range(2))
        train(model, optimizer, [rank])
        expect_weights(model, plain, 1e-5)


@ANY_DEVICE
def test_a_backward_pass_may_run_while_the_weights_are_gathered():
    def run(model, optimizer, ranks, scope):
        loss = sum(loss_of(model, tokens(0, rank)) for rank in ranks) / len(ranks)
        with scope:
            loss.backward()
        optimizer.step()

    @on_ranks(2)
    def _(rank):
        run(plain := seeded(Net), sgd(plain), range(2), contextlib.nullcontext())
        model, optimizer = sharded(Net, sgd, 3)
        run(model, optimizer, [rank], swt.gathered(model))
        expect_weights(model, plain)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_with_no_optimizer_is_for_inference(stage):
    plain = seeded(Net)

    @on_ranks(2)
    def _(rank):
        model, optimizer = swt.shard(seeded(Net, rank), None, stage, units=Block)
        with torch.inference_mode():
            assert optimizer is None and torch.equal(model(tokens(0, rank)), plain(tokens(0, rank)))


@STAGES
def test_a_model_on_the_meta_device_starts_as_an_ordinary_one_would(stage):
    def make():
        return nn.Sequential(Net(), nn.BatchNorm1d(5), nn.Linear(17, 17))

    def on_meta():
        with torch.device("meta"):
            return make()

    def reference():
        model = make()
        torch.manual_seed(0)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        return model

    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(on_meta, adamw, stage, seed=rank)
        expect_weights(model, plain := reference(), 0)
        train(plain.eval(), adamw(plain), range(2))
        train(model.eval(), optimizer, [rank])
        expect_weights(model, plain, 1e-5)


def test_a_module_on_the_meta_device_may_set_its_children():
    class Parent(nn.Sequential):
        def reset_parameters(self):
            self[1].up.weight.fill_(7)

    with torch.device("meta"):
        model = Parent(Block(), Block())
    swt.shard(model, sgd(model), 3, units=Block)
    assert (swt.full_state_dict(model)["1.up.weight"] == 7).all()


def test_meta_tensors_that_nothing_sets_are_an_error():
    masked = nn.Linear(2, 2, device="meta")
    masked.register_buffer("mask", torch.ones(2, dtype=torch.bool, device="meta"))
    with pytest.raises(shardwise.ArgumentError, match="nothing has set its values"):
        swt.shard(masked, sgd(masked))

    def make():
        return nn.ParameterDict({"w": torch.empty(2, device="meta")})

    with pytest.raises(shardwise.ArgumentError, match="pass a param_init_fn"):
        sharded(make, sgd, 3)
    with pytest.raises(shardwise.ArgumentError, match="nothing has set its values"):
        sharded(make, sgd, 3, param_init_fn=lambda module: None)
    model, _ = sharded(make, sgd, 3, param_init_fn=lambda module: module.w.fill_(7))
    assert swt.full_state_dict(model)["w"].tolist() == [7, 7]
