"""Initializes a model that was built on the meta device, with one unit in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .._tensors import is_unset, rebind, unset
from .params import ParamInfo


def _as_built(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields children first, so that random numbers are drawn as in an ordinary construction."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _as_built(child, seen)
        yield module


def _own(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _reset_of(module: nn.Module) -> Any:
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def modules_to_initialize(
    model: nn.Module, init: Callable[[nn.Module], object] | None
) -> list[nn.Module]:
    """Returns the modules to call `init` or `reset_parameters` on, in order."""
    modules = []
    for module in _as_built(model, set()):
        if any(tensor.is_meta for tensor in _own(module)):
            if init is None and _reset_of(module) is None:
                raise ArgumentError(
                    f"a {type(module).__name__} is on the meta device and has no "
                    "reset_parameters(): pass a param_init_fn"
                )
            modules.append(module)
        elif init is None and _reset_of(module):  # It may set its children, as nn.Transformer does.
            if {param.is_meta for param in module.parameters()} == {True}:
                modules.append(module)
    return modules


def initialize(
    modules: list[nn.Module],
    init: Callable[[nn.Module], object] | None,
    infos: list[ParamInfo],
    device: torch.device,
    commit: Callable[[ParamInfo], None],
) -> None:
    """Initializes `modules` in order, and calls `commit` on each parameter once it is final.

    A parameter gets memory just before the first module that may set it. It is committed after the
    last one, and at stage 3 that frees its memory again.
    """
    waiting = {id(info.param): info for info in infos if info.param.is_meta}
    # A module may set its children's parameters too, and a tied parameter is set twice.
    needs = []
    for module in modules:
        reached = [waiting[id(p)] for p in module.parameters() if id(p) in waiting]
        own_units = {waiting[id(p)].unit for p in _own(module) if id(p) in waiting}
        needs.append([info for info in reached if init is None or info.unit in own_units])
    last_use = {info: position for position, needed in enumerate(needs) for info in needed}

    for position, module in enumerate(modules):
        for info in needs[position]:
            if info.param.is_meta:
                rebind(info.param, unset(info.param.shape, info.dtype, device))
        with torch.no_grad():
            if init:
                init(module)
            else:
                _reset_of(module)()
        done = [info for info in needs[position] if last_use[info] == position]
        for tensor in (*module.buffers(recurse=False), *(info.param for info in done)):
            if is_unset(tensor):
                raise ArgumentError(
                    f"a tensor of shape {tuple(tensor.shape)} in a {type(module).__name__} is on "
                    "the meta device, and nothing has set its values. param_init_fn must set them "
                    "all."
                )
        for info in done:
            commit(info)
