"""A Trainer goes on from the folder that it is given, unless that is plainly another's."""

import functools
import importlib
import shutil

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import shardwise
import shardwise.transformers
import trainers as t
from disturbed_trainers import CountSteps, Live, SignalAt, Stream, attempt, preempt, run, steps_of
from ranks import on_ranks
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")
CHANGED = [*t.ROWS[:10], t.ROWS[0], *t.ROWS[11:]]
APART = {"accelerator_config": {"dispatch_batches": False}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


def restarting(program):
    return shardwise.spawn(program, 2, start_method="fork", max_restarts=1)


def refused(match):
    return pytest.raises(shardwise.ArgumentError, match=match)


class Weighted(hf.Trainer):
    def __init__(self, *args, weight, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight

    def compute_loss(self, *args, **kwargs):
        return self.weight * super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"snapshot_steps": 1}, "snapshot_steps needs snapshot_folder"),
        ({"snapshot_folder": ""}, "snapshot_folder must be a path"),
        ({"snapshot_folder": "saves", "snapshot_steps": 0}, "snapshot_steps must be at least 1"),
    ],
)
def test_snapshots_need_a_folder_and_a_count(options, message, base, tmp_path):
    def program(rank):
        with refused(message):
            shardwise.transformers.shard(t.plain_trainer(base, tmp_path), **options)

    on_ranks(1, program)


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_sweep_resumes_each_training_from_its_own_folder_whatever_it_skips(
    skipped, base, tmp_path
):
    """The second of three fails. They differ in what no comparison sees, and share their output."""

    def train(factor, *callbacks, **options):
        trainer = t.plain_trainer(base, tmp_path, save_strategy="no")
        trainer.model.lm_head.weight.data *= factor
        return run(trainer, *callbacks, **options)

    def sweep(rank):
        results = []
        for factor in (1, 2, 3)[skipped * attempt() :]:
            kill, counter = SignalAt(2 if (factor, attempt()) == (2, 0) else None), CountSteps()
            results.append(train(factor, kill, counter, snapshot_folder=tmp_path / str(factor)))
            assert counter.steps == ({1: 0, 2: 2, 3: 4}[factor] if attempt() else 4)
        return results

    expected = on_ranks(2, lambda rank: [train(factor) for factor in (1, 2, 3)[skipped:]])
    assert_close(restarting(sweep), expected, rtol=0, atol=0)


def test_a_second_training_of_a_program_needs_another_folder(base, tmp_path):
    def program(kill, **options):
        trainer = t.plain_trainer(base, tmp_path, save_strategy="no")
        t.sharded(trainer, 3, **options).evaluate()
        trainer.train()
        if options:
            with refused("earlier training of this program .* trainer.snapshot_folder"):
                trainer.train()
            with refused("earlier training of this program"):
                steps_of(base, tmp_path / "link/one", t.ROWS)
            trainer.snapshot_folder = tmp_path / "two"
        trainer.train_dataset = CHANGED
        trainer.add_callback(SignalAt(kill))
        trainer.train()
        return shardwise.torch.full_state_dict(trainer.model)

    (tmp_path / "link").symlink_to(tmp_path)
    first = {"snapshot_folder": tmp_path / "one"}
    actual = restarting(lambda rank: program([2, None][attempt()], **first))
    assert_close(actual, on_ranks(2, lambda rank: program(None)), rtol=0, atol=0)


def test_a_model_may_be_trained_by_a_second_trainer(base, tmp_path):
    def program(kill, takes_snapshots):
        model = t.llama(base)
        for rate in (0.01, 0.02):
            trainer = t.plain_trainer(base, tmp_path, model, learning_rate=rate, save_strategy="no")
            folder = tmp_path / str(rate) if takes_snapshots else None
            run(trainer, SignalAt(kill if rate == 0.02 else None), snapshot_folder=folder)
        return shardwise.torch.full_state_dict(model)

    actual = restarting(lambda rank: program([2, None][attempt()], True))
    assert_close(actual, on_ranks(2, lambda rank: program(None, False)), rtol=0, atol=0)


def test_each_trial_of_a_search_has_a_folder_of_its_own(base, tmp_path):
    class FailInSecondTrial(CountSteps):
        def on_step_begin(self, *args, **kwargs):
            assert (self.steps, attempt()) != (4 + 3, 0)

    def program(rank):
        trainer = t.searching_trainer(base, tmp_path)
        trainer.add_callback(counter := FailInSecondTrial())
        losses = t.search(t.sharded(trainer, 2, snapshot_folder=tmp_path / "saves"))
        assert counter.steps == 0 + 1 + 4
        return losses

    straight = on_ranks(2, lambda rank: t.search(t.sharded(t.searching_trainer(base, tmp_path), 2)))
    assert restarting(program) == straight and len({*straight}) == 3


def test_a_later_job_refuses_the_snapshot_of_another_training_and_leaves_it(base, tmp_path):
    def collate(rows, noise):
        return hf.default_data_collator(rows)

    def kind(weight=1.0, noise=0.1, gamma=0.5):
        def make(*args, **kwargs):
            collator = functools.partial(collate, noise=noise)
            trainer = Weighted(*args, weight=weight, data_collator=collator, **kwargs)
            optimizer = trainer.create_optimizer()
            trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
            return trainer

        return make

    def make_other(rank):
        model = t.llama(base)
        model.lm_head.weight.data += 1
        model.save_pretrained(other)

    def train(*callbacks, start=base, data=t.ROWS, **changes):
        return steps_of(start, tmp_path / "out", data, *callbacks, **{"kind": kind(), **changes})

    def later(rank):
        frozen = t.llama(base)
        frozen.lm_head.requires_grad_(False)
        for name, changes in {
            "learning_rate, the optimizer's rates, the scheduler": {"learning_rate": 0.5},
            "seed": {"seed": 7},
            "weight": {"kind": kind(weight=0.5)},
            "the collator": {"kind": kind(noise=0.2)},
            "the scheduler": {"kind": kind(gamma=0.9)},
            "the model's origin": {"start": other},
            "the model's parameters": {"model": frozen},
            "the data set's rows": {"data": CHANGED},
        }.items():
            with refused(f"step 3 .* differs from this training in {name}. .* strict_resume"):
                train(**changes)
        return train(start=moved, max_steps=5)

    other, moved = tmp_path / base.name, shutil.copytree(base, tmp_path / "moved")
    on_ranks(1, make_other)
    preempt(2, lambda rank, callback: train(callback))
    assert on_ranks(2, later) == 2


def test_a_training_that_is_not_strict_goes_on_and_logs_what_differs(base, tmp_path, caplog):
    def later(rank):
        steps = steps_of(base, tmp_path, t.ROWS[:20], is_strict=False)
        assert (
            rank > 0 or "which differs from this training in the data set's length" in caplog.text
        )
        return steps

    preempt(2, lambda rank, callback: steps_of(base, tmp_path, t.ROWS, callback))
    assert on_ranks(2, later) == 1


def test_an_edit_of_the_programs_own_module_is_refused(base, tmp_path, monkeypatch):
    def job(rank, *callbacks):
        importlib.import_module("own_loss")
        return steps_of(base, tmp_path / "out", t.ROWS, *callbacks)

    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "own_loss.py").write_text("ALPHA = 1")
    preempt(2, job)
    source.write_text("ALPHA = 2")
    with refused("in the code of own_loss"):
        on_ranks(2, job)
    source.write_text("ALPHA = 1")
    assert on_ranks(2, job) == 1


def test_a_restart_may_load_its_model_from_its_own_latest_checkpoint(base, tmp_path):
    def program(rank):
        checkpoint = str(tmp_path / "checkpoint-2") if attempt() else None
        trainer = t.plain_trainer(checkpoint or base, tmp_path)
        trainer.add_callback(SignalAt([3, None][attempt()]))
        trainer.add_callback(counter := CountSteps())
        t.sharded(trainer, 2, snapshot_folder=tmp_path / "saves").train(checkpoint)
        return counter.steps

    assert restarting(program) == 1


def test_a_live_stream_goes_on_after_a_preemption(base, tmp_path):
    preempt(2, lambda rank, callback: steps_of(base, tmp_path, Live(), callback))
    assert on_ranks(2, lambda rank: steps_of(base, tmp_path, Live(CHANGED))) == 1


def test_on_other_ranks_whole_data_is_compared_and_parts_go_on(base, tmp_path):
    def train(name, data, *callbacks, **changes):
        return steps_of(base, tmp_path / name, data, *callbacks, **APART, **changes)

    def later(rank):
        with refused("in the data set's rows. .* without a seed"):
            train("whole", Stream(CHANGED * 3))
        whole = train("whole", Stream(t.ROWS * 3), learning_rate=0.005)
        return [whole, train("parts", Stream(t.ROWS[rank::2] * 9))]

    preempt(3, lambda rank, callback: train("whole", Stream(t.ROWS * 3), callback))
    preempt(3, lambda rank, callback: train("parts", Stream(t.ROWS[rank::3] * 9), callback))
    assert on_ranks(2, later) == [1, 1]


def test_the_data_of_the_programs_own_loader_counts_and_may_differ_by_rank(base, tmp_path):
    def train(rank, rows, *callbacks):
        class OwnLoader(hf.Trainer):
            def get_train_dataloader(self):
                return torch.utils.data.DataLoader(rows[rank:], 3)

        return steps_of(base, tmp_path, t.ROWS[rank:], *callbacks, kind=OwnLoader)

    def later(rank):
        with refused("in the data set's rows. .* without a seed"):
            train(rank, [t.ROWS, CHANGED][rank])
        return train(rank, t.ROWS)

    preempt(2, lambda rank, callback: train(rank, t.ROWS, callback))
    assert on_ranks(2, later) == 1
