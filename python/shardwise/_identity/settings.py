"""The settings that make a training the same one. Its length is left out, so that it can grow."""

import dataclasses
import functools
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

_ARGUMENTS = (
    *("seed", "data_seed", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "max_grad_norm", "label_smoothing_factor", "optim_args"),
    *("neftune_noise_alpha", "train_sampling_strategy"),
)
# A program may derive these from the number of ranks.
SCALED_SETTINGS = (
    *("learning_rate", "warmup_steps", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "lr_scheduler_kwargs", "the optimizer's rates"),
    "the scheduler",
)
_WORD = re.compile(r"[a-z_]+")
_SAMPLED_BLOCKS = 64


def _is_hyperparameter(value: Any) -> bool:
    """Whether it is a real number or a choice. Other values may be ports, paths or times."""
    if isinstance(value, list | tuple) and value:
        return all(map(_is_hyperparameter, value))
    if isinstance(value, float):
        return value <= 100 or value == round(value, 2)  # A clock's reading is neither.
    return isinstance(value, str) and bool(_WORD.fullmatch(value))


def _hyperparameters_in(config: Any) -> dict[str, Any]:
    """Returns those among an object's attributes, or among the keywords of a `partial`."""
    is_partial = isinstance(config, functools.partial)
    members = (config.keywords if is_partial else getattr(config, "__dict__", {})).items()
    return {k: v for k, v in members if not k.startswith("_") and _is_hyperparameter(v)}


def _described(value: Any) -> str:
    named = value.func if isinstance(value, functools.partial) else value
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return json.dumps([name, _hyperparameters_in(value)], sort_keys=True)


def _origin_of(name: str) -> str:
    """Returns a model's name on the Hub, or a hash of blocks from all over its weight files.

    A folder's path does not tell: it may move, and many trainings have a `checkpoint-500`.
    """
    if not os.path.isdir(name):
        return name
    folder, checksum = Path(name), 0
    for path in sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin")):
        with path.open("rb") as file:
            for block in range(_SAMPLED_BLOCKS):
                file.seek(path.stat().st_size * block // _SAMPLED_BLOCKS)
                checksum = zlib.crc32(file.read(4096), checksum)
    return f"{checksum:08x}"


def _origin_of_model(trainer: Any) -> str | None:
    """Returns None for one of the trainer's own checkpoints, since a restart may load a later."""
    name = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
    folder, output = Path(name).resolve(), Path(trainer.args.output_dir or ".").resolve()
    is_own = folder.parent == output and folder.name.startswith("checkpoint-")
    return None if is_own else _origin_of(name)


def first_settings(trainer: Any, max_grad_norm: float | None) -> dict[str, str]:
    """Returns the settings that must be noted at `shard`, since a training may change them."""
    return {
        **{name: str(each) for name, each in _hyperparameters_in(trainer).items()},
        "the scheduler": _described(trainer.lr_scheduler),
        "shard()'s max_grad_norm": str(max_grad_norm),
    }


def settings_of(trainer: Any) -> dict[str, str | None]:
    """Returns the text of each setting by its name, or None if it cannot be compared."""
    args, model = trainer.args, trainer.model
    # A subclass of the arguments adds hyperparameters, such as DPO's beta.
    standard = {each.name for each in dataclasses.fields(TrainingArguments)}
    added = {each.name for each in dataclasses.fields(args)} - standard
    names = (
        *_ARGUMENTS,
        *SCALED_SETTINGS,
        *added & _hyperparameters_in(args).keys(),
    )
    settings = {name: str(getattr(args, name)) for name in names if hasattr(args, name)}
    shapes = [(name, each.requires_grad, *each.shape) for name, each in model.named_parameters()]
    config, adapters = getattr(model, "config", None), getattr(model, "peft_config", {}).values()
    numbers = [_hyperparameters_in(each) for each in (config, *adapters)]
    alphas = [getattr(each, "lora_alpha", None) for each in adapters]
    collator = trainer.data_collator
    # The program may have made the optimizer itself.
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    groups = optimizer.param_groups
    options = [
        {k: v for k, v in group.items() if _is_hyperparameter(v) and not k.endswith("lr")}
        for group in groups
    ]
    return {
        **settings,
        "the model's origin": _origin_of_model(trainer),
        "the optimizer": json.dumps([type(optimizer).__name__, options], sort_keys=True),
        "the optimizer's rates": str([each.get("initial_lr", each.get("lr")) for each in groups]),
        "the model's configuration": json.dumps([numbers, alphas], sort_keys=True),
        "the model's parameters": str(zlib.crc32(repr(shapes).encode())),
        "the collator": _described(collator),
    }
