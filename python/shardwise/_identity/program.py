"""Tells the program's own code from that of libraries, and finds what it depends on."""

import dataclasses
import dis
import functools
import gc
import itertools
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from .files import is_installed

SAMPLING_METHODS = (
    *("__iter__", "__next__", "__getitem__", "__getitems__", "__len__", "__call__"),
    *("__getattr__", "set_epoch"),
)
# Code that has one of these names may use an attribute without naming it.
REFLECTION = ("vars", "getattr", "asdict", "astuple", "__dict__")
# These bases use no attribute of their subclasses.
_EMPTY_BASES = ("object", "ABC", "Generic", "Iterable", "Iterator", "Dataset", "IterableDataset")
_END_OF_FILE_NAME = re.compile(r"([-_]\w*)?(\.\w{1,8})+")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + "/"


def owns_file(file: str) -> bool:
    return not is_installed(file) and not file.startswith(_PACKAGE)


def _owns_module(module: types.ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    return owns_file(file) if file else getattr(module, "__name__", "") == "__main__"


def defines(kind: type) -> bool:
    """Whether a class is the program's, whatever its bases are."""
    return _owns_module(sys.modules.get(kind.__module__))


def owns_class(kind: type) -> bool:
    """Whether all methods that may use the attributes of a class are the program's."""
    return defines(kind) and all(
        defines(each)
        or (each.__name__ in _EMPTY_BASES and not each.__module__.startswith("datasets"))
        for each in kind.__mro__
    )


def makes_samples(kind: type) -> bool:
    return any(hasattr(kind, name) for name in ("__iter__", "__getitem__"))


def members_of(kind: type) -> dict[str, Any]:
    """Returns the methods and values that the program has given a class or its bases."""
    members: dict[str, list[Any]] = {}
    for base in filter(defines, kind.__mro__):
        for name, member in vars(base).items():
            if name in SAMPLING_METHODS or not name.endswith(("__", "_abc_impl")):
                members.setdefault(name, []).append(member)
    return {name: tuple(each) for name, each in members.items()}


@dataclasses.dataclass(frozen=True)
class Code:
    """What decides a function's result. Of a library's function, only the closure is given."""

    # Its closure, its globals, and what it may use of each of the program's modules.
    variables: list[dict[str, Any]]
    instructions: tuple[bytes, ...] = ()
    # The attributes and globals that it names.
    names: tuple[str, ...] = ()
    constants: tuple[Any, ...] = ()
    # The variables and attributes whose values it passes on whole, and not just looks into.
    passed_on: frozenset[str] = frozenset()

    def ingredients_of_paths(self) -> list[str]:
        """Returns the environment's values that it reads, and a pattern for each suffix in it."""
        texts = [each for each in self.constants if isinstance(each, str)]
        found = ["*" + each for each in texts if _END_OF_FILE_NAME.fullmatch(each)]
        if "environ" in self.names or "getenv" in self.names:
            found += [value for name, value in os.environ.items() if name in texts]
        return found


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _with_inner_code(each)


def names_in(function: types.FunctionType) -> set[str]:
    """Returns the attributes, globals and enclosed variables that a function names."""
    codes = _with_inner_code(function.__code__)
    return {name for code in codes for name in (*code.co_names, *code.co_freevars)}


@functools.cache
def names_in_library(kind: type) -> frozenset[str]:
    """Returns the names in those methods of a class that are not the program's."""
    bases = (each for each in kind.__mro__ if not defines(each))
    members = (getattr(each, "fget", each) for base in bases for each in vars(base).values())
    functions = (each for each in members if isinstance(each, types.FunctionType))
    return frozenset().union(*map(names_in, functions))


def assigned_in(function: types.FunctionType) -> set[str]:
    """Returns the variables, attributes and constant keys to which a function assigns."""
    found = set()
    for code in _with_inner_code(function.__code__):
        key = None
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                key = step.argval
            elif step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                found.add(step.argval)
            elif step.opname == "STORE_SUBSCR" and key:
                found.add(key)
    return found


def _passed_on(code: types.CodeType) -> Iterator[str]:
    steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for step, following in itertools.pairwise(steps):
        if "LOAD_FAST" in step.opname or step.opname in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL"):
            # From Python 3.13 on, one instruction may load two variables.
            *earlier, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from earlier
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                yield last


def code_of(function: types.FunctionType) -> Code:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: each for name, cell in cells for each in gc.get_referents(cell)}
    if not owns_file(function.__code__.co_filename):
        return Code([variables])
    codes = list(_with_inner_code(function.__code__))
    for each in (each for code in codes for each in dis.get_instructions(code)):
        if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__:
            variables[each.argval] = function.__globals__[each.argval]
    names = tuple(name for code in codes for name in code.co_names)
    modules = [each for each in variables.values() if isinstance(each, types.ModuleType)]
    of_modules = [
        {name: vars(module)[name] for name in names if name in vars(module)}
        for module in filter(_owns_module, modules)
    ]
    constants = tuple(each for code in codes for each in code.co_consts)
    instructions = tuple(code.co_code for code in codes)
    passed_on = frozenset(name for code in codes for name in _passed_on(code))
    return Code([variables, *of_modules], instructions, names, constants, passed_on)
