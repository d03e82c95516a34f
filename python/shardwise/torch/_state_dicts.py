"""Runs a model's own code for state dicts, without reading or writing its sharded parameters."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _compat


def takes_keep_vars(model: nn.Module) -> bool:
    """Whether `state_dict` takes PyTorch's arguments, which an override may have dropped."""
    arguments = inspect.signature(model.state_dict).parameters.values()
    return any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in arguments)


def live_state(model: nn.Module) -> dict[str, Any]:
    """Returns a state dict of the model's own parameters and buffers, and not of views of them."""
    if takes_keep_vars(model):
        return model.state_dict(keep_vars=True)
    return nn.Module.state_dict(model, keep_vars=True)


@contextlib.contextmanager
def stand_ins(model: nn.Module, make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A scope in which `make(tensor)` stands in for each parameter and buffer of the model."""
    modules = list(model.modules())
    tables = [*map(_compat.parameter_table, modules), *map(_compat.buffer_table, modules)]
    originals = [dict(table) for table in tables]
    made: dict[int, Tensor] = {}
    try:
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    if id(tensor) not in made:
                        made[id(tensor)] = make(tensor)
                    table[key] = made[id(tensor)]
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


def without_values(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty


def under_present_names(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `state` as the model's hooks for loading convert it, as from an older version."""
    with stand_ins(model, without_values):
        try:
            unexpected = nn.Module.load_state_dict(model, state, strict=False, assign=True)[1]
        except RuntimeError:  # A shape does not fit, which the caller's own check reports.
            return dict(state)
        loaded = live_state(model)
    tensors = {k: v.detach() for k, v in loaded.items() if isinstance(v, Tensor) and not v.is_meta}
    others = {k: v for k, v in state.items() if k in unexpected or k in loaded}
    return others | tensors
