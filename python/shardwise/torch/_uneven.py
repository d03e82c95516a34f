"""`uneven`, the loop for ranks that have different numbers of batches."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core import Communicator
from ..errors import OrderError
from ._compat import tree_leaves, tree_map_only
from ._objects import broadcast_object
from ._sharding import sharding_of
from ._tensors import export, stream_of

T = TypeVar("T")
_NONE: Any = object()


def _first_filler(comm: Communicator, batch: Any) -> Any:
    """Returns `batch`, or on a rank that has none at all, another rank's. Collective."""
    device = torch.device(comm.device)
    has = torch.zeros(comm.size, dtype=torch.int32, device=device)
    has[comm.rank] = batch is not _NONE
    comm.all_reduce(export(has), stream=stream_of(device))
    if has.all() or not has.any():
        return batch
    root = int(has.argmax())
    on_gpu = [each.is_cuda for each in tree_leaves(batch) if isinstance(each, Tensor)]
    theirs, on_gpu = broadcast_object(comm, (batch, on_gpu) if comm.rank == root else None, root)
    if batch is not _NONE:
        return batch
    return tree_map_only(Tensor, lambda each: each.to(device) if on_gpu.pop(0) else each, theirs)


def uneven(model: nn.Module, batches: Iterable[T]) -> Generator[tuple[T, bool], None, None]:
    """Iterates over batches for as long as any rank has one. Every rank must iterate.

    Use it when the ranks have different numbers of batches. A rank that has run out gets its last
    batch again, or another rank's first if it had none, and its gradients are discarded. So all
    ranks go through the same loop, with all the collectives in it. To leave the loop early, all
    ranks ``break``, and close the iterator if they have kept it in a variable.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> for (x, y), is_own in shardwise.torch.uneven(model, loader):
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()

    Args:
        model: A model that `shard` has returned.
        batches: This rank's batches, such as a `DataLoader`.

    Yields:
        A batch, and whether it is this rank's own. Leave the others out of your metrics.
    """
    sharding = sharding_of(model)
    own = iter(batches)
    batch = next(own, _NONE)
    filler = _first_filler(sharding.comm, batch)
    sharding.uneven_loop = this_loop = object()
    try:
        while sharding.next_batch(batch is not _NONE):
            filler = filler if batch is _NONE else batch
            yield filler, batch is not _NONE
            batch = next(own, _NONE)
    finally:
        # This generator may be collected late: during another loop, or after the engines close.
        if sharding.uneven_loop is this_loop:
            sharding.has_batch = None
            for engine_state in sharding.engine_states:
                with suppress(OrderError):
                    engine_state.engine.end_batches()
