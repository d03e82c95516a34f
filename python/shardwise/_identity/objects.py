"""Hashes a data set or a sample as the objects that it is made of, without reading from it.

The walk follows attributes, closures, and the globals that the program's own code uses. What it
finds in lists and arrays are the *contents*: if they differ, the data does. Everything else is
hashed by the name of its *attribute*, since it may be a seed, or merely the time of day.
"""

import collections
import enum
import gc
import hashlib
import io
import itertools
import logging
import os
import pickle
import re
import sys
import threading
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from accelerate import Accelerator, PartialState
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments

from ..torch._huggingface import compat
from . import generators
from .files import is_installed, mapped_file

# An array or a table that is larger than this, and mapped from a file, counts as that file.
_MOST_MAPPED_BYTES = 256 << 20
# Among the contents, most texts are samples. A path there has a slash and no space, or a suffix.
_PATH_AMONG_CONTENTS = re.compile(r"[^\s/]*/\S*|.*\.\w{1,8}")
# A dictionary, a tuple or a string of bytes that is longer holds contents, and not options.
_MOST_OPTIONS = 100
# The special members of a class, but for those that make samples.
_SPECIAL = re.compile(r"_abc_impl|__(?!(iter|next|getitems?|len|call)__)\w+__")
_RANK_NAME = re.compile(r"(.*_)?(rank|ranks|world|world_size|replicas|processes|process_index)")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_UNRELATED = (logging.Logger, TrainingArguments, Accelerator, PartialState, *_LOCKS)


def is_plain(value: Any) -> bool:
    """Whether an object is nothing but its attributes, unlike one of a type that is built in."""
    make: Any = type(value).__new__
    has_attributes = type(value).__dictoffset__ != 0 or hasattr(type(value), "__slots__")
    return make is object.__new__ and has_attributes


def _is_the_programs(module: types.ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    return not is_installed(file) if file else getattr(module, "__name__", "") == "__main__"


def _selected(variables: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: variables[name] for name in names if name in variables}


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _with_inner_code(each)


class Fingerprint:
    """The hashes of a value, and what it refers to that no hash of its objects can cover.

    `place` is this process's rank and the number of ranks. An attribute that holds one of them is
    hashed by its role, so that a data set which splits itself is the same on any ranks.
    """

    def __init__(self, value: Any, place: tuple[int, ...] = ()) -> None:
        # Texts that may be paths or addresses, and the files that are open or mapped.
        self.paths: set[str] = set()
        self.held_files: set[str] = set()
        self.generators: list[Any] = []
        # The type of an object that hides its state, such as a connection.
        self.opaque: str | None = None
        # Whether it holds an iterator or a queue, from which a sample is gone once it is read.
        self.is_read_once = False
        self.has_open_file = False
        self._place = place
        self._contents = hashlib.sha256()
        self._attributes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self._open_containers: set[int] = set()
        self._classes: set[type] = set()
        # Each object's number, by its id. The object is kept, so that no other gets that id.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._add(value, self._attributes["type"])
        self._seen.clear()

    @property
    def contents(self) -> str:
        return self._contents.hexdigest()[:16]

    @property
    def attributes(self) -> dict[str, str]:
        return {name: each.hexdigest()[:16] for name, each in self._attributes.items()}

    def _add(self, value: Any, into: Any) -> None:
        if isinstance(value, str):
            self._add_text(value, into)
        elif value is None or isinstance(value, int | float | range | enum.Enum):
            into.update(f"{value!r},".encode())
        elif isinstance(value, bytes):
            into = self._contents if len(value) > _MOST_OPTIONS else into
            into.update(b"%d:%d," % (len(value), zlib.crc32(value)))
        elif isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            self._add_container(value, into)
        else:
            try:
                self._add_object(value, into)
            except Exception:  # Any object may refuse to give its state, in a way of its own.
                self.opaque = type(value).__name__

    def _add_text(self, text: str, into: Any) -> None:
        is_content = into is self._contents
        if 0 < len(text) < 1024 and (not is_content or _PATH_AMONG_CONTENTS.fullmatch(text)):
            self.paths.add(text)
            into = self._attributes["paths"] if is_content else into
        into.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def _add_container(self, items: Any, into: Any) -> None:
        if id(items) in self._open_containers:
            return
        if isinstance(items, list) or len(items) > _MOST_OPTIONS:
            into = self._contents
        if isinstance(items, dict):
            members = list(itertools.chain.from_iterable(items.items()))
        else:
            members = sorted(items, key=repr) if isinstance(items, set | frozenset) else list(items)
        into.update(b"[%d" % len(members))
        if set(map(type, members)) <= {int, float}:
            into.update(pickle.dumps(members, protocol=5))
            members.clear()
        self._open_containers.add(id(items))
        for each in members:
            self._add(each, into)
        if type(items).__dictoffset__ != 0:  # It is of a subclass.
            self._add_class(type(items), self._attributes["type"])
            parts = compat.dataset_parts(items, _MOST_MAPPED_BYTES)
            self._add_attributes(vars(items) if parts is None else parts)
        self._open_containers.remove(id(items))

    def _add_attributes(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if type(value) is int and value in self._place and _RANK_NAME.fullmatch(name):
                value = ("place", self._place.index(value))
            self._add(value, self._attributes[name])

    def _add_object(self, value: Any, into: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            as_bytes = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            self._add_array(as_bytes, (str(value.dtype), *value.shape))
        elif hasattr(kind, "__array_interface__"):  # NumPy's arrays, and images
            array = numpy.asarray(value)
            self._add_array(array, (str(array.dtype), *array.shape))
        elif isinstance(value, os.PathLike):
            self._add(os.fsdecode(value), into)
        elif id(value) in self._seen:
            into.update(b"@%d" % self._seen[id(value)][0])
        elif not isinstance(value, _UNRELATED):
            self._seen[id(value)] = len(self._seen), value
            into = self._attributes["type"] if into is self._contents else into
            self._add_class(value if isinstance(value, type) else kind, into)
            self._add_state(value, into)

    def _add_array(self, array: Any, layout: tuple[Any, ...]) -> None:
        self._contents.update(repr(layout).encode())
        address = array.__array_interface__["data"][0]
        if array.dtype.kind in "OT":  # Its bytes are pointers.
            self._add(array.tolist(), self._contents)
        elif array.nbytes > _MOST_MAPPED_BYTES and (mapping := mapped_file(address)):
            self.held_files.add(mapping[0])
            self._add((*mapping, array.strides), self._attributes["mapping"])
        else:
            self._contents.update(b"%d" % zlib.crc32(numpy.ravel(array).view(numpy.uint8).data))

    def _add_class(self, kind: type, into: Any) -> None:
        """Adds a class by its name, and with its members if the program has defined it."""
        into.update(kind.__qualname__.encode())
        for base in [each for each in kind.__mro__ if each not in self._classes]:
            self._classes.add(base)
            if _is_the_programs(sys.modules.get(base.__module__)):
                self._add_attributes({k: v for k, v in vars(base).items() if not _SPECIAL.match(k)})

    def _add_state(self, value: Any, into: Any) -> None:
        kind = type(value)
        is_queue = hasattr(kind, "get_nowait") or hasattr(kind, "recv")
        is_model = isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None
        if is_queue or is_model or isinstance(value, Trainer | threading.Thread):
            self.is_read_once |= is_queue
            self.opaque = kind.__name__
        elif isinstance(value, io.IOBase):
            self._add_file(value, into)
        elif isinstance(value, generators.KINDS):
            into.update(generators.seeded_state(value))
            self.generators.append(value)
        elif isinstance(value, PreTrainedTokenizerBase):  # A call changes its other attributes.
            into.update(repr((os.path.basename(value.name_or_path), len(value))).encode())
        elif isinstance(value, types.FunctionType):
            self._add_function(value, into)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._add((value.__func__, getattr(value, "__self__", None)), into)
        elif isinstance(value, property):
            self._add(value.fget, into)
        elif isinstance(value, types.GeneratorType):
            self.is_read_once = True
            self._add(tuple(gc.get_referents(value)), into)
        elif not isinstance(value, type | types.ModuleType | types.CodeType):
            self.is_read_once |= hasattr(kind, "__next__")
            self._add_members(value, into)

    def _add_members(self, value: Any, into: Any) -> None:
        if (parts := compat.dataset_parts(value, _MOST_MAPPED_BYTES)) is not None:
            self._add_attributes(parts)
        elif is_plain(value):
            # Its own `__getstate__` may leave out what it has opened, or even close it.
            state = object.__getstate__(value)
            for each in state if isinstance(state, tuple) else [state]:  # Slots come second.
                self._add_attributes(each or {})  # type: ignore[arg-type]
        else:
            reduced = value.__reduce_ex__(4)
            self._add(reduced if isinstance(reduced, str) else reduced[1:3], into)

    def _add_file(self, file: Any, into: Any) -> None:
        name = getattr(file, "name", None)
        self.has_open_file |= not file.closed and file.readable()
        if isinstance(file, io.StringIO | io.BytesIO):
            self._add([file.getvalue(), file.tell()], into)
        elif file.closed or not file.readable():
            return
        elif isinstance(name, str) and os.path.isfile(name):
            self.held_files.add(name)
            self._add((name, file.tell()), into)
        else:
            self.opaque = type(file).__name__

    def _add_function(self, function: types.FunctionType, into: Any) -> None:
        code = function.__code__
        self._add((function.__qualname__, function.__defaults__, function.__kwdefaults__), into)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        used = {name: each for name, cell in cells for each in gc.get_referents(cell)}
        if not is_installed(code.co_filename):
            codes = list(_with_inner_code(code))
            names = tuple(name for each in codes for name in each.co_names)
            into.update(repr((names, [each.co_code for each in codes])).encode())
            for constant in itertools.chain.from_iterable(each.co_consts for each in codes):
                self._add(constant, into)
            used |= _selected(function.__globals__, names)
            for module in [each for each in used.values() if isinstance(each, types.ModuleType)]:
                if _is_the_programs(module):
                    self._add_attributes(_selected(vars(module), names))
        self._add_attributes(used)
