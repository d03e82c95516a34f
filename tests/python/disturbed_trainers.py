"""Callbacks that disturb or watch a Trainer, for the tests of its snapshots."""

import os
import signal

import torch
import transformers as hf

import shardwise.torch as swt
import trainers as t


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
