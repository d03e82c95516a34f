"""Ranks with different numbers of batches."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ._shard import sharding_of
from ._tensors import export, share, stream_of

T = TypeVar("T")
_NONE: Any = object()


def uneven(model: nn.Module, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yields `(batch, is_own)` for as long as any rank has a batch. Collective.

    A rank that has run out gets its last batch again, or another rank's first, and its gradients
    are discarded. So all ranks go through the same loop, with all the collectives in it.
    """
    sharding = sharding_of(model)
    comm, device = sharding.comm, torch.device(sharding.comm.device)
    own = iter(batches)
    batch = filler = next(own, _NONE)

    has = torch.zeros(comm.size, dtype=torch.int32, device=device)
    has[comm.rank] = batch is not _NONE
    comm.all_reduce(export(has), stream=stream_of(device))
    if has.any() and not has.all():
        root = int(has.argmax())
        places: list[bool] = []
        if comm.rank == root:
            tree_map_only(torch.Tensor, lambda tensor: places.append(tensor.is_cuda), batch)
        lent, places = share(comm, (batch, places) if comm.rank == root else None, root)
        if batch is _NONE:
            filler = tree_map_only(
                torch.Tensor, lambda t: t.to(device) if places.pop(0) else t, lent
            )

    while all([part.engine.next_batch(batch is not _NONE) for part in sharding.parts]):
        filler = filler if batch is _NONE else batch
        yield filler, batch is not _NONE
        batch = next(own, _NONE)
