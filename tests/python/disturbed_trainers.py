"""Callbacks and streams that disturb or watch a Trainer, for the tests of its snapshots."""

import os
import queue
import signal

import pytest
import torch
import transformers as hf

import shardwise
import shardwise.torch as swt
import trainers as t
from ranks import on_ranks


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


class Live(torch.utils.data.IterableDataset):
    """Nothing shows what this stream will give. Like a connection, it serves only its process."""

    def __init__(self, rows=t.ROWS):
        self.waiting = queue.SimpleQueue()
        for each in (os.getpid(), *rows, None):
            self.waiting.put(each)

    def __iter__(self):
        assert self.waiting.get_nowait() == os.getpid()
        return iter(self.waiting.get_nowait, None)


def steps_of(base, folder, data, *callbacks, is_strict=True, **changes):
    """Trains with snapshots, and returns the number of steps that it has taken."""
    trainer = t.plain_trainer(base, folder, save_strategy="no", **changes)
    trainer.train_dataset = data
    counter = CountSteps()
    run(trainer, *callbacks, counter, stage=2, snapshot_folder=folder, strict_resume=is_strict)
    return counter.steps


def preempt(ranks, body):
    """Stops a job after three of its four steps. `body` takes the rank and a callback."""
    with pytest.raises(shardwise.WorkerError, match="143"):
        on_ranks(ranks, lambda rank: body(rank, SignalAt(2, signal.SIGTERM)))
