"""Hashes a training's *recipe*: what the program has added to it besides its arguments and data.

That is the program's own loss, steps, `forward` methods, hooks, callbacks, scheduler and sampler.
The walk follows the variables and attributes that the slices of those functions name.
"""

import collections
import copy
import functools
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler

from ..torch import _compat
from . import program
from .hashing import hash_of
from .settings import hyperparameters_in, is_time
from .slicing import Slice, slices_of
from .weights import hash_model, hash_tensors

_LOSS = (
    *("compute_loss", "compute_loss_func", "training_step", "_prepare_inputs"),
    *("ref_model", "teacher_model", "reward_funcs"),  # TRL's own losses use these.
)
_SCHEDULE = ("create_scheduler", "_get_train_sampler", "get_train_dataloader")
# What has such a name follows from the machines, or is compared as the data or as a setting.
_OTHERWISE_KNOWN = re.compile(
    r"(.*_)?(rank|world|world_size|processes|workers|device|accumulation_steps|batch_size|dataset"
    r"|collator|optimizer)|state|control|training|last_epoch|_step_count|_last_lr",
    re.IGNORECASE,
)
_MOST_MEMBERS = 100


class _Walk:
    def __init__(self, model: nn.Module) -> None:
        self._found: dict[str, list[Any]] = collections.defaultdict(list)
        # The ids of the modules whose weights are not to be hashed, or not again.
        self._known_modules = set(map(id, model.modules()))
        # The functions that have been added, each with the id of its object.
        self._seen: set[tuple[types.FunctionType, int]] = set()
        self._open: set[int] = set()
        self._has_met_effect = False

    def hashes(self) -> dict[str, str]:
        return {name: hash_of(values) for name, values in self._found.items()}

    def add_members(self, owner: Any, names: Iterable[str], inner: Iterable[str] = ()) -> None:
        """Adds some attributes or items of an object, and of each of those the ones in `inner`."""
        members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            members = members | dict(owner.named_children()) | _compat.unsaved_buffers(owner)
        methods = program.members_of(type(owner))
        for name in names:
            for value in (members.get(name), *methods.get(name, ())):
                function = value.fget if isinstance(value, property) else value
                if isinstance(value, staticmethod | classmethod):
                    function = value.__func__
                if isinstance(function, types.FunctionType):
                    self._add_function(name, function, owner)
                else:
                    self._add(name, value, inner)

    def add_model(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # The layers of PyTorch itself are known by their classes and their numbers.
        self._found["the model's layers"] += [
            (type(each).__name__, {k: v for k, v in vars(each).items() if type(v) in (int, float)})
            for each in modules
            if type(each).__module__.startswith("torch.nn.modules")
        ]
        for each in {type(each): each for each in modules}.values():
            if numbers := hyperparameters_in(each):
                self._found[type(each).__name__].append(numbers)
            self.add_members(each, ["forward", "_loss_function"])
            self._add_patches(type(each))
        for hook in (hook for each in modules for hook in _compat.hooks_of(each)):
            if _is_own(getattr(hook, "__func__", getattr(hook, "func", hook))):
                self._add("a hook", hook)

    def _add_patches(self, kind: type) -> None:
        """Adds the functions that the program has put into a library's class or into its module."""
        if not program.defines(kind):
            for place in (kind, sys.modules.get(kind.__module__)):
                for name, value in list(getattr(place, "__dict__", {}).items()):
                    if type(value) is types.FunctionType and _is_own(value):
                        self._add_function(name, value, None)

    def add_callback(self, callback: Any) -> None:
        for name in program.members_of(type(callback)):
            if name.startswith("on_"):
                self._add_if_effective(_Walk.add_members, callback, [name])

    def _add(self, name: str, value: Any, members: Iterable[str] = ()) -> None:
        if value is None or id(value) in self._open or _OTHERWISE_KNOWN.fullmatch(name):
            return
        self._open.add(id(value))
        if isinstance(value, int | float | str):
            self._found[name].append(None if isinstance(value, float) and is_time(value) else value)
        elif isinstance(value, torch.Tensor):
            self._found[name].append(None if value.requires_grad else hash_tensors([value]))
        elif isinstance(value, numpy.ndarray | numpy.generic):
            self._found[name].append(None if value.dtype.hasobject else zlib.crc32(value.tobytes()))
        elif isinstance(value, list | tuple):
            self._add_sequence(name, value)
        elif isinstance(value, LRScheduler | Sampler):
            self._found[name].append(type(value).__name__)
            self.add_members(value, [*vars(value), "get_lr", "__iter__"])
        elif callable(value) and not isinstance(value, type):
            self._add_callable(name, value, members)
        elif isinstance(value, type) and program.defines(value):
            self._found[name].append(value.__name__)
            self.add_members(value, [*members, "forward", "backward"], members)
        elif not isinstance(value, type | types.ModuleType):  # Such as the program's options
            self.add_members(value, members, members)
        self._open.remove(id(value))

    def _add_sequence(self, name: str, items: list[Any] | tuple[Any, ...]) -> None:
        if len(items) <= _MOST_MEMBERS:
            for each in items:
                self._add(name, each)
        elif isinstance(items[0], int | float):
            self._found[name].append(items)

    def _add_callable(self, name: str, value: Any, members: Iterable[str]) -> None:
        if isinstance(value, functools.partial):
            given = [(name, each) for each in (value.func, *value.args)]
            for key, each in (*given, *value.keywords.items()):
                self._add(key, each)
        elif isinstance(value, types.MethodType):
            self._add(name, value.__self__)
            self.add_members(value.__self__, [value.__name__])
        elif isinstance(value, types.FunctionType):
            self._add_function(name, value, None)
        elif not isinstance(value, nn.Module):
            self._found[name].append(getattr(value, "__name__", type(value).__name__))
            self.add_members(value, ["__call__", *members])
        elif id(value) in self._known_modules:
            self.add_members(value, members, members)
        else:
            self._known_modules.update(map(id, value.modules()))
            self._found[name].append((type(value).__name__, hash_model(value)))
            self.add_model(value)

    def _add_function(self, name: str, function: types.FunctionType, owner: Any) -> None:
        function = inspect.unwrap(function, stop=_is_own)
        if not _is_own(function):
            if name != "forward":  # Libraries wrap it, as for mixed precision.
                self._found[name].append(function.__name__)
            return
        if (function, id(owner)) in self._seen:
            return
        self._seen.add((function, id(owner)))
        for each in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add(name, each)
        if (slices := slices_of(function.__code__, function.__code__.co_filename)) is None:
            code = program.code_of(function)
            constants = [each for each in code.constants if isinstance(each, int | float | str)]
            names = frozenset({*program.names_in(function), *map(str, constants)})
            self._add_slice(
                name,
                Slice(repr((code.instructions, code.names, constants)), names),
                function,
                owner,
            )
            return
        self._has_met_effect |= slices.has_effect
        self._add_slice(name, slices.main, function, owner)
        for call in slices.calls:
            self._add_if_effective(_Walk._add_slice, name, call, function, owner)

    def _add_if_effective(self, add: Callable[..., None], *arguments: Any) -> None:
        """Calls a method of this class if a trial of it meets a function that has an effect."""
        trial = copy.copy(self)
        trial._found, trial._has_met_effect = collections.defaultdict(list), False
        trial._seen, trial._known_modules = set(self._seen), set(self._known_modules)
        add(trial, *arguments)
        if trial._has_met_effect:
            add(self, *arguments)

    def _add_slice(self, name: str, part: Slice, function: types.FunctionType, owner: Any) -> None:
        if part.text:
            self._found[name].append(part.text)
        read = sorted(part.names - program.assigned_in(function))  # Those are state, as a mean is.
        environment = [dict(os.environ)] if {"environ", "getenv"} & part.names else []
        for variables in (*program.code_of(function).variables, *environment):
            for variable in filter(variables.__contains__, read):
                self._add(variable, variables[variable], read)
        self.add_members(owner, read, read)


def _is_own(function: Any) -> bool:
    return hasattr(function, "__code__") and program.owns_file(function.__code__.co_filename)


def recipe_of(trainer: Any, callbacks: Iterable[Any] = ()) -> dict[str, str]:
    """Returns a hash for each name in what computes the gradients."""
    walk = _Walk(trainer.model)
    walk.add_members(trainer, _LOSS)
    walk.add_model(trainer.model)
    for callback in callbacks:
        walk.add_callback(callback)
    return walk.hashes()


def schedule_of(trainer: Any) -> dict[str, str]:
    """Does so for the scheduler and the sampler, which may depend on the number of ranks."""
    walk = _Walk(trainer.model)
    walk.add_members(trainer, _SCHEDULE)
    if not getattr(trainer, "_created_lr_scheduler", False):  # Else an earlier `train` has left it.
        walk.add_members(trainer, ["lr_scheduler"])
    return walk.hashes()
