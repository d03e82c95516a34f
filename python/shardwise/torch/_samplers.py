"""Samplers for a DataLoader, which resume in the middle of an epoch on any number of ranks."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import torch
import torch.utils.data

from .. import _core
from ..errors import ArgumentError, OrderError
from ._compat import LoaderProgress
from ._connect import Group, communicator, default_group
from ._generators import undo_loader_seed

_CHUNK = 4096


def _rank_and_size(group: Group) -> tuple[int, int]:
    group = default_group() if group is None else group
    if group is None:
        return _core.job_place()
    if isinstance(group, _core.Communicator):
        return group.rank, group.size
    return group.rank(), group.size()


class DistributedSampler(torch.utils.data.DistributedSampler[int]):
    """Gives the same indices as PyTorch's `DistributedSampler`, and can resume within an epoch.

    Args:
        dataset: Only its length is used.
        num_replicas: The number of ranks: by default the process group's, or else the launcher's.
        rank: This process's rank, with the same defaults.
        shuffle: Whether each epoch has another order.
        seed: The seed of those orders. It must be the same on all ranks.
        drop_last: Whether to even out the ranks by dropping samples, and not by repeating some.
    """

    _remainder = "pad"
    _group: Group = None
    _loader: LoaderProgress | None = None  # A sampler that release 1.0 pickled lacks it.

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.dataset = dataset  # type: ignore[assignment]
        self._rank, self._size = rank, num_replicas
        self.shuffle, self.seed, self.drop_last = shuffle, operator.index(seed), drop_last
        self.epoch = 0
        # Where this epoch was resumed, and how far its iterator has come from there.
        self._start: dict[str, int] | None = None
        self._given = 0
        self._has_ended = False
        # For a wrapper, the indices that the wrapped sampler has yielded in this epoch.
        self._order: list[int] | None = None
        # A loader that draws ahead, and how far the iterator had come before each of its batches.
        self._loader = None
        self._batch_starts: dict[int, int] = {}
        if rank is not None and num_replicas is not None:
            self._new_sampler(0)  # This raises if they are invalid.

    # The rank and size are looked up at each use, since a sampler may be made before ranks start.

    @property
    def rank(self) -> int:  # type: ignore[override]
        return _rank_and_size(self._group)[0] if self._rank is None else self._rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return _rank_and_size(self._group)[1] if self._size is None else self._size

    def _new_sampler(self, samples: int) -> _core.Sampler:
        sampler = _core.Sampler(
            samples,
            self.rank,
            self.num_replicas,
            shuffle="torch" if self.shuffle else "none",
            remainder="drop" if self.drop_last else self._remainder,
            seed=self.seed % 2**64,
        )
        sampler.set_epoch(self.epoch)
        return sampler

    def _for_epoch(self) -> _core.Sampler:
        """Returns the library's sampler for this epoch. None is kept, so that pickling works."""
        samples = cast(Sized, self.dataset) if self._order is None else self._order
        sampler = self._new_sampler(len(samples))
        if self._order is not None:
            sampler.wrap(self._order)
        if self._start is not None:
            sampler.resume(self._start)
        return sampler

    def _reset(self) -> None:
        self._start, self._order, self._given, self._has_ended = None, None, 0, False
        self._loader = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loader": None}

    def _begin(self) -> None:
        if self._has_ended:
            self._reset()
        self._given = 0

    def __iter__(self) -> Iterator[int]:
        self._begin()
        if self._start is not None and self._start["position"] > 0:
            undo_loader_seed()
        sampler = self._for_epoch()
        self._loader, self._batch_starts = LoaderProgress.of_caller(), {}
        for first in range(0, sampler.lengths.samples, _CHUNK):
            for index in sampler.indices(first, _CHUNK):
                if self._loader is not None:
                    self._batch_starts.setdefault(self._loader.batches_drawn, self._given)
                self._given += 1
                yield index
        self._has_ended = True

    def __len__(self) -> int:
        """Returns a whole epoch's length, even after a resume, since trainers ask only once."""
        return self._new_sampler(len(cast(Sized, self.dataset))).lengths.samples

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self.num_replicas * len(self)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration.

        Args:
            epoch: If it is the epoch that was resumed, the position in it stays.
        """
        if (epoch := operator.index(epoch)) < 0:
            raise ArgumentError(f"epoch must be at least 0, but is {epoch}")
        if epoch != self.epoch:
            self._reset()
        self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Returns the position in the epoch, which is the same on all ranks.

        Args:
            consumed: How many samples each rank has trained on since this iteration began. By
                default it is those that the DataLoader has handed out, so pass it if code of yours
                reads further ahead.
        """
        sampler = self._for_epoch()
        if consumed is None:
            consumed = self._consumed_by_loader(sampler)
        state: dict[str, Any] = dict(sampler.save(self.epoch, consumed))
        if self._order is not None:
            state["order"] = torch.tensor(self._order, dtype=torch.int64)
        return state

    def _consumed_by_loader(self, sampler: _core.Sampler) -> int:
        loader = self._loader
        if loader is None or loader.batches_given >= loader.batches_drawn:
            return sampler.lengths.longest_samples if self._has_ended else self._given
        if not loader.is_in_order or loader.batches_given not in self._batch_starts:
            raise OrderError(
                "the loader does not hand out samples in the sampler's order, so no place in that "
                "order divides them. Save at the end of the epoch, or pass `consumed`."
            )
        return self._batch_starts[loader.batches_given]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration yield the rest of a saved epoch, on any number of ranks.

        Args:
            state: What `state_dict` has returned. Every rank passes the same.
        """
        before = dict(vars(self))
        self._reset()
        self._start = {key: value for key, value in state.items() if key != "order"}
        self._order = state["order"].tolist() if "order" in state else None
        try:
            self.epoch = self._start.get("epoch", 0)
            self._for_epoch()
        except Exception:
            vars(self).update(before)
            raise
        self.set_epoch(self.epoch)


class UnrepeatedDistributedSampler(DistributedSampler):
    """Gives each sample once, so that the first ranks may get one more. See `uneven`."""

    _remainder = "uneven"


class DistributedSamplerWrapper(DistributedSampler):
    """Divides the indices of any sampler among the ranks.

    The other arguments are those of `DistributedSampler`.

    Args:
        sampler: All ranks take what it yields on rank 0, so starting an iteration is collective.
        process_group: The ranks that share the samples. By default they are all.
    """

    def __init__(
        self,
        sampler: Iterable[int],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        *,
        process_group: Group = None,
    ) -> None:
        super().__init__(cast(Sized, sampler), num_replicas, rank, shuffle, seed, drop_last)
        self.sampler = sampler
        self._group = process_group

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _begin(self) -> None:
        super()._begin()
        if self._start is None or self._order is None:
            self._draw()

    def _draw(self) -> None:
        size = _rank_and_size(self._group)[1]
        if size not in (1, self.num_replicas):
            raise ArgumentError(
                f"num_replicas is {self.num_replicas}, but the job has {size} ranks: pass the "
                "process_group of those that share the samples"
            )
        order = [int(index) for index in self.sampler]
        if size > 1:
            everything = _core.Sampler(len(order), 0, 1, shuffle="none")
            with communicator(self._group, torch.device("cpu")) as comm:
                everything.wrap(order, comm)
            order = everything.indices()
        self._order = order
        if self._start is not None and self._start["position"] == 0:
            self._start = None  # The state was saved before anything was drawn.


class UnrepeatedDistributedSamplerWrapper(DistributedSamplerWrapper):
    """Gives each of a sampler's indices to one rank."""

    _remainder = "uneven"


class RecordingBatchSampler(torch.utils.data.BatchSampler):
    """A `BatchSampler` that keeps this epoch's batches of indices in `batches`, in order.

    Args:
        sampler: To be resumed, it must be one of Shardwise's.
        batch_size: The number of indices in a batch.
        drop_last: Whether to leave out a last batch that is smaller.
    """

    batches: list[list[int]]

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool = False) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.batches = []

    def __iter__(self) -> Iterator[list[int]]:
        self.batches = []
        for batch in super().__iter__():
            self.batches.append(list(batch))
            yield batch

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _resumable(self) -> DistributedSampler:
        if not isinstance(self.sampler, DistributedSampler):
            raise ArgumentError(
                "only Shardwise's samplers have a state: wrap this one in one of them"
            )
        return self.sampler

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Returns the sampler's position in the epoch.

        Args:
            consumed: How many batches each rank has trained on, if not all that were handed out.
        """
        sampler = self._resumable()
        if consumed is None:
            return sampler.state_dict()
        samples, most = consumed * self.batch_size, sampler._for_epoch().lengths.longest_samples
        return sampler.state_dict(most if 0 < samples - most < self.batch_size else samples)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._resumable().load_state_dict(state)
        self.batches = []
