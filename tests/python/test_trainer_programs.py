"""Trainings with the same arguments and data are told apart by the rest of their program."""

import argparse
import functools
import gc
import sys
import time
import weakref

import pytest
import torch
import transformers as hf

import shardwise
import shardwise.transformers
import trainers as t
from disturbed_trainers import CountSteps, Live, SignalAt, attempt, preempt, run, steps_of
from ranks import on_ranks
from shardwise._identity import call_site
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


def test_a_later_job_that_leaves_out_the_finished_turns_goes_on_with_the_next(base, tmp_path):
    """Nothing but the loop's variable tells its trainings apart."""

    def sweep(names, stop):
        return [
            steps_of(base, tmp_path, t.ROWS, stop if name == "b" else CountSteps())
            for _, name in enumerate(names)
        ]

    preempt(2, lambda rank, callback: sweep("abc", callback))
    assert on_ranks(2, lambda rank: sweep("b", CountSteps())) == [1]
    with pytest.raises(shardwise.ArgumentError, match="_snapshots/2 .* another turn"):
        on_ranks(2, lambda rank: sweep("c", CountSteps()))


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
        for _number, _options in zip(
            (0, 1), [argparse.Namespace(at=time.time(), name=f"run-{time.time()}")] * 2, strict=True
        ):
            found.append(call_site.turn())
        while waiting:
            _name = waiting.pop()
            _started = time.monotonic_ns()
            found.append(call_site.turn())
        for _options in ({"rate": 0.1}, {"rate": 0.2}):
            found.append(call_site.turn())
        return found + [call_site.turn() for _index in range(2)]

    assert len(set(map(str, turns()))) == 8 and turns() == turns()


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
        with pytest.raises(shardwise.ArgumentError, match="its training differed in weight"):
            train(2, 0.01, CountSteps())
        return [train(1, rate, CountSteps()) for rate in (0.02, 0.01)]

    preempt(2, lambda rank, callback: train(1, 0.01, callback))
    assert on_ranks(2, later) == [4, 1]


def test_another_turn_with_another_loss_starts_anew(base, tmp_path):
    def sweep(weights, callback):
        for weight in weights:
            steps = steps_of(
                base, tmp_path, t.ROWS, callback, kind=functools.partial(Weighted, weight=weight)
            )
        return steps

    preempt(2, lambda rank, callback: sweep([1], callback))
    assert [on_ranks(2, lambda rank, n=n: sweep([n], CountSteps())) for n in (2, 1)] == [4, 1]


@pytest.mark.parametrize("change", ["weights", "checkpoint", "clipping", "frozen"])
def test_a_later_job_does_not_resume_a_training_that_began_otherwise(change, base, tmp_path):
    def train(change, callback):
        trainer = t.plain_trainer(base, tmp_path / "out", save_strategy="no")
        trainer.model.model.norm.weight.data += change == "weights"
        trainer.model.lm_head.requires_grad_(change != "frozen")
        trainer.add_callback(callback)
        limit = 0.1 if change == "clipping" else None
        shardwise.transformers.shard(trainer, max_grad_norm=limit, snapshot_steps=1)
        trainer.train(str(tmp_path / "other/checkpoint-1") if change == "checkpoint" else None)
        return callback.steps

    def later(rank):
        if change == "checkpoint":
            run(t.plain_trainer(base, tmp_path / "other", save_steps=1), stage=2)
        if change in ("clipping", "frozen"):
            assert train(change, CountSteps()) == 4
        else:
            with pytest.raises(shardwise.ArgumentError, match=f"differed in .*{change}"):
                train(change, CountSteps())
        return train(None, CountSteps())

    preempt(2, lambda rank, callback: train(None, callback))
    assert on_ranks(2, later) == 1


def test_other_weights_count_as_random_only_under_the_same_command(base, tmp_path):
    def train(shift, argument, callback):
        sys.argv[1:] = [argument]
        trainer = t.plain_trainer(base, tmp_path, save_strategy="no")
        trainer.model.lm_head.weight.data += shift
        run(trainer, callback, stage=2, snapshot_steps=1)
        return callback.steps

    preempt(2, lambda rank, callback: train(0, "a", callback))
    with pytest.raises(shardwise.ArgumentError, match="its command and some first weights"):
        on_ranks(2, lambda rank: train(1, "b", CountSteps()))
    assert on_ranks(2, lambda rank: train(1, "a", CountSteps())) == 1
    assert on_ranks(2, lambda rank: train(0, "b", CountSteps())) == 1


def test_random_norms_do_not_keep_a_restart_from_resuming(base, tmp_path):
    def program(rank):
        model = t.llama(base)
        model.model.norm.weight.data += attempt()
        trainer = t.plain_trainer(base, tmp_path, model, save_strategy="no")
        run(trainer, SignalAt([2, None][attempt()]), counter := CountSteps(), snapshot_steps=1)
        return counter.steps

    assert restarting(program) == 2


def test_a_model_may_be_evaluated_first_and_trained_by_a_second_trainer(base, tmp_path):
    def program(kill, **options):
        model = t.llama(base)
        for rate in (0.01, 0.02):
            trainer = t.plain_trainer(base, tmp_path, model, learning_rate=rate, save_strategy="no")
            trainer.add_callback(SignalAt(kill if rate == 0.02 else None))
            t.sharded(trainer, 3, **options).evaluate()
            trainer.train()
        return shardwise.torch.full_state_dict(model)

    actual = restarting(lambda rank: program([2, None][attempt()], snapshot_steps=1))
    torch.testing.assert_close(actual, on_ranks(2, lambda rank: program(None)), rtol=0, atol=0)
