"""What a program adds to a Trainer is known by all that changes the result, and nothing else.

Each case makes a part from the number 1 or 2. It also holds values that differ on every call.
"""

import argparse
import functools
import os
import random
import time

import numpy
import pytest
import torch
import transformers as hf
from torch import nn
from torch.optim import lr_scheduler

from shardwise._identity.recipe import recipe_of, schedule_of
from shardwise._identity.weights import hash_start


def tells_apart(hashes_of):
    first, again, other = map(hashes_of, (1, 1, 2))
    return first == again != other


class Smoothing(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(label_smoothing=n / 10)

    def forward(self, outputs, labels):
        return self.inner(outputs, labels)


def scaled(outputs, factor):
    return factor * outputs


def scaled_by(factor):
    return lambda outputs: factor * outputs


def by_options(options):
    return lambda outputs: options.factor * outputs


def by_dictionary(options):
    return lambda outputs: options["factor"] * outputs


def by_class(n):
    class Options:
        factor, other = n, random.random()

    return by_options(Options)


def by_choice(choice):
    def loss(outputs):
        terms = [outputs]
        if choice in ("square", True):
            terms.append(outputs**2)
        return sum(terms)

    return loss


def by_teacher(n):
    torch.manual_seed(n)
    teacher = nn.Sequential(nn.Linear(2, 2))
    return lambda outputs: outputs - teacher(outputs)


def by_masking(n):
    def mask(labels, width):
        labels[:width] = -100

    def loss(outputs, labels):
        mask(labels, n)
        return outputs - labels

    return loss


def by_attack(n):
    class Attack:
        def perturb(self, weight):
            weight.data.add_(self.size)

    attack = Attack()
    attack.size = n

    def loss(outputs):
        attack.perturb(outputs.weight)
        return outputs

    return loss


def by_reversal(n):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def backward(context, gradient):
            return -n * gradient

    def loss(outputs):
        return Reversal.apply(outputs)

    return loss


def by_environment(n):
    os.environ.update(LOSS_FACTOR=str(n), LOSS_LOG=str(random.random()))
    return lambda outputs: float(os.environ["LOSS_FACTOR"]) * outputs


def with_logging(n):
    every, total, log, path = random.randrange(10**9), random.random(), {}, str(time.time_ns())

    def report(line):
        os.write(2, f"{path} {line}".encode())

    def loss(outputs):
        nonlocal total
        result = n * outputs
        total += result
        if len(log) % every == 0:
            line = f"{path} {total}"
            log["last"] = line
            report(line)
        return result + 0 * total

    return loss


@pytest.mark.parametrize(
    "make",
    [
        Smoothing,
        scaled_by,
        by_class,
        by_teacher,
        by_masking,
        by_attack,
        by_reversal,
        by_environment,
        with_logging,
        lambda n: Smoothing(n).forward,
        lambda n: nn.CrossEntropyLoss(torch.full([3], float(n))),
        lambda n: scaled_by(n / 10),
        lambda n: scaled_by(torch.tensor([1, n]).bfloat16()),
        lambda n: scaled_by(numpy.array([1, n])),
        lambda n: scaled_by([1] * 1000 + [n]),
        lambda n: by_choice(n == 1),
        lambda n: by_choice(["square", "none"][n - 1]),
        lambda n: functools.partial(scaled, factor=n),
        lambda n: functools.partial(nn.functional.cross_entropy, ignore_index=n),
        lambda n: [nn.functional.l1_loss, nn.functional.mse_loss][n - 1],
        lambda n: lambda outputs, factor=n: factor * outputs,
        lambda n: by_options(argparse.Namespace(factor=n, other=random.random())),
        lambda n: by_dictionary({"factor": n, "other": random.random()}),
        lambda n: eval(f"lambda outputs: outputs ** {n}"),
    ],
)
def test_a_loss_is_known_by_its_code_and_all_that_it_uses(make):
    def hashes_of(n):
        return recipe_of(argparse.Namespace(model=nn.Linear(2, 2), compute_loss_func=make(n)))

    assert tells_apart(hashes_of)


def test_a_step_and_a_forward_method_count_but_not_the_ranks_or_random_weights():
    class Model(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) ** self.power

    class Stepping:
        def __init__(self, factor, power):
            self.model, self.factor = nn.Sequential(Model(2, 2)), factor
            self.model[0].power = power
            self.world_size, self.dies_at = random.randrange(10**9), random.randrange(10**9)

        def training_step(self, inputs):
            if inputs == self.dies_at:
                self.stop()
            (self.model(inputs) * self.factor / self.world_size).backward()

    assert tells_apart(lambda n: recipe_of(Stepping(n, 1)))
    assert tells_apart(lambda n: recipe_of(Stepping(1, n)))


class Rotating(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("angles", torch.tensor([base]), persistent=False)
        self.register_buffer("codes", torch.rand(2))

    def forward(self, inputs):
        return inputs * self.angles + self.codes


@pytest.mark.parametrize(
    "change",
    [
        lambda model, n: model.append([nn.ReLU(), nn.Tanh()][n - 1]),
        lambda model, n: model.append(nn.MultiheadAttention(2, n)),
        lambda model, n: model.append(Rotating(n)),
        lambda model, n: model.register_forward_hook(scaled_by(n)),
        lambda model, n: model[0].weight.register_hook(scaled_by(n)),
    ],
)
def test_a_models_layers_tables_and_hooks_count(change):
    def hashes_of(n):
        change(model := nn.Sequential(nn.Linear(2, 2)), n)
        return recipe_of(argparse.Namespace(model=model))

    assert tells_apart(hashes_of)


def test_a_patched_library_counts(monkeypatch):
    def hashes_of(n):
        monkeypatch.setattr(nn.Linear, "forward", scaled_by(n))
        return recipe_of(argparse.Namespace(model=nn.Linear(2, 2)))

    assert tells_apart(hashes_of)


def test_a_callback_counts_only_if_it_changes_the_training():
    class Changing(hf.TrainerCallback):
        def __init__(self, decay, rate):
            self.decay, self.rate, self.last = decay, rate, random.randrange(10**9)

        def on_step_begin(self, args, state, control, optimizer, **kwargs):
            for group in optimizer.param_groups:
                group["lr"] = self.rate

        def on_step_end(self, args, state, control, model, **kwargs):
            model.weight.data.mul_(self.decay)

        def on_log(self, args, state, control, logs, **kwargs):
            logs["last"] = self.last
            control.should_training_stop = state.global_step == self.last
            return control

    trainer = argparse.Namespace(model=nn.Linear(2, 2))
    assert tells_apart(lambda n: recipe_of(trainer, [Changing(n, 1)]))
    assert tells_apart(lambda n: recipe_of(trainer, [Changing(1, n)]))


def test_reward_functions_count():
    def hashes_of(n):
        return recipe_of(argparse.Namespace(model=nn.Identity(), reward_funcs=[scaled_by(n)]))

    assert tells_apart(hashes_of)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, n: hf.get_linear_schedule_with_warmup(optimizer, n, 9),
        lambda optimizer, n: lr_scheduler.StepLR(optimizer, n),
        lambda optimizer, n: lr_scheduler.LambdaLR(optimizer, lambda step: n**-step),
        lambda optimizer, n: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, n)]),
    ],
)
def test_a_scheduler_counts(make):
    def hashes_of(n):
        optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
        return schedule_of(argparse.Namespace(model=model, lr_scheduler=make(optimizer, n)))

    assert tells_apart(hashes_of)


def test_a_sampler_counts():
    class Sampling:
        def __init__(self, n):
            self.model = nn.Identity()
            self.sampler = torch.utils.data.WeightedRandomSampler([1, n], 9)

        def _get_train_sampler(self):
            return self.sampler

    assert tells_apart(lambda n: schedule_of(Sampling(n)))


def test_loaded_weights_are_told_from_random_ones():
    def hashes_of(n):
        model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
        model[1].load_state_dict({"bias": torch.full([2], n)}, strict=False)
        return hash_start(model)

    assert tells_apart(hashes_of)
