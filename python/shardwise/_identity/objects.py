"""Hashes a data set or a sample as the objects that it is made of, without reading from it.

The walk follows attributes, closures, and the globals that the program's own code uses. What it
finds in lists and arrays are the *contents*: if they differ, the data does. Anything else is a mere
*attribute*, which may be a seed or just the time of day. Both are hashed by the attribute's name.
"""

import argparse
import collections
import copyreg
import enum
import functools
import gc
import hashlib
import io
import itertools
import logging
import marshal
import os
import re
import threading
import types
import weakref
import zlib
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy
import torch
from accelerate import Accelerator, PartialState
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments

from ..torch._huggingface import compat
from . import generators, program
from .files import MOST_FILES, MappedFiles

# Past this many bytes in all, an array or a table that is mapped from a file counts as that file.
_MOST_HASHED_BYTES = 256 << 20
# A dictionary, a tuple, a list of texts or a string of bytes that is longer holds contents.
_MOST_OPTIONS = 100
_CHUNK = 512
# Among the contents, most texts are samples. A path there has a slash and no space, or a suffix.
_PATH_AMONG_CONTENTS = re.compile(r"[^\s/]*/\S*|.*\.\w{1,8}")
_RANK_NAME = re.compile(r"(.*_)?(rank|ranks|world|world_size|replicas|processes|process_index)")
_OPTIONS = (argparse.Namespace, types.SimpleNamespace, TrainingArguments)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_UNRELATED = (logging.Logger, weakref.ref, Accelerator, PartialState, *_LOCKS)
# A call changes a tokenizer's other attributes.
_TOKENIZER_SETTINGS = (
    *("model_max_length", "padding_side", "truncation_side", "chat_template"),
    "special_tokens_map",
)


class _Slot(NamedTuple):
    """The hash that a value goes into."""

    name: str
    is_content: bool = False


class Fingerprint:
    """The hashes of a value, and what it refers to that no hash of its objects can cover.

    `place` is this process's rank and the number of ranks. An attribute that holds one of them is
    hashed by its role, so that a data set which splits itself is the same on any ranks. Except in a
    sample, an attribute of the program's own objects is left out if no code uses its name, no
    code passes its object on, and no library holds it as options.
    """

    def __init__(self, value: Any, place: tuple[int, ...] = (), *, is_sample: bool = False) -> None:
        # Texts that may be paths or addresses, and the files that are open or mapped.
        self.paths: set[str] = set()
        self.held_files: set[str] = set()
        # A description of an object that hides its state, such as a connection.
        self.opaque: str | None = None
        # Whether there is a queue among those, and whether there is a model, a Trainer or a thread.
        self.holds_queue = self.holds_worker = False
        self.has_unseeded_generator = False
        self._place, self._is_sample = place, is_sample
        self._hashes: dict[_Slot, Any] = collections.defaultdict(hashlib.sha256)
        self._room, self._arrays = _MOST_HASHED_BYTES, 0
        self._open_containers: set[int] = set()
        self._classes: set[type] = set()
        # Each object's number, by its id. The object is kept, so that no other gets that id.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._used_names = set(program.SAMPLING_METHODS)
        self._passed_on: set[str] = set()
        # Attributes that have been passed over, each with the names by which code has its object.
        self._unused: list[tuple[str, Any, tuple[str, ...]]] = []
        self._add(value, _Slot("itself"))
        self._add_those_used()
        self._seen.clear()
        self.contents, self.attributes = self._digests(True), self._digests(False)

    def _digests(self, is_content: bool) -> dict[str, str]:
        hashes = self._hashes.items()
        return {k.name: each.hexdigest()[:16] for k, each in hashes if k.is_content == is_content}

    def _write(self, slot: _Slot, *values: Any) -> None:
        self._hashes[slot].update(repr(values).encode())

    def _add(self, value: Any, slot: _Slot) -> None:
        if isinstance(value, str):
            is_path = len(value) < 1024 and (
                not slot.is_content or _PATH_AMONG_CONTENTS.fullmatch(value)
            )
            if is_path:
                self.paths.add(value)
            self._write(_Slot(slot.name) if is_path else slot, value)
        elif value is None or isinstance(value, int | float | range | enum.Enum):
            self._write(slot, value)
        elif isinstance(value, bytes):
            self._room -= len(value)
            self._write(_Slot(slot.name, len(value) > _MOST_OPTIONS), zlib.crc32(value))
        elif isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            if id(value) not in self._open_containers:
                self._open_containers.add(id(value))
                self._add_container(value, slot)
                self._open_containers.remove(id(value))
        else:
            try:
                self._add_object(value, slot)
            except Exception:  # Any object may refuse to give its state, in a way of its own.
                self._note_opaque(value, slot)

    def _note_opaque(self, value: Any, slot: _Slot) -> None:
        self.opaque = f"the {type(value).__name__} in {slot.name}"

    # Containers and arrays.

    def _add_container(self, items: Any, slot: _Slot) -> None:
        if isinstance(items, dict):
            members = list(itertools.chain.from_iterable(items.items()))
        else:
            members = sorted(items, key=repr) if isinstance(items, set | frozenset) else list(items)
        is_list = isinstance(items, list) and not all(isinstance(each, str) for each in items)
        if is_list or len(items) > _MOST_OPTIONS:
            slot = _Slot(slot.name, is_content=True)
        self._write(slot, len(members))
        if len(members) > _MOST_OPTIONS or set(map(type, members)) <= {int, float}:
            for start in range(0, len(members), _CHUNK):
                self._add_chunk(members[start : start + _CHUNK], slot)
        else:
            for each in members:
                self._add(each, slot)
        if type(items).__dictoffset__ != 0:  # It is of a subclass.
            self._add_class(type(items), _Slot(slot.name))
            parts = compat.dataset_parts(items, self._room)
            self._add_attributes(vars(items) if parts is None else parts)

    def _add_chunk(self, members: list[Any], slot: _Slot) -> None:
        """Hashes plain data in one call, unless its first member has an array or a new path."""
        paths, arrays = len(self.paths), self._arrays
        self._add(members[0], slot)
        if self._arrays == arrays and (len(self.paths) == paths or paths > MOST_FILES):
            try:  # Later versions of the format depend on which objects are shared.
                return self._write(slot, zlib.crc32(marshal.dumps(members, 2)))
            except ValueError:
                pass
        for each in members[1:]:
            self._add(each, slot)

    @functools.cached_property
    def _mapped_files(self) -> MappedFiles:
        return MappedFiles()

    def _add_array(self, array: Any, layout: tuple[Any, ...], name: str) -> None:
        slot = _Slot(name, is_content=True)
        self._arrays += 1
        self._room -= array.nbytes
        address = array.__array_interface__["data"][0]
        if array.dtype.kind in "OT":  # Its bytes are pointers.
            self._add(array.tolist(), slot)
        elif self._room < 0 and (mapping := self._mapped_files.at(address)):
            self.held_files.add(mapping[0])
            self._add((*mapping, *array.strides, *layout), _Slot(name))
        else:
            self._write(slot, layout, zlib.crc32(numpy.ravel(array).view(numpy.uint8).data))

    # Objects.

    def _add_object(self, value: Any, slot: _Slot) -> None:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            as_bytes = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            self._add_array(as_bytes, (str(value.dtype), *value.shape), slot.name)
        elif hasattr(kind, "__array_interface__"):  # NumPy's arrays, and images
            array = numpy.asarray(value)
            self._add_array(array, (array.dtype.str, *array.shape), slot.name)
        elif isinstance(value, os.PathLike):
            self._add(os.fsdecode(value), slot)
        elif id(value) in self._seen:
            self._write(_Slot(slot.name), self._seen[id(value)][0])
        elif not isinstance(value, _UNRELATED):
            self._seen[id(value)] = len(self._seen), value
            self._add_class(value if isinstance(value, type) else kind, _Slot(slot.name))
            self._add_state(value, _Slot(slot.name))

    def _add_state(self, value: Any, slot: _Slot) -> None:
        is_queue = hasattr(type(value), "get_nowait") or hasattr(type(value), "recv")
        is_model = isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None
        is_worker = is_model or isinstance(value, Trainer | threading.Thread)
        self.holds_queue |= is_queue
        self.holds_worker |= is_worker
        if is_queue or is_worker:
            self._note_opaque(value, slot)
        elif isinstance(value, io.IOBase):
            self._add_file(value, slot)
        elif isinstance(value, generators.KINDS):
            self._add_generator(value, slot)
        elif isinstance(value, PreTrainedTokenizerBase):
            settings = [getattr(value, name, None) for name in _TOKENIZER_SETTINGS]
            self._write(slot, os.path.basename(value.name_or_path), len(value), settings)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, slot)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._add((value.__func__, getattr(value, "__self__", None)), slot)
        elif isinstance(value, property):
            self._add(value.fget, slot)
        elif isinstance(value, types.GeneratorType):
            self._add(tuple(gc.get_referents(value)), slot)
        elif not isinstance(value, type | types.ModuleType | types.CodeType):
            self._add_members(value, slot)

    def _add_members(self, value: Any, slot: _Slot) -> None:
        kind: Any = type(value)
        has_attributes = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
        if (parts := compat.dataset_parts(value, self._room)) is not None:
            self._add_attributes(parts)
        elif isinstance(value, _OPTIONS) or (kind.__new__ is object.__new__ and has_attributes):
            # An object in a container may be a sample, whose attributes only a collator uses.
            may_be_sample = self._open_containers and not program.makes_samples(kind)
            is_lazy = (
                isinstance(value, _OPTIONS) or program.owns_class(kind)
            ) and not may_be_sample
            owners = (slot.name,) if isinstance(value, _OPTIONS) else (slot.name, "self")
            # Its own `__getstate__` may leave out what it has opened, or even close it.
            state: Any = object.__getstate__(value)
            for each in state if isinstance(state, tuple) else [state]:  # Slots come second.
                self._note_library_uses(each or {}, program.names_in_library(kind))
                self._add_attributes(each or {}, owners if is_lazy and not self._is_sample else ())
        else:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            self._add(reduced if isinstance(reduced, str) else reduced[1:3], slot)
            if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # As by `lru_cache`
                self._add(wrapped, slot)

    def _note_library_uses(self, held: Mapping[str, Any], names: Set[str]) -> None:
        """Notes what a library's code, which has these names, may read of the values it holds.

        That is any of a program's options, and of its data sets and functions what the code names.
        """
        for name in held.keys() & names:
            kind = type(held[name])
            if not program.makes_samples(kind) and not callable(held[name]):
                if issubclass(kind, _OPTIONS) or program.owns_class(kind):
                    self._passed_on.add(name)
            elif program.owns_class(kind):
                self._used_names |= names - {*program.REFLECTION}

    def _is_used(self, name: str, owners: tuple[str, ...]) -> bool:
        is_named = not self._used_names.isdisjoint((name, *program.REFLECTION))
        return is_named or not owners or not self._passed_on.isdisjoint(owners)

    def _add_attributes(self, attributes: Mapping[str, Any], owners: tuple[str, ...] = ()) -> None:
        """With `owners`, which are the names of their object, adds only those that are used."""
        for name, value in attributes.items():
            if not self._is_used(name, owners):
                self._unused.append((name, value, owners))
            elif type(value) is int and value in self._place and _RANK_NAME.fullmatch(name):
                self._write(_Slot(name), "place", self._place.index(value))
            else:
                self._add(value, _Slot(name))

    def _add_those_used(self) -> None:
        """Adds the attributes whose use has turned up in code since they were passed over."""
        while any(self._is_used(name, owners) for name, _, owners in self._unused):
            waiting, self._unused = self._unused, []
            for name, value, owners in waiting:
                self._add_attributes({name: value}, owners)

    def _add_generator(self, generator: Any, slot: _Slot) -> None:
        if generator in generators.GLOBAL:
            return
        if generators.is_unseeded(generator):
            self.has_unseeded_generator = True
        else:
            self._write(slot, zlib.crc32(generators.state_of(generator)))

    def _add_file(self, file: Any, slot: _Slot) -> None:
        name = getattr(file, "name", None)
        if file.closed or not file.readable():
            return
        if isinstance(file, io.StringIO | io.BytesIO):
            self._add([file.getvalue(), file.tell()], slot)
        elif isinstance(name, str) and os.path.isfile(name):
            self.held_files.add(name)
            self._add((name, file.tell()), slot)
        else:
            self._note_opaque(file, slot)

    # Code.

    def _add_class(self, kind: type, slot: _Slot) -> None:
        self._write(slot, kind.__qualname__)
        if kind not in self._classes and not self._is_sample:
            self._classes.add(kind)
            # A library's methods may call any that the program has overridden.
            owners = (slot.name, "self") if program.owns_class(kind) else ()
            self._add_attributes(program.members_of(kind), owners)

    def _add_function(self, function: types.FunctionType, slot: _Slot) -> None:
        self._add((function.__qualname__, function.__defaults__, function.__kwdefaults__), slot)
        code = program.code_of(function)
        self._used_names.update(code.names)
        self._passed_on |= code.passed_on
        self._write(slot, code.instructions, code.names)
        for constant in code.constants:
            self._add(constant, slot)
        self.paths.update(code.ingredients_of_paths())
        if not program.owns_file(function.__code__.co_filename):
            self._note_library_uses(code.variables[0], program.names_in(function))
        for variables in code.variables:
            self._add_attributes(variables)
