"""Hashes as many of a data set's samples as can be read in a moment.

They are read twice, with the global generators seeded alike. A *field* of the samples that comes
out differently has randomness of its own, and cannot be compared.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import IterableDataset

from .hashing import hash_of
from .objects import Fingerprint
from .reader import Reading, read

# The first reading stops at either limit. A later one takes as many samples, and has time to spare.
_READING_SECONDS = 0.4
_MOST_SAMPLES = 100_000
_REREADING_SECONDS = 10.0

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


def _samples_of(data: Any) -> Iterable[Any]:
    """Returns the samples. With a length, any number of them lie all over the data set."""
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        return iter(data)
    indexed: Any = data
    length = len(data)
    strides = itertools.count(round(0.618 * length))  # The golden ratio spreads most evenly.
    stride = next(each for each in strides if math.gcd(each, length) == 1)
    return (indexed[turn * stride % length] for turn in range(length))


def _fields_of(sample: Any) -> Fields:
    items: Iterable[tuple[Any, Any]] = enumerate(sample if isinstance(sample, tuple) else [sample])
    fields: Fields = {}
    for name, value in sample.items() if isinstance(sample, Mapping) else items:
        found = Fingerprint(value, is_sample=True)
        is_hidden = found.opaque or any(map(os.path.isfile, found.paths))
        fields[str(name)] = None if is_hidden else hash_of((found.contents, found.attributes))
    return fields


def _hashed(data: Any) -> Iterator[Fields]:
    return map(_fields_of, _samples_of(data))


def _columns_of(samples: list[Fields]) -> Fields:
    columns = {name: [each.get(name, "") for each in samples] for name in set().union(*samples)}
    return {name: None if None in each else hash_of(each) for name, each in columns.items()}


def _read_again(data: Any, count: int) -> Fields | None:
    """Returns None if it fails. A loader of the program's own may index the data in another way."""
    again = read(functools.partial(_hashed, data), count, _REREADING_SECONDS)
    return _columns_of(again.values) if again.has_ended or len(again.values) == count else None


def hash_samples(data: Any) -> tuple[SampleHashes, Reading]:
    reading = read(functools.partial(_hashed, data), _MOST_SAMPLES, _READING_SECONDS)
    if not (samples := reading.values):
        return SampleHashes(), reading
    count = len(samples) + reading.has_ended
    again = _read_again(data, count) or {}
    fields = {k: each if again.get(k) == each else None for k, each in _columns_of(samples).items()}
    first = {name: each for name, each in samples[0].items() if fields[name]}
    total = sum(int(hash_of(sorted(each.items())), 16) for each in samples)
    is_whole = reading.has_ended and fields and all(fields.values())
    return SampleHashes(count, fields, first, total if is_whole else None), reading


def has_samples(data: Any, saved: SampleHashes) -> bool | None:
    """Whether the data has the samples that were hashed, or None if none can be compared."""
    if not any(saved.fields.values()) or (own := _read_again(data, saved.count)) is None:
        return None
    return own.keys() == saved.fields.keys() and all(
        each in (None, own[name]) for name, each in saved.fields.items()
    )


def read_first(data: Any) -> Reading:
    """Reads one sample, with time to spare."""
    return read(functools.partial(_hashed, data), 1, _REREADING_SECONDS)
