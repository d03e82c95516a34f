"""Ranks with different numbers of batches."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import OrderError
from ._compat import tree_map_only
from ._objects import broadcast_object
from ._sharding import sharding_of
from ._tensors import export, stream_of

T = TypeVar("T")
_NONE: Any = object()


def uneven(model: nn.Module, batches: Iterable[T]) -> Generator[tuple[T, bool], None, None]:
    """Yields `(batch, is_own)` for as long as any rank has a batch. Collective.

    A rank that has run out gets its last batch again, or another rank's first, and its gradients
    are discarded. So all ranks go through the same loop, with all the collectives in it. To
    leave it early, all ranks `break`, and close the iterator if they have kept it in a variable.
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
        lent, places = broadcast_object(comm, (batch, places) if comm.rank == root else None, root)
        if batch is _NONE:
            filler = tree_map_only(
                torch.Tensor, lambda t: t.to(device) if places.pop(0) else t, lent
            )

    sharding.uneven_loop = this_loop = object()
    try:
        while all(
            [
                engine_state.engine.next_batch(batch is not _NONE)
                for engine_state in sharding.engine_states
            ]
        ):
            filler = filler if batch is _NONE else batch
            yield filler, batch is not _NONE
            batch = next(own, _NONE)
    finally:
        # It may be collected late: during another loop, or after the engines have closed.
        for engine_state in sharding.engine_states if sharding.uneven_loop is this_loop else ():
            with suppress(OrderError):
                engine_state.engine.end_batches()
