"""Trainings with the same arguments and data are told apart by the rest of their program."""

import argparse
import functools
import gc
import time
import weakref

import pytest
import torch
import transformers as hf

import shardwise
import trainers as t
from disturbed_trainers import CountSteps, Live, SignalAt, attempt, preempt, run, steps_of
from ranks import on_ranks
from shardwise._identity import call_site
from shardwise._identity.loss import loss_of
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


def restarting(program):
    return shardwise.spawn(program, 2, start_method="fork", max_restarts=1)


@pytest.mark.parametrize("make", [Live, lambda: t.ROWS])
@pytest.mark.parametrize("skipped", [1, 2])
def test_a_sweep_that_skips_trainings_gives_none_the_snapshot_of_another(
    make, skipped, base, tmp_path
):
    """The second of three trainings fails. The restart skips the first, or that one too."""

    def program(rank):
        for name in "abc"[skipped * attempt() :]:
            kill = SignalAt(2 if (name, attempt()) == ("b", 0) else None)
            steps = steps_of(base, tmp_path, make(), kill)
            assert steps == (2 if name == "b" else 4)

    if skipped == 1:
        restarting(program)
    else:
        with pytest.raises(shardwise.ArgumentError, match="_snapshots/2 .* another turn"):
            restarting(program)


def test_a_live_stream_on_another_line_is_not_the_one_that_failed(base, tmp_path):
    def program(rank):
        if attempt() == 0:
            steps_of(base, tmp_path, Live(), SignalAt(2))
        steps_of(base, tmp_path, Live(t.ROWS[::-1]))

    with pytest.raises(shardwise.ArgumentError, match="used on another line"):
        restarting(program)


def test_each_turn_of_a_loop_is_told_from_the_others_and_not_by_the_time():
    def turns():
        found, waiting = [], ["a", "b"]
        for _number, _options in enumerate([argparse.Namespace(rate=0.1, at=time.time())] * 2):
            found.append(call_site.turn())
        while waiting:
            _name = waiting.pop()
            _started = time.monotonic_ns()
            found.append(call_site.turn())
        for _options in ({"rate": 0.1}, {"rate": 0.2}):
            found.append(call_site.turn())
        return found + [call_site.turn() for _index in range(2)]

    assert len(set(turns())) == 8 and turns() == turns()


def test_a_look_at_the_loops_keeps_no_model_alive_and_leaves_the_programs_locals():
    def keep(model):
        kept = locals()
        for _ in range(1):
            call_site.turn()
        return kept["model"]

    for _ in range(1):
        model = torch.nn.Identity()
        reference = weakref.ref(model)
        call_site.turn()
        del model
        gc.collect()
        assert reference() is None
    assert keep(7) == 7


class Weighted(hf.Trainer):
    def __init__(self, *args, weight, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight

    def compute_loss(self, *args, **kwargs):
        return self.weight * super().compute_loss(*args, **kwargs)


def test_a_later_job_does_not_resume_the_training_of_another_loss_or_optimizer(base, tmp_path):
    def train(weight, rate, callback):
        trainer = t.plain_trainer(
            base, tmp_path, kind=functools.partial(Weighted, weight=weight), save_strategy="no"
        )
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), rate)
        run(trainer, callback, stage=2, snapshot_steps=1)
        return callback.steps

    def later(rank):
        with pytest.raises(shardwise.ArgumentError, match="its loss differed in weight"):
            train(0.2, 0.01, CountSteps())
        return [train(0.1, rate, CountSteps()) for rate in (0.02, 0.01)]

    preempt(2, lambda rank, callback: train(0.1, 0.01, callback))
    assert on_ranks(2, later) == [4, 1]


class Scaling(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.inner = torch.nn.CrossEntropyLoss(label_smoothing=factor)

    def forward(self, outputs, labels):
        return self.inner(outputs, labels)


def scaled(outputs, factor):
    return factor * outputs


def by_options(options):
    return lambda outputs: options.factor * outputs


def by_dictionary(options):
    return lambda outputs: options["factor"] * outputs


def with_state(factor):
    started, total, log = time.time(), torch.rand(()).item(), {"last": torch.rand(()).item()}

    def loss(outputs):
        nonlocal total
        total += outputs
        log["last"] = time.time() - started
        return factor * outputs

    return loss


@pytest.mark.parametrize(
    "make",
    [
        Scaling,
        with_state,
        lambda factor: Scaling(factor).forward,
        lambda factor: functools.partial(scaled, factor=factor),
        lambda factor: lambda outputs, factor=factor: factor * outputs,
        lambda factor: by_options(argparse.Namespace(factor=factor, other=torch.rand(()).item())),
        lambda factor: by_dictionary({"factor": factor, "other": torch.rand(()).item()}),
        lambda factor: (
            (lambda outputs: outputs**2) if factor == 0.1 else lambda outputs: outputs**3
        ),
    ],
)
def test_a_loss_is_known_by_its_code_and_hyperparameters(make):
    first, again, other = (
        loss_of(argparse.Namespace(compute_loss_func=make(each))) for each in (0.1, 0.1, 0.2)
    )
    assert first == again != other
