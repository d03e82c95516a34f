"""Tells apart the trainings that share an output folder, as those of a sweep do.

Each has a folder of snapshots with a number. A training takes the first number that no finished
training of this process has had, and whose snapshot, if there is one, has its own settings. If
that snapshot is of a finished training, it must be of the same data too: folds differ only there.
"""

import collections
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from transformers import set_seed

from .torch._generators import generator_states, set_generator_states

# Trainer does not push a folder to the Hub if its name starts with an underscore.
_FOLDER = "_snapshots"
_ARGUMENTS = (
    *("seed", "data_seed", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "max_grad_norm", "label_smoothing_factor"),
)
# A program may derive these from the number of ranks.
_SCALED_ARGUMENTS = (
    *("learning_rate", "warmup_steps", "per_device_train_batch_size"),
    "gradient_accumulation_steps",
)
_COMPARED_SAMPLES = 32
_finished: collections.defaultdict[str, set[str]] = collections.defaultdict(set)


def open_folders(output: str) -> Iterator[str]:
    """Yields the folders that a training may take, in order."""
    parent = os.path.join(os.path.abspath(output), _FOLDER)
    folders = (os.path.join(parent, str(number)) for number in itertools.count(1))
    return (folder for folder in folders if folder not in _finished[parent])


def note_finished(folder: str) -> None:
    _finished[os.path.dirname(folder)].add(folder)


def settings_of(trainer: Any) -> dict[str, str]:
    """Returns what makes a training the same one. Its length is left out, so that it can grow."""
    names = (*_ARGUMENTS, *_SCALED_ARGUMENTS, "world_size")
    settings = {name: str(getattr(trainer.args, name, None)) for name in names}
    shapes = [(name, *param.shape) for name, param in trainer.model.named_parameters()]
    data = trainer.train_dataset
    return settings | {
        "the model's parameters": hashlib.sha256(repr(shapes).encode()).hexdigest(),
        "the data set's length": str(len(data) if isinstance(data, Sized) else None),
    }


def _plain(value: Any) -> Any:
    """Returns the numbers and texts in a sample, without objects whose text has an address."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if isinstance(value, str | bytes | int | float) else None


def data_digest(trainer: Any) -> str | None:
    """Returns a hash of samples from all over the data set, or None for a stream."""
    data: Any = trainer.train_dataset
    if isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__len__"):
        return None
    before = generator_states(trainer.args.device)
    set_seed(0)  # The data set may change its samples at random.
    digest = hashlib.sha256()
    for index in range(0, len(data), max(1, len(data) // _COMPARED_SAMPLES)):
        digest.update(repr(_plain(data[index])).encode())
    set_generator_states(before, trainer.args.device)
    return digest.hexdigest()


def differences(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    """Returns the names of the settings by which a snapshot is another training's."""
    has_other_ranks = saved["world_size"] != own["world_size"]
    ignored = ("world_size", *_SCALED_ARGUMENTS) if has_other_ranks else ()
    return [name for name in own if name not in ignored and saved.get(name) != own[name]]
