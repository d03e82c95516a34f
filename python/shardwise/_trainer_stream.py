"""The check that a stream, which a resumed `Trainer` reads again, has repeated its order."""

import logging
from dataclasses import dataclass
from typing import Any

from ._identity.data import hash_batch
from .errors import ArgumentError

_log = logging.getLogger("shardwise")


@dataclass(frozen=True)
class StreamReplay:
    """What this rank's stream gave in the epoch of a snapshot, as checksums of two batches."""

    first: int
    last: int
    epoch: int
    is_strict: bool

    def check(self, first: Any, last: Any) -> None:
        """Refuses a stream whose order has changed, since samples would be lost and repeated.

        A stream that is in its first epoch, and has not even repeated its first batch, is taken to
        be a live source, which has no order to repeat.
        """
        if hash_batch(last) == self.last:
            return
        problem = "the stream, read again up to the snapshot, has given other batches than before"
        is_live = self.epoch == 0 and hash_batch(first) != self.first
        if self.is_strict and not is_live:
            raise ArgumentError(
                f"{problem}, so the rest of the epoch could lose samples and repeat others. Give "
                "the stream, and a random collator, a generator that is seeded anew for each "
                "epoch. To go on from the snapshot all the same, pass strict_resume=False to "
                "shard()."
            )
        _log.warning("%s. Unless it is a live source, samples may be lost or repeated.", problem)
