"""A Trainer that takes snapshots goes on where it was, also on other ranks."""

import collections
import contextlib
import os
import signal

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
import trainers as t
from ranks import on_ranks
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


class SignalAt(hf.TrainerCallback):
    """Rank 1 sends itself a signal in the step after so many."""

    def __init__(self, steps, number=signal.SIGKILL):
        self.steps, self.number = steps, number

    def on_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == self.steps and args.process_index == 1:
            signal.raise_signal(self.number)


class CountSteps(hf.TrainerCallback):
    steps = 0

    def on_optimizer_step(self, *args, **kwargs):
        self.steps += 1


def run(trainer, *callbacks, stage=3, **options):
    for callback in callbacks:
        trainer.add_callback(callback)
    t.sharded(trainer, stage, **options).train()
    return t.log_of(trainer), swt.full_state_dict(trainer.model)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows=t.ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("name", ["plain", "lora", "stream"])
def test_kills_anywhere_in_an_epoch_leave_the_bits_and_the_log(name, base, tmp_path):
    """An epoch has three steps, of which the last is short."""

    def make(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.2)
        changes = {"max_steps": 7, "per_device_train_batch_size": 5, "eval_strategy": "epoch"}
        kind = t.TRAINERS.get(name, t.plain_trainer)
        trainer = kind(
            base, tmp_path / folder, model, save_strategy="no", logging_steps=2, **changes
        )
        if name == "stream":
            trainer.train_dataset = Stream()
        return trainer

    def disturbed(rank):
        result = run(
            make("disturbed"), SignalAt([1, 3, 5, None, None][attempt()]), snapshot_steps=1
        )
        assert attempt() == 4  # It fails once more after the training, and must then take no step.
        return result

    actual = shardwise.spawn(disturbed, 2, start_method="fork", max_restarts=4)
    assert_close(actual, on_ranks(2, lambda rank: run(make("straight"))), rtol=0, atol=0)


class OurSampler(hf.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return swt.DistributedSampler(self.train_dataset)


@pytest.mark.parametrize("kind", [hf.Trainer, OurSampler])
@pytest.mark.parametrize("length", [{"max_steps": -1, "num_train_epochs": 2}, {"max_steps": 20}])
def test_a_preempted_trainer_goes_on_with_each_sample_once_on_other_ranks(
    kind, length, base, tmp_path
):
    """Three ranks take 24 of the 48 samples in 4 steps, and two ranks take 4 in each step."""

    class Recording(kind):
        def training_step(self, model, inputs, *args):
            with open(tmp_path / "seen", "a") as seen:
                seen.write(f"{int(self.state.epoch)} {inputs['input_ids'][0].tolist()}\n")
            return super().training_step(model, inputs, *args)

    def body(*callbacks):
        changes = {"per_device_train_batch_size": 1, "save_strategy": "no", **length}
        trainer = t.plain_trainer(base, tmp_path, kind=Recording, **changes)
        run(trainer, *callbacks, stage=2, snapshot_steps=100)
        return trainer.state.global_step

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(3, lambda rank: body(SignalAt(3, signal.SIGUSR1)))
    steps = on_ranks(2, lambda rank: body())
    assert steps == (20 if length["max_steps"] > 0 else 4 + 6 + 12)
    seen = collections.Counter((tmp_path / "seen").read_text().splitlines())
    assert len(seen) == 24 + 4 * (steps - 4) and set(seen.values()) == {1}
    assert sum(line.startswith("0 ") for line in seen) == 48


def test_the_trainings_of_a_sweep_keep_to_their_own_snapshots(base, tmp_path):
    """After the restart the program skips the two trainings that have finished."""

    def train(rate, *callbacks, **options):
        trainer = t.plain_trainer(base, tmp_path, learning_rate=rate, save_strategy="no")
        return run(trainer, *callbacks, **options)

    def sweep(rank):
        if attempt() == 0:
            counts = []
            for _ in range(2):
                train(0.01, counter := CountSteps(), snapshot_steps=1)
                counts.append(counter.steps)
            assert counts == [4, 4]
            train(0.02, SignalAt(2), snapshot_steps=1)
        result = train(0.02, counter := CountSteps(), snapshot_steps=1)
        assert counter.steps == 2
        with pytest.raises(shardwise.ArgumentError, match="snapshot_steps"):
            train(0.02, snapshot_steps=0)
        return result

    actual = shardwise.spawn(sweep, 2, start_method="fork", max_restarts=1)
    assert_close(actual, on_ranks(2, lambda rank: train(0.02)), rtol=0, atol=0)


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_training_takes_no_snapshot_of_one_that_the_program_skips(is_finished, base, tmp_path):
    """Before the restart it runs the first of each pair, and afterwards the second."""
    changed = [*t.ROWS[:10], t.ROWS[0], *t.ROWS[11:]]
    pairs = [
        [(t.ROWS, 0.0), (changed, 0.0)],
        [(Stream(), 0.0), (Stream(changed), 0.0)],
        [(t.ROWS, 0.1), (t.ROWS, 0.2)],
    ]
    if is_finished:
        pairs.append([(Stream(iter(t.ROWS)), 0.0), (Stream(iter(changed)), 0.0)])

    def train(number, data, dropout, *callbacks, **options):
        model = hf.AutoModelForCausalLM.from_pretrained(base, attention_dropout=dropout)
        trainer = t.plain_trainer(base, tmp_path / str(number), model, save_strategy="no")
        trainer.train_dataset = data
        return run(trainer, *callbacks, stage=2, **options)

    class FailAfterTwoSteps(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2 and not is_finished and attempt() == 0:
                raise InterruptedError

    def program(rank):
        results = []
        for number, pair in enumerate(pairs):
            with contextlib.suppress(InterruptedError):
                callbacks = FailAfterTwoSteps(), (counter := CountSteps())
                results.append(train(number, *pair[attempt()], *callbacks, snapshot_steps=1))
            assert counter.steps == (4 if is_finished or attempt() == 1 else 2)
        assert attempt() == 1
        return results

    actual = shardwise.spawn(program, 2, start_method="fork", max_restarts=1)
    expected = on_ranks(2, lambda rank: [train(i, *pair[1]) for i, pair in enumerate(pairs)])
    assert_close(actual, expected, rtol=0, atol=0)


def test_a_stream_that_is_split_by_rank_goes_on_with_fewer_ranks(base, tmp_path):
    def body(rank, ranks, callback):
        changes = {"save_strategy": "no", "accelerator_config": {"dispatch_batches": False}}
        trainer = t.plain_trainer(base, tmp_path, **changes)
        trainer.train_dataset = Stream(t.ROWS[rank::ranks] * 9)
        run(trainer, callback, snapshot_steps=1)
        return callback.steps

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(3, lambda rank: body(rank, 3, SignalAt(2, signal.SIGTERM)))
    assert on_ranks(2, lambda rank: body(rank, 2, CountSteps())) == 1


def test_under_another_launcher_a_preempted_trainer_writes_the_snapshot_itself(base, tmp_path):
    def body(callback):
        del os.environ["SHARDWISE_SNAPSHOTS"]
        run(t.plain_trainer(base, tmp_path, save_strategy="no"), callback, snapshot_steps=1)
        return callback.steps

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(2, lambda rank: body(SignalAt(2, signal.SIGTERM)))
    assert on_ranks(2, lambda rank: body(CountSteps())) == 1
