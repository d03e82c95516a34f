"""The place of a `Trainer` in its data, in terms that hold on any number of ranks.

Accelerate deals out an epoch's order in batches, and our samplers deal it out like cards. Either
way, what all ranks have consumed after a step is a prefix of that order.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler

from .torch import DistributedSampler


def _innermost_batch_sampler(loader: Any) -> Any:
    while (inner := getattr(loader, "batch_sampler", None)) is not None:
        loader = inner
    return loader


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
    as the first run would have. `generator` is PyTorch's state before the order was drawn.
    """

    epoch: int
    start: int
    steps: int
    step_samples: int
    generator: torch.Tensor

    def adapt(self, step_samples: int, *, can_start_anywhere: bool) -> None:
        """Restates the position for steps of another size."""
        if step_samples == self.step_samples:
            return
        consumed = self.start + self.steps * self.step_samples
        self.start, self.steps = (
            (consumed, 0) if can_start_anywhere else (0, consumed // step_samples)
        )
        self.step_samples = step_samples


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
        is_stream = isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
        if is_stream or not isinstance(batches, BatchSampler):
            return None
        is_ours = isinstance(batches.sampler, DistributedSampler)
        is_prepared = hasattr(loader, "total_batch_size")
        return cls(loader, batches, accumulation) if is_ours or is_prepared else None

    @contextlib.contextmanager
    def starting_at(self, position: Position) -> Iterator[None]:
        """A scope in which the loader has the position's epoch, from its `start` on."""
        torch.set_rng_state(position.generator)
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
