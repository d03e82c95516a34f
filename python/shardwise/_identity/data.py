"""Decides whether a training has the data that a snapshot was trained on.

If all samples could be hashed, they decide. Otherwise the data is the same only if the same objects
make it from the same files, and the samples that could be hashed agree.
"""

import dataclasses
import enum
import functools
import json
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from . import generators
from .files import FileHashes, NamedFiles, watched
from .objects import Fingerprint
from .samples import SampleHashes, has_samples, hash_samples, is_stream


class Likeness(enum.IntEnum):
    """How like a snapshot's data a training's is. That of all ranks is the least of any."""

    OTHER = 0
    # The objects differ, in a way that may or may not change the samples.
    UNKNOWN = 1
    # The objects are the same, but what they read from may have changed.
    SAME_OBJECTS = 2
    SAME = 3


class Verdict(NamedTuple):
    likeness: Likeness
    # A clause that says why the data is not known to be the same.
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class _Record:
    """What a snapshot stores about one rank's data."""

    samples: SampleHashes
    files: FileHashes
    contents: str
    attributes: dict[str, str]


def _parsed(text: str) -> list[_Record]:
    return [
        _Record(SampleHashes(*samples), FileHashes(*files), *rest)
        for samples, files, *rest in json.loads(text)
    ]


def _is_common(records: list[_Record]) -> bool:
    """Whether all ranks have the same data set, and not a part each."""
    first = records[0]
    return all(
        (each.contents, each.samples.first) == (first.contents, first.samples.first)
        for each in records
    )


def _total_of(records: list[_Record]) -> int | None:
    totals = [each.samples.total for each in records]
    return None if None in totals else sum(filter(None, totals))


class TrainingData:
    """A rank's training data, before any of it has been taken. Its methods are collective."""

    def __init__(self, data: Any, args: Any) -> None:
        self._rank, self._ranks, self._device = args.process_index, args.world_size, args.device
        self._objects = objects = Fingerprint(data, (self._rank, self._ranks))
        self._files = NamedFiles(objects.paths, objects.held_files, args.output_dir or ".")
        # An open file gives samples only once to a stream, while any other data set seeks in it.
        is_read_once = objects.is_read_once or (objects.has_open_file and is_stream(data))
        self._readable = None if is_read_once else data

    @functools.cached_property
    def _records(self) -> list[_Record]:
        with generators.restored(self._objects.generators), watched() as accesses:
            samples = hash_samples(self._readable, self._device)
        files = self._files.hashes_after(accesses)
        if kind := self._objects.opaque:
            files = dataclasses.replace(files, uncovered=f"an object of type {kind}")
        own = _Record(samples, files, self._objects.contents, self._objects.attributes)
        return list(gather_object([own]))

    def record(self) -> str:
        """Returns the text that a snapshot stores, for `compare`."""
        return json.dumps([dataclasses.astuple(each) for each in self._records])

    def uncovered(self) -> str | None:
        """Returns what the data comes from that no other job will be able to check, if anything."""
        partial = [each for each in self._records if each.samples.total is None]
        return next(filter(None, (each.files.uncovered for each in partial)), None)

    def compare(self, record: str) -> Verdict:
        saved = _parsed(record)
        counterpart = saved[self._rank % len(saved)]
        if len(saved) == self._ranks or (_is_common(saved) and _is_common(self._records)):
            own = self._compare_samples(counterpart) or self._compare_sources(counterpart)
        elif _total_of(saved) is not None and _total_of(saved) == _total_of(self._records):
            own = Verdict(Likeness.SAME)
        else:
            own = self._compare_sources(counterpart)
            if own.likeness < Likeness.SAME_OBJECTS:
                own = Verdict(Likeness.UNKNOWN, f"its data was split among {len(saved)} ranks")
        verdicts: list[Verdict] = gather_object([own])
        return min(verdicts)

    def _compare_samples(self, saved: _Record) -> Verdict | None:
        """Returns None if the samples agree, but are not all."""
        if self._readable is None:
            return None
        with generators.restored(self._objects.generators):
            if not has_samples(self._readable, saved.samples, self._device):
                return Verdict(Likeness.OTHER, "it was trained on other samples")
        return None if saved.samples.total is None else Verdict(Likeness.SAME)

    def _compare_sources(self, saved: _Record) -> Verdict:
        if saved.contents != self._objects.contents:
            return Verdict(Likeness.OTHER, "its data set had other contents")
        attributes = saved.attributes.items() ^ self._objects.attributes.items()
        if names := sorted({name for name, _ in attributes}):
            return Verdict(Likeness.UNKNOWN, f"its data set differed in {', '.join(names[:5])}")
        files = self._files.hashes(saved.files.used, saved.files.written)
        if files.of_used != saved.files.of_used:
            return Verdict(Likeness.OTHER, "the files of its data set have changed")
        if files.of_rest != saved.files.of_rest:
            return Verdict(Likeness.SAME_OBJECTS, "a file that its data set names has been touched")
        if source := saved.files.uncovered:
            return Verdict(Likeness.SAME_OBJECTS, f"its data set reads from {source}")
        return Verdict(Likeness.SAME)
