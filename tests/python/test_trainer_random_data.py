"""A resumed Trainer's data draws from the global generators what it would have drawn anyway."""

import collections
import random
import signal

import numpy
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import shardwise
import trainers as t
from disturbed_trainers import CountSteps, SignalAt, Stream, attempt, run
from ranks import on_ranks
from tiny_models import save_llama

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = t.ROWS[:16]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


def masking_collator(rows):
    batch = hf.default_data_collator(rows)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = random.randrange(5)
    return batch


class Shuffled(Stream):
    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)))


class Buffered(Stream):
    def __iter__(self):
        buffer = []
        for row in self.rows:
            buffer.append(row)
            if len(buffer) == 6:
                yield buffer.pop(random.randrange(6))
        yield from buffer


class BufferedByTorch(Stream):
    """Dropout draws from the same generator, between this stream's draws."""

    def __iter__(self):
        buffer = list(self.rows)
        while buffer:
            yield buffer.pop(torch.randint(len(buffer), ()))


class CarryingOver(Stream):
    """Its order in an epoch depends on the epochs that this process has read."""

    def __init__(self, rows):
        super().__init__(rows)
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(self.rows, len(self.rows)))


STREAMS = {
    "shuffled": Shuffled,
    "buffered": Buffered,
    "buffered by torch": BufferedByTorch,
    "carrying over": CarryingOver,
    "stream and collator": Stream,
}


class NumpySampler(torch.utils.data.Sampler):
    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return iter(numpy.random.permutation(len(ROWS)).tolist())


class Recording(hf.Trainer):
    """Appends each batch's samples to a file in the output folder."""

    def _get_train_sampler(self, train_dataset=None):
        return NumpySampler()

    def training_step(self, model, inputs, *args):
        with open(f"{self.args.output_dir}/seen", "a") as seen:
            seen.writelines(f"{row}\n" for row in inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args)


def make(name, base, folder, **changes):
    """On two ranks an epoch has four steps."""
    settings = {"max_steps": 8, "save_strategy": "no", "per_device_train_batch_size": 2}
    settings |= {"gradient_accumulation_steps": 1, **changes}
    model = hf.AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.2)
    trainer = t.plain_trainer(base, folder, model, Recording, **settings)
    trainer.train_dataset = STREAMS.get(name, list)(ROWS)
    if name.endswith("collator"):
        trainer.data_collator = masking_collator
    return trainer


ACCUMULATING = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("collator", {}),
        ("collator", ACCUMULATING),
        ("stream and collator", {}),
        ("stream and collator", {"accelerator_config": {"dispatch_batches": False}}),
        ("shuffled", {}),
        ("shuffled", {"dataloader_num_workers": 1}),
        ("buffered", ACCUMULATING),
        ("buffered", {"accelerator_config": {"dispatch_batches": False}}),
    ],
)
def test_kills_leave_the_bits_of_an_undisturbed_run(name, changes, base, tmp_path):
    def train(rank, folder, *callbacks, **options):
        trainer = make(name, base, tmp_path / folder, **changes)
        if name == "collator":  # So the generators differ from rank to rank.
            hf.set_seed(rank)
        return run(trainer, *callbacks, stage=2, **options)

    def disturbed(rank):
        kill = SignalAt([1, 2, 4, 5, 7, None][attempt()])
        return train(rank, "disturbed", kill, snapshot_folder=tmp_path / "saves")

    actual = shardwise.spawn(disturbed, 2, start_method="fork", max_restarts=5)
    assert_close(actual, on_ranks(2, lambda rank: train(rank, "straight")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sampler", "shuffled", "buffered"])
def test_other_ranks_take_the_rest_of_the_epoch(name, base, tmp_path):
    """The first job stops in the middle of the third epoch."""

    def train(*callbacks, steps):
        trainer = make(name, base, tmp_path, max_steps=steps)
        run(trainer, *callbacks, stage=2, snapshot_folder=tmp_path / "saves")

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(2, lambda rank: train(SignalAt(9, signal.SIGTERM), steps=12))
    on_ranks(1, lambda rank: train(steps=14))
    seen = collections.Counter((tmp_path / "seen").read_text().splitlines())
    assert seen == {str(row["input_ids"].tolist()): 3 for row in ROWS}


@pytest.mark.parametrize(
    ("name", "changes"),
    [("buffered by torch", {"per_device_train_batch_size": 1}), ("carrying over", {})],
)
def test_a_stream_that_does_not_repeat_its_order_is_refused(name, changes, base, tmp_path):
    """It stops after six of eight steps, in the first epoch or in the second."""

    def train(*callbacks, **options):
        trainer, counter = make(name, base, tmp_path, **changes), CountSteps()
        run(trainer, *callbacks, counter, stage=2, snapshot_folder=tmp_path / "saves", **options)
        return counter.steps

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(2, lambda rank: train(SignalAt(5, signal.SIGTERM)))
    with pytest.raises(shardwise.ArgumentError, match="has given other batches"):
        on_ranks(2, lambda rank: train())
    assert on_ranks(2, lambda rank: train(strict_resume=False)) == 2


def test_other_ranks_with_steps_of_the_same_size_go_on_with_a_stream(base, tmp_path):
    def train(*callbacks, **changes):
        trainer = make("shuffled", base, tmp_path, **changes)
        run(trainer, *callbacks, stage=2, snapshot_folder=tmp_path / "saves")

    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(2, lambda rank: train(SignalAt(5, signal.SIGTERM)))
    on_ranks(1, lambda rank: train(per_device_train_batch_size=4))
    seen = collections.Counter((tmp_path / "seen").read_text().splitlines())
    assert seen == {str(row["input_ids"].tolist()): 2 for row in ROWS}


def test_an_epoch_that_began_from_a_checkpoint_keeps_its_order(base, tmp_path):
    def train(folder, *callbacks, checkpoint=None, **options):
        trainer = make("sampler", base, tmp_path / folder, save_strategy="epoch")
        for callback in callbacks:
            trainer.add_callback(callback)
        t.sharded(trainer, 2, **options).train(checkpoint)
        return t.log_of(trainer)

    def disturbed(rank):
        checkpoint = str(tmp_path / "straight/checkpoint-4")
        kill = SignalAt([6, None][attempt()])
        return train("disturbed", kill, checkpoint=checkpoint, snapshot_folder=tmp_path / "saves")

    expected = on_ranks(2, lambda rank: train("straight"))
    actual = shardwise.spawn(disturbed, 2, start_method="fork", max_restarts=1)
    assert_close(actual, expected, rtol=0, atol=0)
