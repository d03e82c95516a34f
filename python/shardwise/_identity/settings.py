"""The settings that make a training the same one. Its length is left out, so that it can grow."""

import dataclasses
import json
import re
from collections.abc import Sized
from typing import Any

from transformers import TrainingArguments

from .hashing import hash_of
from .weights import origin_of

_ARGUMENTS = (
    *("seed", "data_seed", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "max_grad_norm", "label_smoothing_factor", "optim_args"),
    *("neftune_noise_alpha", "train_sampling_strategy"),
)
# A program may derive these from the number of ranks.
_SCALED_ARGUMENTS = (
    *("learning_rate", "warmup_steps", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "lr_scheduler_kwargs", "the optimizer's rates"),
)
_WORD = re.compile(r"[a-z_]+")


def is_time(number: float) -> bool:
    """Whether it looks like a clock's reading, which is large and not round."""
    return number > 100 and number != round(number, 2)


def is_hyperparameter(value: Any) -> bool:
    """Whether it is a real number or a choice. Other values may be ports, paths or times."""
    if isinstance(value, list | tuple) and value:
        return all(map(is_hyperparameter, value))
    if isinstance(value, float):
        return not is_time(value)
    return isinstance(value, str) and bool(_WORD.fullmatch(value))


def hyperparameters_in(config: Any) -> dict[str, Any]:
    """Returns those among an object's attributes."""
    members = getattr(config, "__dict__", {}).items()
    return {k: v for k, v in members if not k.startswith("_") and is_hyperparameter(v)}


def settings_of(trainer: Any) -> dict[str, str]:
    args, model, data = trainer.args, trainer.model, trainer.train_dataset
    # A subclass of the arguments adds hyperparameters, such as DPO's beta.
    standard = {each.name for each in dataclasses.fields(TrainingArguments)}
    added = {each.name for each in dataclasses.fields(args)} - standard
    names = (
        *_ARGUMENTS,
        *_SCALED_ARGUMENTS,
        "world_size",
        *added & hyperparameters_in(args).keys(),
    )
    settings = {name: str(getattr(args, name, None)) for name in names}
    shapes = [(name, each.requires_grad, *each.shape) for name, each in model.named_parameters()]
    config, adapters = getattr(model, "config", None), getattr(model, "peft_config", {}).values()
    numbers = [hyperparameters_in(each) for each in (config, *adapters)]
    alphas = [getattr(each, "lora_alpha", None) for each in adapters]
    collator = trainer.data_collator
    collator_name = getattr(collator, "__qualname__", type(collator).__qualname__)
    # The program may have made the optimizer itself.
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    groups = optimizer.param_groups
    options = [
        {k: v for k, v in group.items() if is_hyperparameter(v) and not k.endswith("lr")}
        for group in groups
    ]
    return settings | {
        "the optimizer": json.dumps([type(optimizer).__name__, options], sort_keys=True),
        "the optimizer's rates": str([each.get("initial_lr", each.get("lr")) for each in groups]),
        "the model's origin": origin_of(getattr(config, "name_or_path", "")),
        "the model's configuration": json.dumps([numbers, alphas], sort_keys=True),
        "the model's parameters": hash_of(shapes),
        "the collator": json.dumps([collator_name, hyperparameters_in(collator)], sort_keys=True),
        "the data set's length": str(len(data) if isinstance(data, Sized) else None),
    }


def differences(saved: dict[str, str], own: dict[str, str]) -> list[str]:
    """Returns the names of the settings by which a snapshot is another training's."""
    has_other_ranks = saved["world_size"] != own["world_size"]
    ignored = {"world_size", *_SCALED_ARGUMENTS} if has_other_ranks else set()
    names = sorted({*saved, *own} - ignored)
    return [name for name in names if saved.get(name) != own.get(name)]
