"""The folder of one `Trainer`'s snapshots, which is not to be shared with another training."""

import functools
import logging
import os
from typing import Any, NamedTuple

from ._identity.record import TrainingRecord
from .errors import ArgumentError
from .torch._checkpoint_load import shared_extra
from .torch._objects import all_or_none
from .torch._sharding import Sharding
from .torch._snapshots import find_state

_MOST_NAMES = 8
_log = logging.getLogger("shardwise")
# The folders of the trainings that this process has finished.
_finished: set[str] = set()


class Snapshot(NamedTuple):
    path: str
    # Rank 0's.
    extra: dict[str, Any]


class SnapshotFolder:
    def __init__(self, path: str, *, logs: bool) -> None:
        self.path, self._logs = path, logs
        if os.path.realpath(path) in _finished:
            raise ArgumentError(
                f"an earlier training of this program has used the snapshot_folder {path}, and a "
                "restart could not tell the two apart. Give each training a folder of its own. "
                "To train again with the same trainer, set trainer.snapshot_folder first."
            )

    def note_finished(self) -> None:
        _finished.add(os.path.realpath(self.path))

    def enter(self, sharding: Sharding) -> Snapshot | None:
        """Makes this the folder of a model's snapshots, and returns the latest. Collective."""
        if (path := find_state(sharding, self.path)) is None:
            return None
        extra = all_or_none(sharding.comm, functools.partial(shared_extra, path))
        if not isinstance(extra, dict) or "training" not in extra:
            raise ArgumentError(
                f"{path} is not a Trainer's snapshot. The snapshots need a folder of their own."
            )
        return Snapshot(path, extra)

    def accept(self, snapshot: Snapshot, training: TrainingRecord, *, is_strict: bool) -> None:
        """Logs that a training goes on from a snapshot, or refuses one that is another's."""
        names = training.differences(TrainingRecord(**snapshot.extra["training"]))
        which = f"the snapshot of step {snapshot.extra['step']} for {self.path}"
        difference = f"differs from this training in {', '.join(names[:_MOST_NAMES])}"
        if names and is_strict:
            if any(name.startswith("the data set") for name in names):
                difference += (
                    ". Data also differs at each start if it is shuffled or split without a seed, "
                    "or has the order of a set"
                )
            raise ArgumentError(
                f"{which} {difference}. To start anew, name another snapshot_folder or remove that "
                "one. To go on from it all the same, pass strict_resume=False to shard()."
            )
        if self._logs:
            _log.warning(
                "training goes on from %s", f"{which}, which {difference}" if names else which
            )
