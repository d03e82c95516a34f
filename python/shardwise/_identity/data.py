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

from .files import FileHashes, NamedFiles
from .hashing import differing
from .objects import Fingerprint
from .reader import Reading
from .samples import SampleHashes, has_samples, hash_samples, read_first


class Likeness(enum.IntEnum):
    """How like a snapshot's data a training's is. That of all ranks is the least of any."""

    OTHER = enum.auto()
    # The objects are the same, and their files are not: they have been replaced, or have grown.
    OTHER_FILES = enum.auto()
    # The objects differ, in a way that may or may not change the samples.
    UNKNOWN = enum.auto()
    # The objects are the same, but what they read from may have changed.
    SAME_OBJECTS = enum.auto()
    SAME = enum.auto()


class Verdict(NamedTuple):
    likeness: Likeness
    # A clause that says why the data is not known to be the same.
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class _Record:
    """What a snapshot stores about one rank's data."""

    samples: SampleHashes
    files: FileHashes
    contents: dict[str, str]
    attributes: dict[str, str]
    collator: dict[str, str]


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

    def __init__(self, data: Any, collator: Any, args: Any) -> None:
        self._data, self._rank, self._ranks = data, args.process_index, args.world_size
        self._objects = objects = Fingerprint(data, (self._rank, self._ranks))
        self._files = NamedFiles(objects.paths, objects.held_files, args.output_dir or ".")
        collating = Fingerprint(collator, (self._rank, self._ranks))
        self._collator = collating.contents | collating.attributes

    def _hash_own(self) -> tuple[SampleHashes, FileHashes]:
        objects = self._objects
        # Even in another process, a model could take part in the collectives of the training.
        samples, reading = (
            hash_samples(self._data) if not objects.holds_worker else (SampleHashes(), Reading())
        )
        if objects.holds_queue:  # It had only what was waiting in it, and more may come.
            samples = (
                dataclasses.replace(samples, total=None) if reading.has_ended else SampleHashes()
            )
        # Data that names no file must be seen to need none.
        is_unseen = not (reading.values or objects.opaque or self._files.names_a_source)
        if is_unseen:
            reading = read_first(self._data)
        files = self._files.hashes_after(reading.accesses)
        unknown = "a source that it does not name" if is_unseen and not reading.values else None
        return samples, dataclasses.replace(
            files, uncovered=objects.opaque or files.uncovered or unknown
        )

    @functools.cached_property
    def _records(self) -> list[_Record]:
        objects = self._objects
        own = _Record(*self._hash_own(), objects.contents, objects.attributes, self._collator)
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
        if names := differing(counterpart.collator, self._collator):
            own = min(own, Verdict(Likeness.UNKNOWN, f"its collator differed in {names}"))
        verdicts: list[Verdict] = gather_object([own])
        return min(verdicts)

    def _compare_samples(self, saved: _Record) -> Verdict | None:
        """Returns None if the samples do not decide."""
        is_same = None if self._objects.holds_worker else has_samples(self._data, saved.samples)
        if is_same is False and not self._objects.has_unseeded_generator:
            if source := self._objects.opaque:  # It may be live, and have moved on.
                return Verdict(Likeness.UNKNOWN, f"{source} gave other samples then")
            return Verdict(Likeness.OTHER, "it was trained on other samples")
        return Verdict(Likeness.SAME) if is_same and saved.samples.total is not None else None

    def _compare_sources(self, saved: _Record) -> Verdict:
        if names := differing(saved.contents, self._objects.contents):
            return Verdict(Likeness.OTHER, f"its data had other contents in {names}")
        if names := differing(saved.attributes, self._objects.attributes):
            return Verdict(Likeness.UNKNOWN, f"its data set differed in {names}")
        files = self._files.hashes(saved.files.used, saved.files.written)
        if files.of_used != saved.files.of_used:
            return Verdict(Likeness.OTHER_FILES, "the files of its data set have changed")
        if files.of_rest != saved.files.of_rest:
            return Verdict(Likeness.SAME_OBJECTS, "a file that its data set names has been touched")
        if source := saved.files.uncovered:
            return Verdict(Likeness.SAME_OBJECTS, f"its data set reads from {source}")
        return Verdict(Likeness.SAME)
