"""Hashes a data set, so that a snapshot is resumed only on the data that it was trained on.

Each rank reads its *share* before the first step: of a data set with a length every W-th sample,
and of a stream the samples that the training will take. It reads them twice, with the global
generators seeded alike. A *field* of the samples that comes out differently has randomness of its
own, and cannot be compared. Reading takes nothing from the data that the training then gets.
"""

import collections
import copy
import dataclasses
import hashlib
import itertools
import math
import random
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, IterableDataset
from transformers import set_seed

from .torch._generators import generator_states, set_generator_states

# A rank stops its first reading after this long.
_READING_SECONDS = 5.0
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)


class _ReadOnceError(Exception):
    """A sample that is read from this data set is gone."""


@dataclasses.dataclass(frozen=True)
class Digest:
    """The hashes of the first `count` samples of a rank's share, by field.

    A field that cannot be compared has None. If the data ended, `count` is one past its end.
    """

    rank: int
    ranks: int
    count: int
    fields: dict[str, str | None]

    @property
    def is_comparable(self) -> bool:
        return any(self.fields.values())


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not isinstance(data, Sized)


def _scratch_copy(value: Any, generators: dict[int, Any]) -> Any:
    """Copies what reading would change in a data set, and shares its samples.

    All copies that are made with one `generators` share a copy of each random generator.
    """
    if isinstance(value, Iterator) or any(hasattr(type(value), n) for n in ("get_nowait", "recv")):
        raise _ReadOnceError
    if isinstance(value, _GENERATORS):
        return generators.setdefault(id(value), copy.deepcopy(value))
    if isinstance(value, list) and value and isinstance(value[0], Dataset | Iterator):
        return [_scratch_copy(each, generators) for each in value]
    if isinstance(value, list | dict | collections.deque):
        return copy.copy(value)
    # A copy with a destructor would close what it shares with the original.
    if not isinstance(value, Dataset) or hasattr(type(value), "__del__"):
        return value
    scratch = object.__new__(type(value))
    for name, member in vars(value).items():
        # An open file gives samples only once to a stream, while any other data set seeks in it.
        is_shared = hasattr(type(member), "seek") and not _is_stream(value)
        vars(scratch)[name] = member if is_shared else _scratch_copy(member, generators)
    return scratch


def _share(data: Any, rank: int, ranks: int, generators: dict[int, Any]) -> Iterator[Any]:
    """Yields a rank's samples. With a length, any number of them lie all over the data set."""
    data = _scratch_copy(data, generators)
    if _is_stream(data):
        yield from data
        return
    length = len(data)
    strides = itertools.count(round(0.618 * length))  # The golden ratio spreads most evenly.
    stride = next(each for each in strides if math.gcd(each, length) == 1)
    yield from (data[turn * stride % length] for turn in range(rank, length, ranks))


def _content(value: Any) -> Any:
    """Returns the numbers and texts in a value, without objects whose text has an address."""
    if isinstance(value, Mapping):
        return {str(key): _content(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        return _content(vars(value))
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) <= {int, float} else list(map(_content, value))
    if isinstance(value, torch.Tensor):
        as_bytes = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return list(value.shape), zlib.crc32(as_bytes.numpy().data)
    if hasattr(value, "__array_interface__"):  # NumPy's arrays, and images
        array = numpy.asarray(value)
        if array.dtype == object:
            return _content(array.tolist())
        return list(array.shape), zlib.crc32(array.tobytes())
    return value if isinstance(value, str | bytes | int | float) else None


def _fields(sample: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(sample, Mapping):
        return sample.items()
    return enumerate(sample if isinstance(sample, tuple) else [sample])


def _read(
    samples: Iterable[Any], most: int, device: torch.device, seconds: float = math.inf
) -> tuple[int, dict[str, str]]:
    """Hashes up to `most` samples. Returns a count as `Digest` has it, and each field's hash."""
    hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
    before, deadline, count = generator_states(device), time.monotonic() + seconds, 0
    set_seed(0)
    try:
        for count, sample in enumerate(itertools.islice(samples, most), 1):
            for name, value in _fields(sample):
                hashes[str(name)].update(repr((count, _content(value))).encode())
            if time.monotonic() > deadline:
                most = count
                break
    # A loader of the program's own may index the data in another way, or need its workers. If the
    # data is at fault, the training will raise the error.
    except Exception:
        return 0, {}
    finally:
        set_generator_states(before, device)
    return min(count + 1, most), {name: each.hexdigest()[:16] for name, each in hashes.items()}


def digest_of(data: Any, rank: int, ranks: int, most: int, device: torch.device) -> Digest:
    """Reads up to `most` samples of a rank's share."""
    generators: dict[int, Any] = {}
    count, once = _read(_share(data, rank, ranks, generators), most, device, _READING_SECONDS)
    _, again = _read(_share(data, rank, ranks, generators), count, device)
    fields = {name: each if again.get(name) == each else None for name, each in once.items()}
    return Digest(rank, ranks, count, fields)


def matches(data: Any, saved: Digest, device: torch.device) -> bool:
    """Whether the data has the samples that were hashed, as far as they can be compared."""
    if not saved.is_comparable:
        return True
    _, own = _read(_share(data, saved.rank, saved.ranks, {}), saved.count, device)
    return all(each in (None, own.get(name)) for name, each in saved.fields.items())
