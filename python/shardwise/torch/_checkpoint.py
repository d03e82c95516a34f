"""Saves a model and its optimizers, so that they load on any number of ranks and at any stage."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .. import _core
from ..errors import ArgumentError
from . import _checkpoint_sets as sets
from ._checkpoint_tensors import to_buffer
from ._objects import all_or_none, broadcast_object, from_bytes, to_bytes
from ._optim.driver import OptimizerDriver
from ._optim.optimizer import ShardedOptimizer
from ._optim.rule import group_settings
from ._sharding import Sharding, sharding_of
from ._tensors import is_strided

Optimizers = ShardedOptimizer | Sequence[ShardedOptimizer] | None
Blobs = dict[str, bytes]


def prepared(model: nn.Module, optimizer: Optimizers) -> Sharding:
    sharding = sharding_of(model)
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    if optimizer is not None and [getattr(o, "_driver", None) for o in given] != sharding.drivers:
        raise ArgumentError("optimizer must be what shard() returned for this model")
    sharding.prepare()
    return sharding


def describe(driver: OptimizerDriver) -> dict[str, Any]:
    return {
        "kind": type(driver.plain).__name__,
        "rule": driver.rule.stored_name,
        "groups": group_settings(driver.plain.param_groups),
        "common": driver.rule.common_state(),
    }


def _packed(value: object) -> bytes:
    """What could not be loaded later is refused now."""
    try:
        data = to_bytes(value)
        from_bytes(data)
    except Exception as error:
        raise ArgumentError(
            "a checkpoint takes only NumPy's arrays and what torch.load(weights_only=True) reads, "
            f"such as state_dicts: {error}"
        ) from error
    return data


def _beside_the_engine(sharding: Sharding, extra: Any) -> tuple[list[_core.Param], Blobs, Blobs]:
    """Rank 0's buffers and blobs, and this rank's blobs. Collective."""
    comm, buffers = sharding.comm, sharding.buffers
    state = buffers.persistent_state(sharding.model)
    tensors = {name: value for name, value in state.items() if is_strided(value)}
    common = {
        "extra": extra,
        "rest": {name: value for name, value in state.items() if name not in tensors},
        "elastic": [name for name, value in tensors.items() if buffers.is_resizable(name, value)],
        "optimizers": [describe(driver) for driver in sharding.drivers],
    }
    data, own = all_or_none(
        comm, lambda: (_packed(common if comm.rank == 0 else None), _packed(extra))
    )
    digest = hashlib.sha256(own).hexdigest()
    differs = broadcast_object(comm, digest) != digest and extra is not None
    return (
        [to_buffer(name, value) for name, value in tensors.items() if comm.rank == 0],
        {"torch": data},
        {"torch.extra": own} if differs else {},
    )


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    keep_last: int | None = None,
    background: bool = False,
) -> None:
    """Saves to a folder that all ranks share. Collective.

    Whenever a save stops, the folder holds the whole of the old checkpoint or of the new one. The
    optimizers' state is always in it, and gradients never are.

    Args:
        extra: This rank's plain data, which `load` returns. A rank that passes None gets rank 0's.
        keep_last: Of the checkpoints beside `path` that this training has saved with this option,
            only so many stay.
        background: Returns once the state is copied. `wait_for_save` gives the outcome.
    """
    sharding = prepared(model, optimizer)
    comm, engine_states, folder = sharding.comm, sharding.engine_states, os.fspath(path)
    if len(engine_states) > 1 and (keep_last is not None or background):
        raise ArgumentError("keep_last and background are for a model with one optimizer")
    all_or_none(comm, lambda: _core.check_save_path(folder))
    buffers, common, own_extra = _beside_the_engine(sharding, extra)

    def save_part(number: int, where: str) -> None:
        blobs, own = sharding.drivers[number].rule.blobs() if sharding.drivers else ({}, {})
        is_first = number == 0
        engine_states[number].engine.save(
            where,
            blobs=blobs | common if is_first else blobs,
            rank_blobs=own | own_extra if is_first else own,
            buffers=buffers if is_first else None,
            keep_last=keep_last,
            background=background,
            stream=engine_states[number].stream,
        )

    if len(engine_states) == 1:
        all_or_none(comm, lambda: sets.refuse_set(Path(folder)) if comm.rank == 0 else None)
        return save_part(0, folder)
    with sets.NewSet() as new:
        names = all_or_none(
            comm, lambda: new.begin(Path(folder), len(engine_states)) if comm.rank == 0 else None
        )
        for number, name in enumerate(broadcast_object(comm, names)):
            save_part(number, os.path.join(folder, name))
        all_or_none(comm, lambda: new.commit() if comm.rank == 0 else None)


def wait_for_save(model: nn.Module) -> None:
    """Waits for a save in the background, and raises its failure."""
    sharding_of(model).engine_states[0].engine.wait_for_save()
