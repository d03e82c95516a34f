"""The snapshots of a reference model that follows the trained one, as by TRL's `sync_ref_model`.

It changes only every so many steps, so it has snapshots of its own, and each of the trainer's names
one of them. They alternate between two folders: the ranks may die after taking a new one, and
before taking the trainer's snapshot that names it.
"""

import os
from typing import Any

from .errors import FileError
from .torch import resume, snapshot
from .torch._checkpoint import prepared
from .torch._frameworks import find_sharding
from .torch._snapshots import use_folder, write_snapshot


class ReferenceSnapshots:
    """Does nothing for a trainer without such a model. Its methods are collective."""

    def __init__(self, trainer: Any, parent: str) -> None:
        self._model, self._parent = None, parent
        reference = getattr(trainer, "ref_model", None)
        if reference is not None and getattr(trainer.args, "sync_ref_model", False):
            model = trainer.accelerator.unwrap_model(reference, keep_torch_compile=False)
            self._model = model if find_sharding(model) else None
            self._interval = trainer.args.ref_model_sync_steps
        # The latest snapshot's folder, 0 or 1, and the last step at which the model had changed.
        self.latest = (0, 0)

    def _folder(self) -> str:
        return os.path.join(self._parent, f"reference-{self.latest[0]}")

    def take(self, step: int) -> None:
        """Takes a snapshot if the model has changed since the last."""
        if self._model is not None and (changed := step - step % self._interval) != self.latest[1]:
            self.latest = 1 - self.latest[0], changed
            use_folder(prepared(self._model, None), self._folder())
            snapshot(self._model, extra=changed)

    def write(self) -> None:
        """Writes the latest snapshot to its folder, under a launcher that holds none."""
        if self._model is not None and self.latest[1] > 0:
            write_snapshot(prepared(self._model, None), self.latest[1], skip_frozen=False)

    def load(self, latest: tuple[int, int]) -> None:
        self.latest = latest
        if self._model is None or latest[1] == 0:
            return
        if resume(self._folder(), self._model) != latest[1]:
            raise FileError(
                f"{self._folder()} lacks the reference model of step {latest[1]}, which the "
                "trainer's snapshot needs. To go on from a checkpoint, name another "
                "snapshot_folder."
            )
