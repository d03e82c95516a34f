"""Hashes the loss that a program has given its Trainer: its code, and its hyperparameters.

Integers in variables are left out, since they may as well be counters, ranks or ports.
"""

import collections
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

from . import program
from .hashing import hash_of
from .settings import hyperparameters_in, is_hyperparameter


class _Walk:
    """Follows the functions, variables and attributes that the program's own code names."""

    def __init__(self) -> None:
        self.found: dict[str, list[Any]] = collections.defaultdict(list)
        # The functions that have been added, each with the id of its object.
        self._seen: set[tuple[types.FunctionType, int]] = set()

    def add_members(self, owner: Any, names: Iterable[str], inner: Iterable[str] = ()) -> None:
        """Adds some attributes or items of an object, and of each of those the ones in `inner`."""
        members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            members = members | dict(owner.named_children())
        methods = program.members_of(type(owner))
        for name in names:
            for value in (members.get(name), *methods.get(name, ())):
                if is_hyperparameter(value):
                    self.found[name].append(value)
                elif isinstance(value, types.FunctionType):
                    self._add_function(name, value, owner)
                elif value is not None:
                    self._add(name, value, inner)

    def _add(self, name: str, value: Any, members: Iterable[str] = ()) -> None:
        if isinstance(value, float) and is_hyperparameter(value):
            self.found[name].append(value)
        elif isinstance(value, functools.partial):
            given = [(name, each) for each in (value.func, *value.args)]
            for key, each in (*given, *value.keywords.items()):
                self._add(key, each)
        elif isinstance(value, types.MethodType):
            self.add_members(value.__self__, [value.__name__])
        elif isinstance(value, types.FunctionType):
            self._add_function(name, value, None)
        elif callable(value) and not isinstance(value, type):  # Such as a loss of torch.nn
            self.found[name].append((type(value).__name__, hyperparameters_in(value)))
            self.add_members(value, ("__call__", "forward"))
        elif not isinstance(value, types.ModuleType):  # Such as the program's options
            self.add_members(value, members)

    def _add_function(self, name: str, function: types.FunctionType, owner: Any) -> None:
        function = inspect.unwrap(function)
        is_own = hasattr(function, "__code__") and program.owns_file(function.__code__.co_filename)
        if not is_own or (function, id(owner)) in self._seen:
            return
        self._seen.add((function, id(owner)))
        code = program.code_of(function)
        numbers = [each for each in code.constants if isinstance(each, int | float)]
        self.found[name].append((code.instructions, code.names, numbers))
        for each in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add(name, each)
        state = program.assigned_in(function)  # Such as a running mean
        keys = (each for each in code.constants if isinstance(each, str))
        read = sorted({*code.names, *keys} - state)
        for variables in code.variables:
            for variable in sorted(variables.keys() - state):
                self._add(variable, variables[variable], read)
        self.add_members(owner, read, read)


def loss_of(trainer: Any) -> dict[str, str]:
    """Returns a hash for each name. It is empty if the loss is the model's or a library's."""
    walk = _Walk()
    walk.add_members(trainer, ("compute_loss", "compute_loss_func"))
    return {name: hash_of(values) for name, values in walk.found.items()}
