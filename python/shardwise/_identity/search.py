"""Chooses a training's folder of snapshots, and the snapshot in it to go on from.

The trainings that share an output folder each have a folder with a number. A training takes the one
whose snapshot has its settings, recipe and data, or else a new one. It never resumes on a guess.
"""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import gather_object

from .._trainer import ShardedTrainer
from ..errors import ArgumentError
from ..torch._checkpoint import prepared
from ..torch._checkpoint_load import shared_extra
from ..torch._objects import all_or_none
from ..torch._snapshots import find_state
from .data import Likeness, TrainingData, Verdict
from .record import Sharded, TrainingRecord

# Trainer does not push a folder to the Hub if its name starts with an underscore.
_PARENT = "_snapshots"
# The search goes on past a folder that has been removed, up to this number.
_MOST_FOLDERS = 1000
_log = logging.getLogger("shardwise")
# The folders of this process's trainings, and whether each has finished.
_has_finished: dict[str, bool] = {}


def _job() -> str:
    """Returns a random name that our launcher keeps through restarts, or "" under any other."""
    return os.environ.get("SHARDWISE_RUN_ID", "").partition("-")[0]


def _data_and_collator(trainer: Any, loader: Any) -> tuple[Any, Any]:
    """Returns them as the program gave them. A loader of its own may have any, or be the data."""
    makes_loader = getattr(trainer.get_train_dataloader, "__func__", None)
    if makes_loader is ShardedTrainer.get_train_dataloader:
        return trainer.train_dataset, trainer.data_collator
    data = getattr(loader, "dataset", loader)
    inner = data.dataset if isinstance(data, IterableDatasetShard) else data
    return inner, getattr(loader, "collate_fn", None)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    folder: str
    path: str
    extra: dict[str, Any]

    @property
    def training(self) -> TrainingRecord:
        return TrainingRecord(**self.extra["training"])

    @property
    def is_this_jobs(self) -> bool:
        return _job() != "" and self.extra["job"] == _job()


class SnapshotSearch:
    """Finds a trainer's `folder` and its latest `snapshot`, if any. Every rank must make one.

    `checkpoint` is the one that `train` was given. `identity` is what the training's own snapshots
    must have in rank 0's `extra`.
    """

    folder: str

    def __init__(
        self,
        trainer: Any,
        loader: Any,
        own_folder: str | None,
        sharded: Sharded,
        checkpoint: str | None,
    ) -> None:
        self._args, self._sharding = trainer.args, prepared(trainer.model, None)
        is_first = self._args.process_index == 0
        own = TrainingRecord.of(trainer, sharded, checkpoint) if is_first else None
        self._training: TrainingRecord = gather_object([own])[0]
        record = None
        if own_folder is None:
            training_data = TrainingData(*_data_and_collator(trainer, loader), trainer.args)
            self.snapshot = self._search(training_data)
            record = self._record_of(training_data)
        else:
            self.snapshot = self._take(own_folder)
        if self.snapshot and self._training.start is None:
            self._training = dataclasses.replace(self._training, start=self.snapshot.training.start)
        self.identity = {"training": vars(self._training), "data": record, "job": _job()}
        _has_finished[self.folder] = False

    def note_finished(self) -> None:
        _has_finished[self.folder] = True

    def tell(self, text: str) -> None:
        if self._args.process_index == 0:
            _log.warning("%s: %s", self.folder, text)

    def _enter(self, folder: str) -> Snapshot | None:
        """Makes a folder that of the model's snapshots, and returns the latest in it."""
        self.folder = folder
        if (path := find_state(self._sharding, folder)) is None:
            return None
        extra = all_or_none(self._sharding.comm, functools.partial(shared_extra, path))
        if not isinstance(extra, dict) or "training" not in extra:
            raise ArgumentError(
                f"{path} is not a Trainer's snapshot. The snapshots need a folder of their own."
            )
        return Snapshot(folder, path, extra)

    def _take(self, folder: str) -> Snapshot | None:
        """The program has named the folder, and thereby vouches for the data."""
        remedy = "Give each training a snapshot_folder of its own."
        if _has_finished.get(folder):
            raise ArgumentError(f"another training of this program has used {folder}. {remedy}")
        found = self._enter(folder)
        if found and (names := self._training.other_settings(found.training)):
            raise ArgumentError(f"the snapshot in {folder} differs in {names}. {remedy}")
        return found

    def _verdict_on(self, found: Snapshot, data: TrainingData) -> Verdict:
        if names := self._training.other_settings(found.training):
            return Verdict(Likeness.OTHER, f"it differs in {names}")
        if found.extra["data"] is None:
            return Verdict(Likeness.UNKNOWN, "its training had a snapshot_folder")
        verdict = data.compare(found.extra["data"])
        return min(verdict, self._doubt_about_program(found, verdict) or verdict)

    def _doubt_about_program(self, found: Snapshot, of_data: Verdict) -> Verdict | None:
        loops = self._training.other_turn(found.training)
        if names := self._training.other_recipe(found.training, found.is_this_jobs):
            # In another turn of a sweep, that is no accident.
            likeness = Likeness.OTHER if loops else Likeness.UNKNOWN
            return Verdict(likeness, f"its training differed in {names}")
        if found.folder in _has_finished:  # This process is trying it again.
            return None
        if loops:
            return Verdict(Likeness.UNKNOWN, f"it is of another turn of the loop over {loops}")
        is_guess = found.is_this_jobs and of_data.likeness == Likeness.SAME_OBJECTS
        if is_guess and found.training.calls != self._training.calls:
            return Verdict(Likeness.UNKNOWN, f"{of_data.reason}, and was used on another line")
        return None

    def _snapshots(self) -> Iterator[Snapshot]:
        """Yields each numbered folder's latest snapshot, and then enters the first free folder."""
        parent = os.path.join(os.path.abspath(self._args.output_dir or "."), _PARENT)
        on_disk = (int(each.name) for each in Path(parent).glob("*") if each.name.isdecimal())
        last = max(gather_object([max(on_disk, default=0)]))
        free = []
        for number in itertools.count(1):
            if _has_finished.get(folder := os.path.join(parent, str(number))):
                continue
            if found := self._enter(folder):
                yield found
                continue
            free.append(folder)
            if number >= min(last, _MOST_FOLDERS):
                break
        if self.folder != free[0]:
            self._enter(free[0])

    def _search(self, data: TrainingData) -> Snapshot | None:
        doubts: list[tuple[Snapshot, Verdict]] = []
        for found in self._snapshots():
            verdict = self._verdict_on(found, data)
            if verdict.likeness == Likeness.SAME:
                return found
            # Files that change in the course of a job may still be growing.
            least = Likeness.OTHER_FILES if found.is_this_jobs else Likeness.UNKNOWN
            if verdict.likeness < least or found.folder in _has_finished:
                self.tell(f"this snapshot is not resumed, since {verdict.reason}")
            else:
                doubts.append((found, verdict))
        return self._resolve(doubts)

    def _resolve(self, doubts: list[tuple[Snapshot, Verdict]]) -> Snapshot | None:
        """Decides about the snapshots that may or may not be this training's.

        A restart runs the same command, so an unfinished snapshot of this job is this training's if
        no other has had the same objects at the same call site. A finished one can be run again.
        """
        alike = [
            (found, verdict)
            for found, verdict in doubts
            if found.is_this_jobs and verdict.likeness == Likeness.SAME_OBJECTS
        ]
        unfinished = [each for each in alike or doubts if not each[0].extra["is_finished"]]
        if not unfinished:
            for found, verdict in doubts:
                self.tell(f"training starts anew, and not from {found.folder}: {verdict.reason}")
            return None
        found, verdict = unfinished[0]
        if len(alike) == 1:
            return self._enter(found.folder)
        raise ArgumentError(
            f"{found.folder} has a snapshot of step {found.extra['step']} that may or may not be "
            f"this training's: {verdict.reason}. To go on from it, pass snapshot_folder="
            f"{found.folder!r} to shard(). To start anew, remove it, or name a new folder there."
        )

    def _record_of(self, data: TrainingData) -> str:
        if self.snapshot and self.snapshot.training.settings == self._training.settings:
            return str(self.snapshot.extra["data"])
        if source := data.uncovered():
            self.tell(
                f"the data set reads from {source}, so another job cannot check that it has the "
                "same data. To go on in another job, as after a preemption, pass snapshot_folder "
                "to shard()."
            )
        return data.record()
