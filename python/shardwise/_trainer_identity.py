"""Tells apart the trainings that share an output folder, as those of a sweep do.

Each has a folder of snapshots with a number. A training takes the first number that no finished
training of this process has had, and whose snapshot, if there is one, has its settings and data.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sized
from pathlib import PurePath
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainingArguments

from ._data_digest import Digest, digest_of, matches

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
_finished: collections.defaultdict[str, set[str]] = collections.defaultdict(set)


def open_folders(output: str) -> Iterator[str]:
    """Yields the folders that a training may take, in order."""
    parent = os.path.join(os.path.abspath(output), _FOLDER)
    folders = (os.path.join(parent, str(number)) for number in itertools.count(1))
    return (folder for folder in folders if folder not in _finished[parent])


def note_finished(folder: str) -> None:
    _finished[os.path.dirname(folder)].add(folder)


def _numbers_in(config: Any) -> dict[str, float]:
    """Returns the real numbers among an object's attributes, such as dropout rates."""
    return {k: v for k, v in getattr(config, "__dict__", {}).items() if isinstance(v, float)}


def settings_of(trainer: Any) -> dict[str, str]:
    """Returns what makes a training the same one. Its length is left out, so that it can grow."""
    args, model, data = trainer.args, trainer.model, trainer.train_dataset
    # A subclass of the arguments adds hyperparameters, such as DPO's beta.
    added = _numbers_in(args).keys() - {each.name for each in dataclasses.fields(TrainingArguments)}
    names = (*_ARGUMENTS, *_SCALED_ARGUMENTS, "world_size", *sorted(added))
    settings = {name: str(getattr(args, name, None)) for name in names}
    shapes = [(name, *param.shape) for name, param in model.named_parameters()]
    config, adapters = getattr(model, "config", None), getattr(model, "peft_config", {}).values()
    numbers = [_numbers_in(each) for each in (config, *adapters)]
    alphas = [getattr(each, "lora_alpha", None) for each in adapters]
    return settings | {
        "the model's name": PurePath(getattr(config, "name_or_path", "")).name,
        "the model's configuration": json.dumps([numbers, alphas], sort_keys=True),
        "the model's parameters": hashlib.sha256(repr(shapes).encode()).hexdigest(),
        "the data set's length": str(len(data) if isinstance(data, Sized) else None),
    }


def differences(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    """Returns the names of the settings by which a snapshot is another training's."""
    has_other_ranks = saved["world_size"] != own["world_size"]
    ignored = ("world_size", *_SCALED_ARGUMENTS) if has_other_ranks else ()
    return [name for name in own if name not in ignored and saved.get(name) != own[name]]


@dataclasses.dataclass(frozen=True)
class DataIdentity:
    """Each rank's digest of the training data. Its methods that take a trainer are collective."""

    digests: list[Digest]
    # Whether all ranks have the same data set, and not a part each.
    is_common: bool
    # The samples that the training takes from a stream.
    most: int

    @staticmethod
    def _most_of(trainer: Any) -> int:
        if isinstance(trainer.train_dataset, Sized) or trainer.args.max_steps <= 0:
            return sys.maxsize
        return int(trainer.args.max_steps * trainer.get_total_train_batch_size(trainer.args))

    @staticmethod
    def _is_common_in(trainer: Any) -> bool:
        first = digest_of(trainer.train_dataset, 0, 1, 1, trainer.args.device)
        return all(each == first.fields for each in gather_object([first.fields]))

    @classmethod
    def of(cls, trainer: Any) -> "DataIdentity":
        args, most, is_common = trainer.args, cls._most_of(trainer), cls._is_common_in(trainer)
        rank, ranks = (args.process_index, args.world_size) if is_common else (0, 1)
        own = digest_of(trainer.train_dataset, rank, ranks, most, args.device)
        return cls(gather_object([own]), is_common, most)

    @classmethod
    def from_json(cls, text: str) -> "DataIdentity":
        digests, is_common, most = json.loads(text)
        return cls([Digest(*each) for each in digests], is_common, most)

    @functools.cached_property
    def as_json(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    def compare(self, trainer: Any) -> bool | None:
        """Returns whether the trainer has this data, or None if nothing can be compared."""
        args, data = trainer.args, trainer.train_dataset
        has_other_ranks = len(self.digests) != args.world_size
        if has_other_ranks and not (self.is_common and self._is_common_in(trainer)):
            return None
        if not any(each.is_comparable for each in self.digests):
            return None
        own = self.digests[args.process_index :: args.world_size]
        return all(gather_object([all(matches(data, each, args.device) for each in own)]))

    def covers(self, trainer: Any) -> bool:
        """Whether the trainer, which has this data, would read the same samples of it."""
        return len(self.digests) == trainer.args.world_size and self.most == self._most_of(trainer)
