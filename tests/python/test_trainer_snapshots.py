"""A Trainer that takes snapshots goes on where it was, also on other ranks."""

import collections
import os
import shutil
import signal

import datasets
import pytest
import transformers as hf
from torch.testing import assert_close

import shardwise
import shardwise.torch as swt
import trainers as t
from disturbed_trainers import CountSteps, SignalAt, Stream, attempt, run
from ranks import on_ranks
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")
CHANGES = {
    "following dpo": {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "workers": {
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "eval_strategy": "no",
    },
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize(
    "name", ["plain", "lora", "dpo", "following dpo", "workers", "stream", "shuffled stream"]
)
def test_kills_anywhere_in_an_epoch_leave_the_bits_and_the_log(name, base, tmp_path):
    """An epoch has three steps, of which the last is short."""

    def make(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.2)
        changes = {"max_steps": 7, "per_device_train_batch_size": 5, "eval_strategy": "epoch"}
        changes |= {"eval_strategy": "no"} if "dpo" in name else {"model": model}
        changes |= CHANGES.get(name, {})
        kind = t.TRAINERS.get(name.split()[-1], t.plain_trainer)
        trainer = kind(base, tmp_path / folder, save_strategy="no", logging_steps=2, **changes)
        if name == "stream":
            trainer.train_dataset = Stream()
        if name == "shuffled stream":
            trainer.train_dataset = (
                datasets.Dataset.from_list(t.ROWS).to_iterable_dataset(4).shuffle(1)
            )
        return trainer

    def disturbed(rank):
        kill = SignalAt([1, 3, 5, None, None][attempt()])
        result = run(make("disturbed"), kill, snapshot_folder=tmp_path / "saves")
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
        run(trainer, *callbacks, stage=2, snapshot_folder=tmp_path / "saves", snapshot_steps=100)
        return trainer.state.global_step

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(3, lambda rank: body(SignalAt(3, signal.SIGUSR1)))
    steps = on_ranks(2, lambda rank: body())
    assert steps == (20 if length["max_steps"] > 0 else 4 + 6 + 12)
    seen = collections.Counter((tmp_path / "seen").read_text().splitlines())
    assert len(seen) == 24 + 4 * (steps - 4) and set(seen.values()) == {1}
    assert sum(line.startswith("0 ") for line in seen) == 48


def test_under_another_launcher_a_preempted_trainer_writes_the_snapshot_itself(base, tmp_path):
    def body(callback):
        del os.environ["SHARDWISE_SNAPSHOTS"]
        run(t.plain_trainer(base, tmp_path), callback, snapshot_folder=tmp_path)
        return callback.steps

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(2, lambda rank: body(SignalAt(2, signal.SIGTERM)))
    assert on_ranks(2, lambda rank: body(CountSteps())) == 1


@pytest.mark.parametrize("end", ["preempted", "between two snapshots"])
def test_a_reference_model_that_follows_goes_on_with_the_trainers_step(end, base, tmp_path):
    """No launcher holds snapshots at the preemption. The failure is before the trainer's own."""

    def train(*callbacks, **options):
        changes = {"sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "no"}
        trainer = t.dpo_trainer(base, tmp_path, **changes)
        return run(trainer, *callbacks, **options), swt.full_state_dict(trainer.ref_model)

    def fail_at_step_3(*args, extra, **kwargs):
        assert extra["step"] < 3
        return swt.snapshot(*args, extra=extra, **kwargs)

    def first(rank):
        if end == "preempted":
            del os.environ["SHARDWISE_SNAPSHOTS"]
        else:
            shardwise._trainer_snapshots.snapshot = fail_at_step_3
        train(SignalAt(2 if end == "preempted" else None, signal.SIGTERM), **saves)

    saves = {"snapshot_folder": tmp_path / "saves"}
    with pytest.raises((shardwise.WorkerError, AssertionError), match="143|3 < 3"):
        on_ranks(2, first)
    actual = on_ranks(2, lambda rank: train(**saves))
    assert_close(actual, on_ranks(2, lambda rank: train()), rtol=0, atol=0)
    for each in (tmp_path / "saves").glob("reference-*"):
        shutil.rmtree(each)
    with pytest.raises(shardwise.FileError, match="lacks the reference model of step [23]"):
        on_ranks(2, lambda rank: train(**saves))
