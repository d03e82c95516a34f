"""Hashes as many of a data set's samples as can be read in a moment.

They are read twice, with the global generators seeded alike. A *field* of the samples that comes
out differently has randomness of its own, and cannot be compared. Reading takes nothing from the
data that the training then gets.
"""

import collections
import copy
import dataclasses
import hashlib
import itertools
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset
from transformers import set_seed

from ..torch._generators import generator_states, set_generator_states
from .objects import Fingerprint, is_plain

# The first reading stops after this long, and every later one after as many samples.
_READING_SECONDS = 0.5

# A hash for each field, or None for one that cannot be compared.
Fields = dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class SampleHashes:
    """The hashes of a data set's first `count` samples. If it ended, `count` is one more."""

    count: int = 0
    fields: Fields = dataclasses.field(default_factory=dict)
    # Those of the first sample alone, which show whether two ranks have the same data set.
    first: Fields = dataclasses.field(default_factory=dict)
    # The sum of the samples' hashes, if these are all samples and all fields can be compared.
    total: int | None = None


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not isinstance(data, Sized)


def _scratch_copy(value: Any) -> Any:
    """Copies the attributes that reading would change in a data set, and shares its samples."""
    if isinstance(value, list) and value and isinstance(value[0], Dataset):
        return list(map(_scratch_copy, value))
    if isinstance(value, list | dict | collections.deque):
        return copy.copy(value)
    kind = type(value)
    is_data_set = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    can_copy = is_plain(value) and hasattr(value, "__dict__") and not getattr(kind, "__slots__", ())
    # A copy with a destructor would close what it shares with the original.
    if not (is_data_set and can_copy) or hasattr(kind, "__del__"):
        return value
    scratch = object.__new__(kind)
    vars(scratch).update({name: _scratch_copy(each) for name, each in vars(value).items()})
    return scratch


def _samples_of(data: Any) -> Iterator[Any]:
    """Yields the samples. With a length, any number of them lie all over the data set."""
    data = _scratch_copy(data)
    if is_stream(data):
        yield from data
        return
    length = len(data)
    strides = itertools.count(round(0.618 * length))  # The golden ratio spreads most evenly.
    stride = next(each for each in strides if math.gcd(each, length) == 1)
    yield from (data[turn * stride % length] for turn in range(length))


def _hash_of(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _fields_of(sample: Any) -> Fields:
    items: Iterable[tuple[Any, Any]] = enumerate(sample if isinstance(sample, tuple) else [sample])
    fields: Fields = {}
    for name, value in sample.items() if isinstance(sample, Mapping) else items:
        found = Fingerprint(value)
        is_hidden = found.opaque or any(map(os.path.isfile, found.paths))
        fields[str(name)] = None if is_hidden else _hash_of((found.contents, found.attributes))
    return fields


def _read(data: Any, most: int, device: torch.device, seconds: float = math.inf) -> SampleHashes:
    samples: list[Fields] = []
    before, deadline = generator_states(device), time.monotonic() + seconds
    set_seed(0)
    try:
        for sample in itertools.islice(_samples_of(data), most):
            samples.append(_fields_of(sample))
            if time.monotonic() > deadline:
                most = len(samples)
                break
    # A loader of the program's own may index the data in another way, or need its workers. If the
    # data is at fault, the training will raise the error.
    except Exception:
        return SampleHashes()
    finally:
        set_generator_states(before, device)
    columns = {name: [each.get(name, "") for each in samples] for name in set().union(*samples)}
    fields = {name: None if None in each else _hash_of(each) for name, each in columns.items()}
    if len(samples) == most:
        return SampleHashes(most, fields, samples[0] if samples else {})
    total = sum(int(_hash_of(sorted(each.items())), 16) for each in samples)
    return SampleHashes(len(samples) + 1, fields, samples[0] if samples else {}, total)


def hash_samples(data: Any, device: torch.device) -> SampleHashes:
    once = _read(data, sys.maxsize, device, _READING_SECONDS)
    again = _read(data, once.count, device).fields
    fields = {name: each if again.get(name) == each else None for name, each in once.fields.items()}
    first = {name: each for name, each in once.first.items() if fields[name]}
    is_whole = fields and all(fields.values())
    return SampleHashes(once.count, fields, first, once.total if is_whole else None)


def has_samples(data: Any, saved: SampleHashes, device: torch.device) -> bool:
    """Whether the data has the samples that were hashed, as far as they can be compared."""
    if not any(saved.fields.values()):
        return True
    own = _read(data, saved.count, device).fields
    return own.keys() == saved.fields.keys() and all(
        each in (None, own[name]) for name, each in saved.fields.items()
    )
