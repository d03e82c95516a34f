"""The Trainer job that restarts.py kills. Its data is far too large to read at a restart.

restarted_trainer.py make FOLDER     writes a table of 1 GB
restarted_trainer.py train FOLDER    is a rank that trains on it
"""

import sys
from typing import Any

import datasets
import numpy
import pyarrow
import transformers
from workloads import WORKLOADS

import shardwise.transformers
from ranks import process_seconds

ROWS, TOKENS = 500_000, 512


class Progress(transformers.TrainerCallback):
    """Rank 0 says when each step begins, and how long its imports and its set-up have taken."""

    def __init__(self) -> None:
        self.mark, self.set_up = "begins", process_seconds()

    def on_step_begin(self, args: Any, *unused: Any, **more: Any) -> None:
        if args.process_index == 0:
            print(self.mark, self.set_up, flush=True)
        self.mark = "step"


def make(folder: str) -> None:
    tokens = numpy.random.default_rng(0).integers(49152, size=ROWS * TOKENS, dtype=numpy.int32)
    column = pyarrow.FixedSizeListArray.from_arrays(tokens, TOKENS)
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"input_ids": column}).save_to_disk(f"{folder}/table")


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    batch = transformers.default_data_collator(rows)
    return {**batch, "labels": batch["input_ids"]}


def train(folder: str) -> None:
    arguments = transformers.TrainingArguments(
        f"{folder}/output", per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
    )
    table = datasets.load_from_disk(f"{folder}/table")
    trainer: Any = transformers.Trainer(WORKLOADS["llama"].build(), arguments, collate, table)
    shardwise.transformers.shard(trainer, stage=3, snapshot_folder=f"{folder}/saves").shard_now()
    trainer.add_callback(Progress())
    trainer.train()


{"make": make, "train": train}[sys.argv[1]](sys.argv[2])
