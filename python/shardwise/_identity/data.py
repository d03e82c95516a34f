"""Hashes the lists, arrays and tables that a data set holds.

No sample is taken from it, because that may be slow or random, and may change the data set. A
single number or text among its attributes is left out, since it may be a rank or the time.
"""

import dataclasses
import itertools
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from transformers.trainer_utils import has_length

from ..torch._huggingface import compat

# These keep a restart quick. They limit the rows of a list or a table, the values in all of those
# rows, and the runs in which an array is read, since it may be on a disk.
_MOST_ROWS = 256
_MOST_VALUES = 1 << 18
_MOST_RUNS = 64
# How deeply data sets and containers may be nested. The limit also ends a cycle.
_MOST_DEPTH = 8


def _spread(length: int, most: int) -> list[int]:
    """Returns up to `most` evenly spaced indices."""
    count = min(length, most)
    return [length * each // count for each in range(count)]


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_nested)
    return isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc"


def _runs_of(array: Any, room: int) -> Iterator[bytes]:
    """Yields the bytes of about `room` of an array's values."""
    is_tensor = isinstance(array, torch.Tensor)
    if is_tensor and not array.is_contiguous():  # A copy of a sliding window would be huge.
        array = array[:: len(array) // _MOST_ROWS + 1]
    values = array.detach().reshape(-1) if is_tensor else array.flat
    runs = _MOST_RUNS if len(values) > room >= _MOST_RUNS**2 else 1
    for start in _spread(len(values), runs):
        run = values[start : start + room // runs]
        if is_tensor:  # NumPy lacks some of PyTorch's types.
            run = torch.empty(len(run), dtype=run.dtype, device="cpu").copy_(run)
            run = run.view(torch.uint8).numpy()
        yield run.tobytes()


def _values_in(rows: Any, room: int, depth: int) -> Iterator[Any]:
    """Yields about `room` of the numbers and texts in some rows, or in a part of a row."""
    if isinstance(rows, str | os.PathLike):
        # A file may have been copied to another folder, as to a machine's own disk.
        yield os.path.basename(rows) if os.path.isabs(rows) or " " not in str(rows) else str(rows)
    elif isinstance(rows, int | float | bytes | range | numpy.generic):
        yield rows
    elif _is_array(rows):
        yield tuple(rows.shape)
        yield from _runs_of(rows, room)
    elif isinstance(rows, dict):
        yield from _values_in(list(_members_of(rows)), room, depth)
    elif not isinstance(rows, list | tuple | numpy.ndarray):
        yield from _held_by(rows, room, depth)
    elif depth < _MOST_DEPTH:
        yield from _values_in_list(_as_list(rows), room, depth + 1)


def _as_list(rows: Any) -> list[Any]:
    """Returns a plain list, since a subclass may make its samples in methods of its own."""
    if isinstance(rows, list):
        return list.copy(rows)
    if isinstance(rows, numpy.ndarray):
        return list(rows.flat[:: rows.size // _MOST_ROWS + 1])
    return list(rows)


def _values_in_list(rows: list[Any], room: int, depth: int) -> Iterator[Any]:
    yield len(rows)
    numbers = rows[:: len(rows) // (room + 1) + 1]
    if {*map(type, numbers)} <= {int, float}:  # One by one, tokens would take long.
        yield numbers
        return
    places = _spread(len(rows), min(_MOST_ROWS, room))
    for place in places:
        yield from _values_in(rows[place], room // len(places), depth)


def _members_of(value: Any) -> Iterator[Any]:
    """Yields a dictionary's first values, or an object's attributes."""
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return itertools.islice(dict.values(members), _MOST_ROWS)


def _held_by(data: Any, room: int, depth: int) -> Iterator[Any]:
    """Yields values from each list, array and table in a data set, and in those that it wraps."""
    if room == 0:
        return
    if isinstance(data, list | tuple | numpy.ndarray) or _is_array(data):
        yield from _values_in(data, room, depth)
    elif compat.is_table(data):
        table = data.with_format("arrow")[_spread(len(data), _MOST_ROWS)]
        # The order of the columns may follow from that of a set.
        columns = [table[name].to_numpy() for name in sorted(table.column_names)]
        yield len(data)
        yield from _values_in(columns, room, depth)
    elif _is_frame(data):
        rows = data.iloc[_spread(len(data), _MOST_ROWS)].to_numpy().tolist()
        yield from _values_in(rows, room, depth)
    elif depth < _MOST_DEPTH and _may_hold_rows(data):
        shares = min(len(data), _MOST_ROWS) if isinstance(data, dict) else 1
        for member in _members_of(data):
            yield from _held_by(member, room // shares, depth + 1)


def _is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _may_hold_rows(value: Any) -> bool:
    # The attributes of a stream of Datasets change as it is read.
    if isinstance(value, type) or compat.is_table_stream(value):
        return False
    is_data = any(hasattr(type(value), name) for name in ("__getitem__", "__iter__"))
    return is_data or dataclasses.is_dataclass(value)


def _checksum_of(data: Any) -> int:
    checksum = 0
    for value in _held_by(data, _MOST_VALUES, 0):
        checksum = zlib.crc32(value if type(value) is bytes else repr(value).encode(), checksum)
    return checksum


def hash_batch(batch: Any) -> int:
    """Returns a checksum of a batch. The order of its keys may follow from that of a set."""
    is_named = isinstance(batch, Mapping)
    return _checksum_of([batch[key] for key in sorted(batch, key=str)] if is_named else batch)


def hash_data(data: Any) -> dict[str, int]:
    """Returns a data set's length, and a checksum of its rows or of each attribute that has any."""
    is_rows = isinstance(data, list | tuple | dict) or compat.is_table(data) or _is_frame(data)
    parts = {"rows": data}
    if not is_rows and _may_hold_rows(data) and getattr(data, "__dict__", None):
        parts = {name: each for name, each in vars(data).items() if each is not data}
    checksums = {name: checksum for name, each in parts.items() if (checksum := _checksum_of(each))}
    return checksums | {"length": len(data) if has_length(data) else -1}
