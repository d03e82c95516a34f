"""Initializes a model that was built on the meta device, with one unit in memory at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .. import _compat
from .._tensors import is_unset, rebind, unset
from .params import ParamInfo


@dataclass
class Initializer:
    """A function that sets some of a module's tensors."""

    module: nn.Module
    run: Callable[[], object]
    # All that it may set, of the tensors that need values.
    targets: list[Tensor]


def tensors_of(module: nn.Module, *, recurse: bool = True) -> list[Tensor]:
    return [*module.parameters(recurse=recurse), *module.buffers(recurse=recurse)]


def _as_built(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields children first, so that random numbers are drawn as in an ordinary construction."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _as_built(child, seen)
        yield module


def _by_reset(module: nn.Module, wanted: set[int]) -> Initializer | None:
    reset: Any = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    is_needed = any(id(tensor) in wanted for tensor in tensors_of(module, recurse=False))
    if reset is None and is_needed:
        raise ArgumentError(
            f"a {type(module).__name__} is on the meta device and has no reset_parameters(): "
            "pass a param_init_fn"
        )
    # It may set its children too, as nn.Transformer does.
    if reset is None or not (is_needed or {id(p) in wanted for p in module.parameters()} == {True}):
        return None
    reached = [*module.parameters(), *module.buffers(recurse=False)]
    return Initializer(module=module, run=reset, targets=[t for t in reached if id(t) in wanted])


def by_reset_parameters(
    model: nn.Module, wanted: set[int], special: Mapping[nn.Module, Initializer | None]
) -> list[Initializer]:
    """Returns what sets the `wanted` tensors, by `id`. `special` replaces a module's own way."""
    modules = _as_built(model, set()) if wanted else ()
    return [each for m in modules if (each := special[m] if m in special else _by_reset(m, wanted))]


def by_function(
    model: nn.Module, wanted: set[int], init: Callable[[nn.Module], object], infos: list[ParamInfo]
) -> list[Initializer]:
    """Calls `init` on each module with a wanted tensor. It may set children in the same unit."""
    unit_of = {id(info.param): info.unit for info in infos if id(info.param) in wanted}
    initializers = []
    for module in _as_built(model, set()):
        if own := [tensor for tensor in tensors_of(module, recurse=False) if id(tensor) in wanted]:
            units = {unit_of[id(tensor)] for tensor in own if id(tensor) in unit_of}
            reached = [param for param in module.parameters() if unit_of.get(id(param)) in units]
            run = functools.partial(init, module)
            initializers.append(Initializer(module=module, run=run, targets=[*own, *reached]))
    return initializers


def initialize(
    initializers: list[Initializer],
    infos: list[ParamInfo],
    device: torch.device,
    commit: Callable[[ParamInfo], None],
) -> None:
    """Runs the initializers in order, and calls `commit` on each parameter once it is final.

    A parameter gets memory just before the first one that may set it. It is committed after the
    last one, and at stage 3 that frees its memory again. A tied parameter is thus set twice.
    """
    info_of = {id(info.param): info for info in infos}
    last_use = {id(tensor): each for each in initializers for tensor in each.targets}
    for initializer in initializers:
        for tensor in initializer.targets:
            if tensor.is_meta:
                rebind(tensor, unset(tensor.shape, tensor.dtype, device))
        with torch.no_grad():
            initializer.run()
        done = {id(t): t for t in initializer.targets if last_use[id(t)] is initializer}
        for tensor in filter(is_unset, done.values()):
            raise ArgumentError(
                f"a tensor of shape {tuple(tensor.shape)} in a {type(initializer.module).__name__} "
                "is on the meta device, and nothing has set its values. param_init_fn must set "
                "them all."
            )
        for key in done:
            if key in info_of:
                commit(info_of[key])


def _cast_only(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return convert(tensor)
    probe = torch.empty([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")
    return tensor.to(convert(probe).dtype)


def _stay(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    return _compat.convert_tensors(module, functools.partial(_cast_only, convert), recurse)


def ignore_moves(model: nn.Module) -> None:
    """Has a model, and any part of it, stay on the meta device when it is moved, until `shard`.

    Trainer moves a model before we can shard it, which would fail.
    """
    for module in model.modules():
        vars(module)[_compat.CONVERT_TENSORS] = functools.partial(_stay, module)


def allow_moves(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(vars(module).get(_compat.CONVERT_TENSORS), "func", None) is _stay:
            del vars(module)[_compat.CONVERT_TENSORS]
