"""Trainings that share an output folder each resume their own snapshot, and never another's."""

import contextlib
import json
import shutil
import signal

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import shardwise
import trainers as t
from disturbed_trainers import CountSteps, Live, SignalAt, Stream, attempt, preempt, run, steps_of
from ranks import on_ranks
from shardwise._identity import samples
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")
CHANGED = [*t.ROWS[:10], t.ROWS[0], *t.ROWS[11:]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """There is time to read all samples, however busy the machine is."""
    monkeypatch.setattr(samples, "_READING_SECONDS", 60)


@pytest.fixture
def large(small, monkeypatch):
    """There is time for only the first sample of any data set."""
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 1)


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
        for options in ({"snapshot_folder": "a"}, {"snapshot_steps": 1, "snapshot_folder": ""}):
            with pytest.raises(shardwise.ArgumentError, match="snapshot_folder"):
                train(0.02, **options)
        return result

    actual = shardwise.spawn(sweep, 2, start_method="fork", max_restarts=1)
    assert_close(actual, on_ranks(2, lambda rank: train(0.02)), rtol=0, atol=0)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_training_takes_no_snapshot_of_one_that_the_program_skips(
    is_finished, size, base, tmp_path, request
):
    """Before the restart it runs the first of each pair, and afterwards the second."""
    request.getfixturevalue(size)
    pairs = [
        [(t.ROWS, 0.0), (CHANGED, 0.0)],
        [(Stream(), 0.0), (Stream(CHANGED), 0.0)],
        [(t.ROWS, 0.1), (t.ROWS, 0.2)],
        [(Stream(iter(t.ROWS)), 0.0), (Stream(iter(CHANGED)), 0.0)],
    ]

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


def test_a_later_job_goes_on_with_large_data_only_if_all_of_it_is_the_same(base, tmp_path, large):
    class Lines(torch.utils.data.IterableDataset):
        def __iter__(self):
            with open(path) as lines:
                yield from ({"input_ids": ids, "labels": ids} for ids in map(json.loads, lines))

    def write(rows):
        path.write_text("".join(f"{each['input_ids'].tolist()}\n" for each in rows))

    def job(rank, *callbacks):
        return steps_of(base, tmp_path / "out", Lines(), *callbacks)

    path = tmp_path / "rows.jsonl"
    write(t.ROWS)
    preempt(2, job)
    for rows, steps in ((CHANGED, 4), (t.ROWS, 1)):
        write(rows)
        assert on_ranks(2, job) == steps


def test_a_restart_does_not_start_anew_on_a_file_that_has_grown(base, tmp_path, large):
    class Lines(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (t.ROWS[int(each)] for each in path.read_text())

    def program(rank):
        if attempt() == 1:
            with open(path, "a") as file:
                file.write("1")
        with pytest.raises(shardwise.ArgumentError, match="files of its data set have changed"):
            steps_of(base, tmp_path / "out", Lines(), SignalAt(2))

    (path := tmp_path / "numbers.txt").write_text("0123" * 12)
    shardwise.spawn(program, 2, start_method="fork", max_restarts=1)


def test_a_snapshot_is_found_after_an_earlier_one_has_been_removed(base, tmp_path):
    for rows in (CHANGED, t.ROWS):
        preempt(2, lambda rank, callback, rows=rows: steps_of(base, tmp_path, rows, callback))
    shutil.rmtree(tmp_path / "_snapshots/1")
    steps = on_ranks(2, lambda rank: [steps_of(base, tmp_path, each) for each in (CHANGED, t.ROWS)])
    assert steps == [4, 1]


def test_a_live_stream_goes_on_after_a_restart(base, tmp_path):
    def program(rank):
        return steps_of(base, tmp_path, Live(), SignalAt([2, None][attempt()]))

    assert shardwise.spawn(program, 2, start_method="fork", max_restarts=1) == 2


def test_a_restart_does_not_guess_between_two_trainings_on_live_streams(base, tmp_path):
    def train(rows, kill):
        return steps_of(base, tmp_path, Live(rows), kill)

    def program(rank):
        with pytest.raises(shardwise.ArgumentError, match="_snapshots/2 has a snapshot of step 2"):
            list(map(train, (t.ROWS, CHANGED), (SignalAt(None), SignalAt(2))))
        return steps_of(base, tmp_path, Live(CHANGED), folder=tmp_path / "_snapshots/2")

    assert shardwise.spawn(program, 2, start_method="fork", max_restarts=1) == 2


def test_a_later_job_goes_on_with_a_live_stream_only_when_it_is_told_to(base, tmp_path, caplog):
    def first(rank, callback):
        try:
            steps_of(base, tmp_path, Live(), callback)
        finally:
            assert rank > 0 or "another job cannot check" in caplog.text

    def later(rank):
        with pytest.raises(
            shardwise.ArgumentError, match="SimpleQueue in waiting.*snapshot_folder"
        ):
            steps_of(base, tmp_path, Live(CHANGED))
        folder = tmp_path / "_snapshots/1"
        with pytest.raises(shardwise.ArgumentError, match="differs in learning_rate"):
            steps_of(base, tmp_path, Live(), folder=folder, learning_rate=0.5)
        steps = [steps_of(base, tmp_path, Live(), folder=each) for each in (folder, tmp_path / "b")]
        with pytest.raises(shardwise.ArgumentError, match="another training of this program"):
            steps_of(base, tmp_path, Live(), folder=folder)
        return steps

    preempt(2, first)
    assert on_ranks(2, later) == [1, 4]


def test_parts_on_other_ranks_are_resumed_only_if_they_are_known_to_be_the_same(base, tmp_path):
    class Splitting(Stream):
        def __init__(self, rows, rank, world_size):
            self.rows, self.rank, self.world_size = rows, rank, world_size

        def __iter__(self):
            while True:
                yield from self.rows[self.rank :: self.world_size]

    def train(name, data, *callbacks):
        samples._MOST_SAMPLES = 1 if name == "endless" else 1000
        apart = {"accelerator_config": {"dispatch_batches": False}}
        return steps_of(base, tmp_path / name, data, *callbacks, **apart)

    def later(rank):
        for name, data in [
            ("sliced", Stream(CHANGED[rank::2] * 9)),
            ("endless", Splitting(CHANGED, rank, 2)),
        ]:
            with pytest.raises(shardwise.ArgumentError, match="split among 3 ranks"):
                train(name, data)
        return train("endless", Splitting(t.ROWS, rank, 2))

    preempt(3, lambda rank, callback: train("sliced", Stream(t.ROWS[rank::3] * 9), callback))
    preempt(3, lambda rank, callback: train("endless", Splitting(t.ROWS, rank, 3), callback))
    assert on_ranks(2, later) == 1


def test_the_data_of_the_programs_own_loader_counts_and_may_differ_by_rank(base, tmp_path):
    def train(rank, rows, *callbacks):
        class OwnLoader(hf.Trainer):
            def get_train_dataloader(self):
                return torch.utils.data.DataLoader(rows[rank:], 3)

        return steps_of(base, tmp_path, t.ROWS[rank:], *callbacks, kind=OwnLoader)

    preempt(2, lambda rank, callback: train(rank, t.ROWS, callback))
    assert on_ranks(2, lambda rank: [train(rank, CHANGED), train(rank, t.ROWS)]) == [4, 1]


def test_other_first_weights_or_another_collator_make_another_training(base, tmp_path):
    class Collating(hf.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, data_collator=hf.DefaultDataCollator(), **kwargs)

    def make_other(rank):
        model = t.llama(base)
        model.lm_head.weight.data += 1
        model.save_pretrained(other)

    def later(rank):
        steps = [
            steps_of(other, tmp_path, t.ROWS),
            steps_of(base, tmp_path, t.ROWS, kind=Collating),
        ]
        return [*steps, steps_of(moved, tmp_path, t.ROWS)]

    other, moved = tmp_path / base.name, shutil.copytree(base, tmp_path / "moved")
    on_ranks(1, make_other)
    preempt(2, lambda rank, callback: steps_of(base, tmp_path, t.ROWS, callback))
    assert on_ranks(2, later) == [4, 4, 1]
