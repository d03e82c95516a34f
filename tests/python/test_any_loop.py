"""Loops from public bug reports that are right under DDP. Each gives plain PyTorch's values."""

import collections
import copy
import pickle
import time

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.optim import SGD
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from shardwise.torch._shard.grad_sums import GradSums
from training import (
    STAGES,
    Block,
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

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "shardwise"])


def with_sgd(stage, make_optimizer=lambda params: SGD(params, 1), options=(), **values):
    model = Weights(**values)
    return swt.shard(model, make_optimizer(model.parameters()), stage, **dict(options))


def step(model, optimizer, **gradients):
    model(**gradients).backward()
    optimizer.step()
    optimizer.zero_grad()


# Gradients.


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


# Weights.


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


# Control flow.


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


# The optimizer.

RESETS = {
    "zeroed": lambda o: [t.zero_() for state in o.state.values() for t in state.values()],
    "cleared": lambda o: o.state.clear(),
    "assigned": lambda o: setattr(o, "state", collections.defaultdict(dict)),
    "replaced": lambda o: [s.update(momentum_buffer=torch.zeros(200)) for s in o.state.values()],
}


class OwnSGD(SGD):
    pass


@STAGES
@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("kind, partition", [(SGD, None), (OwnSGD, None), (OwnSGD, "none")])
def test_a_change_of_the_optimizers_state_counts(stage, reset, kind, partition):
    @on_ranks(2)
    def _(rank):
        options = {"partition": partition}
        model, optimizer = with_sgd(stage, lambda p: kind(p, 1, 0.5), options, w=[0.0] * 200)
        assert not optimizer.state
        step(model, optimizer, w=1.0)
        assert rank == 0 or optimizer.state[model.w]["momentum_buffer"].tolist() == [1] * 200
        RESETS[reset](optimizer)
        step(model, optimizer, w=1.0)
        expect_values(model, w=[-2] * 200)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RAdam, torch.optim.Adafactor])
def test_a_change_of_the_state_on_one_rank_alone_is_an_error(kind):
    def body(rank):
        model, optimizer = with_sgd(2, kind, w=[1.0, 2.0])
        step(model, optimizer, w=1.0)
        if rank == 1:
            optimizer.state[model.w]["step"] += 5
        step(model, optimizer, w=1.0)

    with pytest.raises(shardwise.MismatchError, match="changes of the state|set_tensor"):
        on_ranks(2, body)


def test_what_a_wrapper_keeps_in_the_state_stays_and_is_saved(tmp_path):
    @on_ranks(2)
    def _(rank):
        model, optimizer = with_sgd(2, torch.optim.Adam, w=[0.0, 0.0])
        step(model, optimizer, w=1.0)
        optimizer.state[model.w]["slow"] = torch.tensor([1.0, 2.0])
        optimizer.state["count"] = 3
        step(model, optimizer, w=1.0)
        optimizer.state[model.w]["slow"] += 1
        swt.save(tmp_path, model, optimizer)
        model, optimizer = with_sgd(3, torch.optim.Adam, w=[0.0, 0.0])
        swt.load(tmp_path, model, optimizer)
        assert optimizer.state[model.w]["slow"].tolist() == [2, 3] and optimizer.state["count"] == 3
        assert optimizer.state[model.w]["step"] == 2


class ScheduleFree(torch.optim.Optimizer):
    """It trains at a point between its iterate `z` and their average, and evaluates the average."""

    def __init__(self, params):
        super().__init__(params, {"k": 0, "is_training": True})

    @torch.no_grad()
    def _move(self, weight, is_training):
        for group in self.param_groups:
            if group["is_training"] != is_training:
                for param in (p for p in group["params"] if "z" in self.state[p]):
                    param.lerp_(self.state[param]["z"], weight)
                group["is_training"] = is_training

    def eval(self):
        self._move(-1, False)

    def train(self):
        self._move(0.5, True)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                z = self.state[param].setdefault("z", param.clone())
                param.lerp_(z, 1 / group["k"]).add_(param.grad, alpha=-0.5 - 0.5 / group["k"])
                z.sub_(param.grad)


@STAGES
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_an_optimizers_own_methods_move_the_weights(stage, mixed_precision):
    def run(model, optimizer, export):
        exported = []
        for gradient in (2.0**-6, 2.0**-9, 2.0**-7, 2.0**-8):
            optimizer.train()
            step(model, optimizer, w=gradient)
            optimizer.eval()
            exported.append(copy.deepcopy(export(model)))
        return exported

    plain = Weights(w=[1.0] * 200)
    expected = run(plain, ScheduleFree(plain.parameters()), nn.Module.state_dict)

    @on_ranks(2)
    def _(rank):
        for export in (nn.Module.state_dict, swt.full_state_dict):
            options = {"mixed_precision": mixed_precision}
            exported = run(*with_sgd(stage, ScheduleFree, options, w=[1.0] * 200), export)
            if exported[0]:
                assert_close(exported, expected, rtol=0, atol=1e-6)
