"""Random programs, with other control flow on each rank, give what they do under DDP."""

import contextlib
import copy
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from ranks import on_ranks
from training import Block, seeded, sharded

PROGRAMS = int(os.environ.get("PROGRAMS", "8"))
WIDTH = 12
OPTIMIZERS = [
    lambda params: torch.optim.SGD(params, 0.05, momentum=0.5, weight_decay=0.1),
    lambda params: torch.optim.AdamW(params, 0.01, eps=0.1),
    lambda params: torch.optim.RMSprop(params, 0.01, eps=0.1),
    lambda params: torch.optim.Adafactor(params, 0.01, eps=(0.1, 0.1)),
]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, path):
        for number in path:
            x = self.blocks[number](x)
        return self.head(x).square().mean()


def set_data(tensor, values):
    tensor.data = values


GRAD_READS = [
    lambda g: g.clone(),
    lambda g: g.norm(),
    lambda g: g.data.norm(1),
    lambda g: g.abs().max(),
    lambda g: g.view(-1)[-1] + torch.isfinite(g).all(),
    lambda g: torch.tensor(g.detach().cpu().numpy()),
    lambda g: torch.tensor(g.tolist()),
    copy.deepcopy,
]
GRAD_WRITES = [
    lambda p: p.grad.mul_(0.5),
    lambda p: p.grad.data.div_(torch.tensor(-2.0)),
    lambda p: p.grad.clamp_(-0.05, 0.02),
    lambda p: p.grad.zero_(),
    lambda p: p.grad.add_(p.detach(), alpha=0.1),
    lambda p: p.grad.view(-1)[::2].data.zero_(),
    lambda p: p.grad.sub_(p.grad.mean()),
    lambda p: torch.mul(p.grad, 3, out=p.grad),
    lambda p: p.grad.numpy().fill(0.25),
    lambda p: set_data(p.grad, p.grad.flip(0)),
    lambda p: setattr(p, "grad", p.grad.tanh()),
    lambda p: (dist.all_reduce(p.grad), p.grad.div_(dist.get_world_size())),
]
CLIPS = [
    lambda params: clip_grad_norm_(params, 0.3),
    lambda params: clip_grad_norm_(params, 0.1, torch.inf),
    lambda params: clip_grad_value_(params, 0.1),
]
WEIGHT_READS = [
    lambda model, p: p.detach().clone(),
    lambda model, p: p.norm().detach(),
    lambda model, p: p.data.sum(),
    lambda model, p: copy.deepcopy(model).blocks[1].up.weight.detach(),
    lambda model, p: model.state_dict()["blocks.2.down.bias"].clone(),
]
WEIGHT_WRITES = [
    lambda p: p.data.clamp_(-0.2, 0.2),
    lambda p: set_data(p, p.data * 0.9),
    lambda p: nn.init.constant_(p, 0.1),
    lambda p: p.detach().view(-1)[0].add_(0.5),
    lambda p: p.data.div_(1 + p.data.norm()),
]
STATE_WRITES = [
    lambda optimizer, p: optimizer.state.clear(),
    lambda optimizer, p: optimizer.state.pop(p, None),
    lambda optimizer, p: [t.mul_(0.5) for t in optimizer.state.get(p, {}).values() if t.ndim],
    lambda optimizer, p: [t.zero_() for s in optimizer.state.values() for t in s.values()],
]


class Run:
    """One rank's run of a program. `shared` draws what all ranks do, and `own` the rest."""

    def __init__(self, seed, rank, model, optimizer, trainer):
        self.shared, self.own = random.Random(seed), random.Random(1000 * seed + rank + 1)
        self.inputs = torch.Generator().manual_seed(1000 * seed + rank)
        self.model, self.optimizer, self.trainer = model, optimizer, trainer
        self.params = list(model.parameters())
        self.seen = []

    def note(self, what, value):
        self.seen.append((what, None if value is None else value.detach().double().clone()))

    def loss(self, model):
        path = [self.own.randrange(4) for _ in range(self.own.randrange(6))]
        path = path if self.own.random() < 0.5 else sorted(set(path))
        return model(torch.randn(3, WIDTH, generator=self.inputs), path)

    def look(self):
        for _ in range(self.own.randrange(4)):
            param, kind = self.own.choice(self.params), self.own.randrange(7)
            if kind < 3:
                read = self.own.choice(GRAD_READS)
                self.note("grad", None if param.grad is None else read(param.grad))
            elif kind == 3:
                gradients = [p.grad for p in self.params if p.grad is not None]
                self.note("norm", get_total_norm(gradients))
            elif kind == 4:
                self.note("weight", self.own.choice(WEIGHT_READS)(self.model, param))
            elif kind == 5:
                for key, value in sorted(self.optimizer.state.get(param, {}).items()):
                    self.note(key, value)
            else:
                with torch.no_grad():
                    self.note("evaluation", self.loss(self.model))

    def write_gradients(self, dice, writes):
        for _ in range(dice.choice([0, 0, 1, 3])):
            param, write = dice.choice(self.params), dice.choice(writes)
            if param.grad is not None:
                write(param)
            self.look()

    def step(self):
        shared, passes = self.shared, self.shared.choice([1, 1, 2, 3])
        has_averaged = any(param.grad is not None for param in self.params)
        for number in range(passes):
            syncs = number + 1 == passes or shared.random() < 0.5
            with contextlib.nullcontext() if syncs else self.trainer.no_sync():
                loss = self.loss(self.trainer)
                loss.backward()
            self.note("loss", loss)
            self.look()
            has_averaged |= syncs
            if syncs:
                self.write_gradients(shared, GRAD_WRITES)
                if shared.random() < 0.15:
                    shared.choice(self.model.blocks).zero_grad(shared.random() < 0.5)
            elif not has_averaged:
                self.write_gradients(self.own, GRAD_WRITES[:-1])
        if shared.random() < 0.5:
            self.note("clip", shared.choice(CLIPS)(self.params))
            self.look()
        self.optimizer.step()
        self.look()
        if shared.random() < 0.85:
            shared.choice([self.optimizer, self.model]).zero_grad(shared.random() < 0.7)
        if shared.random() < 0.4:
            shared.choice(WEIGHT_WRITES)(shared.choice(self.params))
        if shared.random() < 0.25:
            shared.choice(STATE_WRITES)(self.optimizer, shared.choice(self.params))
        self.look()

    def finish(self):
        for _ in range(5):
            self.step()
        for name, values in self.model.state_dict().items():
            self.note(name, values)
        dist.barrier()
        return self.seen


def expect_ddps_values(rank, seed):
    make_optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)]
    model = seeded(Branching, seed)
    trainer = DistributedDataParallel(model, find_unused_parameters=True)
    expected = Run(seed, rank, model, make_optimizer(model.parameters()), trainer).finish()
    for stage in range(4):
        model, optimizer = sharded(Branching, lambda m: make_optimizer(m.parameters()), stage, seed)
        seen = Run(seed, rank, model, optimizer, model).finish()
        for number, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
            where = f"seed {seed}, stage {stage}, value {number}, {theirs[0]}"
            assert ours[0] == theirs[0], where
            torch.testing.assert_close(
                ours[1], theirs[1], rtol=1e-4, atol=1e-5, msg=f"{where}: {{}}".format
            )


@pytest.mark.parametrize("size", [2, 3])
def test_a_random_program_sees_the_values_that_it_does_under_ddp(size):
    @on_ranks(size)
    def _(rank):
        dist.init_process_group("gloo")
        for seed in range(100 * size, 100 * size + PROGRAMS):
            expect_ddps_values(rank, seed)
