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
    """Gives the same indices as PyTorch's class of this name, and can resume within an epoch.

    It needs no communication, and may be made before the ranks have started. ``len(sampler)`` is
    always this rank's share of a whole epoch, even after `load_state_dict`.

    Example:
        >>> sampler = shardwise.torch.DistributedSampler(dataset, seed=1)
        >>> loader = torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler)
        >>> sampler.set_epoch(0)
        >>> for x, y in loader:
        ...     position = sampler.state_dict()  # Save it as `extra`.
        >>> sampler.load_state_dict(position)  # On any number of ranks.

    Args:
        dataset: The data set, of which only the length is used.
        num_replicas: The number of ranks. The default is the size of the default process group, or
            if there is none, the number of ranks that the launcher has started.
        rank: This process's rank. Its default comes from the same place.
        shuffle: Whether each epoch has another order. The default is True.
        seed: The seed of those orders, which must be the same on all ranks. The default is 0.
        drop_last: If True, the ranks are evened out by dropping the last samples. If False, the
            default, they are evened out by repeating the first ones.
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
        """This process's rank among those that share the samples."""
        return _rank_and_size(self._group)[0] if self._rank is None else self._rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks that share the samples."""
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

    def __repr__(self) -> str:
        names = ("num_replicas", "rank", "shuffle", "seed", "drop_last", "epoch")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({settings})"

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
        """The number of samples that this rank gets in a whole epoch, which is ``len(self)``."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """`num_samples` times `num_replicas`, as in PyTorch's class."""
        return self.num_replicas * len(self)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration. Call it on every rank before each epoch.

        Args:
            epoch: The epoch's number, from 0. If it is the epoch that `load_state_dict` has
                resumed, the position in that epoch stays.
        """
        if (epoch := operator.index(epoch)) < 0:
            raise ArgumentError(f"epoch must be at least 0, but is {epoch}")
        if epoch != self.epoch:
            self._reset()
        self.epoch = epoch

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Returns the position in the epoch, which is the same on all ranks.

        It counts the samples that the `DataLoader` has handed out, and not those that its workers
        have read ahead. It needs no other rank.

        Args:
            consumed: How many samples each rank has trained on since this iteration began. Pass it
                if your own code reads ahead of the training. By default it is the loader's count.

        Raises:
            shardwise.OrderError: The loader hands out batches out of order, and `consumed` is None.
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

        No sample is lost, and only padding is repeated. ``epoch`` becomes the saved epoch.

        Args:
            state: What `state_dict` has returned. Every rank passes the same.

        Raises:
            shardwise.ArgumentError: The state does not fit this sampler, which then stays as it is.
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
    """A `DistributedSampler` that gives each sample exactly once, as evaluation needs.

    It repeats no samples to even out the ranks, so the first ranks may get one more than the rest.
    To train with it, loop with `uneven`.

    Args:
        dataset: The data set, of which only the length is used.
        num_replicas: The number of ranks, by default that of the process group or the launcher.
        rank: This process's rank. Its default comes from the same place.
        shuffle: Whether each epoch has another order. The default is True.
        seed: The seed of those orders, which must be the same on all ranks. The default is 0.
        drop_last: Whether to even out the ranks by dropping the last samples. The default is False.
    """

    _remainder = "uneven"


class DistributedSamplerWrapper(DistributedSampler):
    """Divides the indices of any sampler among the ranks, such as those of a weighted sampler.

    All ranks take what the sampler yields on rank 0, so their random generators need not agree.
    Every rank must therefore start each iteration. The state that `state_dict` returns has the
    epoch's indices in it.

    Example:
        >>> weighted = torch.utils.data.WeightedRandomSampler([1.0, 2.0, 3.0], num_samples=8)
        >>> sampler = shardwise.torch.DistributedSamplerWrapper(weighted)
        >>> loader = torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler)

    Args:
        sampler: The sampler to divide. It must have a length.
        num_replicas: The number of ranks, by default that of the process group or the launcher.
        rank: This process's rank. Its default comes from the same place.
        shuffle: Whether to shuffle the sampler's indices before dividing them. The default is
            False.
        seed: The seed of that shuffle, which must be the same on all ranks. The default is 0.
        drop_last: If True, the ranks are evened out by dropping the last indices. If False, the
            default, they are evened out by repeating the first ones.
        process_group: The ranks that share the samples, as a process group or a
            `shardwise.Communicator`. By default they are all ranks.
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
        """Chooses the order of the next iteration, also in the wrapped sampler if it has epochs.

        Args:
            epoch: The epoch's number, from 0.
        """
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
    """A `DistributedSamplerWrapper` that gives each of a sampler's indices to exactly one rank.

    It repeats no indices to even out the ranks, so the first ranks may get one more than the rest.
    Every rank must start each iteration.

    Args:
        sampler: The sampler to divide. All ranks take what it yields on rank 0.
        num_replicas: The number of ranks, by default that of the process group or the launcher.
        rank: This process's rank. Its default comes from the same place.
        shuffle: Whether to shuffle the sampler's indices before dividing them. The default is
            False.
        seed: The seed of that shuffle, which must be the same on all ranks. The default is 0.
        drop_last: Whether to even out the ranks by dropping the last indices. The default is False.
        process_group: The ranks that share the samples. By default they are all ranks.
    """

    _remainder = "uneven"


class RecordingBatchSampler(torch.utils.data.BatchSampler):
    """A `BatchSampler` that remembers its batches, so that results can be matched to samples.

    Pass it to a `DataLoader` as ``batch_sampler``. It needs no other rank.

    Args:
        sampler: The sampler whose indices are batched. For `state_dict` and `load_state_dict` it
            must be one of this module's.
        batch_size: The number of indices in a batch.
        drop_last: Whether to leave out a last batch that is smaller. The default is False.

    Attributes:
        batches: The indices of each batch that this iteration has yielded so far, in order. With
            workers that includes the batches that the loader has read ahead.
    """

    batches: list[list[int]]

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool = False) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.batches = []

    def __repr__(self) -> str:
        settings = f"batch_size={self.batch_size}, drop_last={self.drop_last}"
        return f"{type(self).__name__}({self.sampler!r}, {settings})"

    def __iter__(self) -> Iterator[list[int]]:
        self.batches = []
        for batch in super().__iter__():
            self.batches.append(list(batch))
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Passes the epoch on to the sampler, if that has epochs.

        Args:
            epoch: The epoch's number, from 0.
        """
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _resumable(self) -> DistributedSampler:
        if not isinstance(self.sampler, DistributedSampler):
            raise ArgumentError(
                "only Shardwise's samplers have a state: wrap this one in one of them"
            )
        return self.sampler

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Returns the sampler's position in the epoch, as `DistributedSampler.state_dict` does.

        Args:
            consumed: How many batches each rank has trained on since this iteration began. By
                default it is those that the `DataLoader` has handed out.
        """
        sampler = self._resumable()
        if consumed is None:
            return sampler.state_dict()
        samples, most = consumed * self.batch_size, sampler._for_epoch().lengths.longest_samples
        return sampler.state_dict(most if 0 < samples - most < self.batch_size else samples)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration yield the rest of a saved epoch, and empties `batches`.

        Args:
            state: What `state_dict` has returned. Every rank passes the same.
        """
        self._resumable().load_state_dict(state)
        self.batches = []
