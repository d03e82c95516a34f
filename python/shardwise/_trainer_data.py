"""The place of a `Trainer` in its data, in terms that hold on any number of ranks.

Accelerate deals out an epoch's order in batches, and our samplers deal it out like cards. Either
way, what all ranks have consumed after a step is a prefix of that order.

A sampler, a stream, a data set or a collator may draw from the global random generators. A resumed
epoch therefore begins with the generators as they were when it first began.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import BatchSampler

from ._identity.data import hash_batch
from ._trainer_stream import StreamReplay
from .torch import DistributedSampler
from .torch._generators import generator_states, set_generator_states


def _innermost_batch_sampler(loader: Any) -> Any:
    while (inner := getattr(loader, "batch_sampler", None)) is not None:
        loader = inner
    return loader


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)


def share_samples_once(loader: Any) -> None:
    """Keeps Accelerate from dividing again what one of our samplers has given to this rank."""
    sampler = getattr(_innermost_batch_sampler(loader), "sampler", None)
    shard = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, DistributedSampler) and hasattr(shard, "num_processes"):
        loader.batch_sampler.num_processes, loader.batch_sampler.process_index = 1, 0


def start_persistent_workers(loader: Any) -> None:
    """Starts them without drawing their seed, which an undisturbed run has drawn in epoch 0.

    The rest of a resumed epoch comes from a copy of the loader, so they may not have started yet.
    """
    plain = getattr(loader, "base_dataloader", loader)
    if getattr(plain, "persistent_workers", False):
        with torch.random.fork_rng(devices=[]):
            iter(plain)


@dataclass
class Position:
    """`steps` steps have each taken `step_samples` of the epoch's order, from `start` on.

    `start` stays as it is while the size of a step does, so that a resumed run pads its last batch
    as the first run would have.
    """

    epoch: int
    start: int
    steps: int
    step_samples: int
    # This rank's generators before the epoch's order was drawn, and before its last two batches.
    epoch_generators: dict[str, Any]
    batch_generators: list[dict[str, Any]] = field(default_factory=list)
    # For a stream, the checksums of this rank's first and latest batch of the epoch. It is empty
    # unless the same number of ranks has read the epoch from its start.
    stream_checksums: list[int] = field(default_factory=list)

    def adapt(self, step_samples: int, *, can_start_anywhere: bool) -> None:
        """Restates the position for steps of another size."""
        if step_samples == self.step_samples:
            return
        consumed = self.start + self.steps * self.step_samples
        self.start, self.steps = (
            (consumed, 0) if can_start_anywhere else (0, consumed // step_samples)
        )
        self.step_samples, self.batch_generators, self.stream_checksums = step_samples, [], []

    def noting_generators(self, batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
        """Yields the batches, and keeps `batch_generators` up to date."""
        while True:
            self.batch_generators = [*self.batch_generators[-1:], generator_states(device)]
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch

    def note_stream_batches(self, batches: list[Any]) -> None:
        """Keeps `stream_checksums` up to date with the batches of the next step."""
        if self.steps == 0:
            self.stream_checksums = [hash_batch(batches[0])]
        if self.stream_checksums:
            self.stream_checksums[1:] = [hash_batch(batches[-1])]


class ResumedLoader:
    """A loader for the rest of an epoch, whose batches get the random numbers of the first run.

    Accelerate loads a batch whenever it hands out the one before. So the next batch was loaded
    before the last step, and the later ones are loaded after it. To load them so again, this takes
    the last batches that were trained on, and drops them: one to get past all that is skipped, and
    then one with each of `batch_generators`.

    Args:
        skip: Returns the loader without so many of its first batches.
        done: The number of batches that have been trained on.
        on_arrival: Gives the generators the states that they had after the last step.
        replay: Checks a stream, of which all batches are then taken and dropped here.
    """

    def __init__(
        self,
        skip: Callable[[int], Any],
        done: int,
        batch_generators: list[dict[str, Any]],
        device: torch.device,
        on_arrival: Callable[[], None],
        replay: StreamReplay | None,
    ) -> None:
        self._dropped = done if replay else min(done, len(batch_generators) + 1)
        self._loader, self._replay = skip(done - self._dropped), replay
        self._generators, self._device, self._on_arrival = batch_generators, device, on_arrival

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader) - self._dropped

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._loader)
        first = last = None
        for left in range(self._dropped, 0, -1):
            if left <= len(self._generators):
                set_generator_states(self._generators[-left], self._device)
            last = next(batches, None)
            if left == self._dropped:
                first = last
        if self._replay and last is not None:  # The last step of an epoch may have been short.
            self._replay.check(first, last)
        self._on_arrival()
        return batches


class EpochOrder:
    """The order in which a loader takes the samples of a data set that has a length."""

    def __init__(self, loader: Any, batches: BatchSampler, accumulation: int) -> None:
        self._batches = batches
        self._sampler: Any = batches.sampler
        if isinstance(self._sampler, DistributedSampler):
            batch_samples = batches.batch_size * self._sampler.num_replicas
        else:
            batch_samples = loader.total_batch_size
        self.step_samples = batch_samples * accumulation

    @classmethod
    def of(cls, loader: Any, accumulation: int) -> "EpochOrder | None":
        """Returns None for a stream, and for a loader that makes its batches in another way."""
        batches = _innermost_batch_sampler(loader)
        if is_stream(loader) or not isinstance(batches, BatchSampler):
            return None
        is_ours = isinstance(batches.sampler, DistributedSampler)
        is_prepared = hasattr(loader, "total_batch_size")
        return cls(loader, batches, accumulation) if is_ours or is_prepared else None

    @contextlib.contextmanager
    def starting_at(self, position: Position) -> Iterator[None]:
        """A scope in which the loader has the position's epoch, from its `start` on."""
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(position.epoch)
        if position.start > 0:
            self._batches.sampler = self._rest(position.start)
        try:
            yield
        finally:
            self._batches.sampler = self._sampler

    def _rest(self, start: int) -> list[int]:
        sampler = self._sampler
        if not isinstance(sampler, DistributedSampler):
            return list(sampler)[start:]
        sampler._begin()
        state = sampler.state_dict(0)
        sampler.load_state_dict({**state, "position": min(start, state["samples"])})
        return list(sampler)
