"""Wraps `save_pretrained` of Transformers and of PEFT, where a sharded model would mislead it."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import nn

from .._shard.params import owners
from .._shard.released import is_released
from .._state_dicts import live_state, stand_ins, without_values
from . import compat


def adapt_to(model: nn.Module, *, is_rounded: bool) -> None:
    """Wraps what this model's libraries need. `is_rounded` is for mixed precision."""
    if any(map(compat.is_peft_model, model.modules())):
        _read_only_what_is_saved()
    if is_rounded and any(map(compat.is_transformers_model, model.modules())):
        _record_the_given_type()


@functools.cache
def _read_only_what_is_saved() -> None:
    """From now on PEFT's `save_pretrained` does not fetch a sharded base that it then drops."""
    module = compat.peft_saving_module()
    select = module.get_peft_model_state_dict

    @functools.wraps(select)
    def select_first(model: nn.Module, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        if state_dict is not None or not any(map(is_released, model.parameters())):
            return select(model, state_dict, *args, **kwargs)
        live = live_state(model)
        selected = select(model, dict(live), *args, **kwargs)
        wanted = set(map(id, selected.values()))
        with stand_ins(model, lambda each: each if id(each) in wanted else without_values(each)):
            values = {id(live[name]): value for name, value in model.state_dict().items()}
        return {name: values.get(id(tensor), tensor) for name, tensor in selected.items()}

    module.get_peft_model_state_dict = select_first


def _given_type(model: nn.Module) -> torch.dtype | None:
    """Returns the type that a model's first float parameter had before `shard`, or None."""
    first = next((param for param in model.parameters() if param.is_floating_point()), None)
    infos = owners[id(first)].infos if id(first) in owners else ()
    return next((info.dtype for info in infos if info.param is first), None)


@functools.cache
def _record_the_given_type() -> None:
    """From now on `config.json` names the type of the saved weights, and not the rounded one.

    Otherwise `from_pretrained` would round them as it loads them.
    """
    kind = compat.needed("transformers:PreTrainedModel")
    save = kind.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(type(model), "dtype", _given_type(model) or model.dtype):
            return save(model, *args, **kwargs)

    kind.save_pretrained = save_pretrained
