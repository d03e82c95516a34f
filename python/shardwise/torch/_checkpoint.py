"""Saves a model and its optimizers, so that they load on any number of ranks and at any stage."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import _core
from ..errors import ArgumentError, FileError
from ._checkpoint_tensors import to_buffer
from ._objects import all_or_none, broadcast_object, from_bytes, to_bytes
from ._optim.driver import OptimizerDriver
from ._optim.late import adopt_if_waiting
from ._optim.rule import group_settings
from ._sharding import Sharding, sharding_of
from ._tensors import is_strided

Optimizers = Optimizer | Sequence[Optimizer] | None
Blobs = dict[str, bytes]


def prepared(model: nn.Module, optimizer: Optimizers) -> Sharding:
    """Returns the model's sharding, ready for a save or a load with these optimizers."""
    sharding = sharding_of(model)
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    for each in given:
        adopt_if_waiting(each)
    sharding.regrouper.catch_up()
    if optimizer is not None and [getattr(o, "_driver", None) for o in given] != sharding.drivers:
        raise ArgumentError(
            "optimizer must be what shard() returned for this model, followed by any made later"
        )
    sharding.prepare()
    return sharding


def describe(driver: OptimizerDriver) -> dict[str, Any]:
    """Returns what a checkpoint records of an optimizer, apart from its parameters' state."""
    return {
        "kind": type(driver.plain).__name__,
        "rule": driver.rule.stored_name,
        "groups": group_settings(driver.plain.param_groups),
        "common": driver.rule.common,
    }


def blob_name(name: str, number: int) -> str:
    """Returns the name under which the optimizer of that number keeps one of its blobs."""
    return f"{name}@{number}" if number else name


def _packed(value: object) -> bytes:
    """Serializes a value, and refuses now what could not be loaded later."""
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
    """Returns what no engine holds: buffers, shared blobs, and this rank's blobs. Collective."""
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


def save_arguments(sharding: Sharding, extra: Any) -> dict[str, Any]:
    """Returns the keywords with which the first engine saves all of the model. Collective."""
    first, *others = sharding.engine_states
    buffers, blobs, rank_blobs = _beside_the_engine(sharding, extra)
    for number, driver in enumerate(sharding.drivers):
        shared, own = driver.rule.blobs()
        blobs |= {blob_name(name, number): data for name, data in shared.items()}
        rank_blobs |= {blob_name(name, number): data for name, data in own.items()}
    return {
        "blobs": blobs,
        "rank_blobs": rank_blobs,
        "buffers": buffers,
        "other_engines": [other.engine for other in others],
        "stream": first.stream,
    }


def _refuse_to_replace_several(folder: str) -> None:
    """Keeps a model with one optimizer from saving over the checkpoint of one with several."""
    with contextlib.suppress(FileError), _core.Checkpoint(folder) as old:
        data = old.blob("torch")
        if data and len(from_bytes(data).get("optimizers", ())) > 1:
            raise ArgumentError(f"{folder} has a checkpoint of several optimizers: save elsewhere")


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    keep_last: int | None = None,
    background: bool = False,
    skip_frozen: bool = False,
) -> None:
    """Saves a sharded checkpoint of a model and its optimizers. Every rank must call it.

    Each rank writes its own shards, and `load` reads them on any number of ranks and at any stage.
    The checkpoint has the weights (under mixed precision the fp32 masters), rank 0's buffers, and
    the optimizers' state and settings. It has no gradients. Whenever a save stops, even in a crash,
    the folder holds all of the old checkpoint or all of the new one. See `docs/checkpoints.md`.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> extra = {"step": 100}
        >>> shardwise.torch.save("saves/step-100", model, optimizer, extra=extra, keep_last=2)
        >>> shardwise.torch.load("saves/step-100", model, optimizer)
        {'step': 100}

    Args:
        path: The checkpoint's folder, on a file system that all ranks share.
        model: A model that `shard` has returned.
        optimizer: The model's optimizer, or the list of all that it has. Their state is saved even
            with None, the default, but an optimizer that was made after `shard` and has not been
            used yet must be passed.
        extra: This rank's own data, which `load` returns, such as the step and a scheduler's
            `state_dict()`. It may hold NumPy arrays and whatever `torch.load` reads with
            ``weights_only=True``. A rank that passes None, the default, gets rank 0's back.
        keep_last: Removes older checkpoints beside `path`, so that this many remain. It removes
            only those that this training, or one that it was resumed from, has saved with this
            option since what is trained last changed. By default nothing is removed.
        background: Whether to return once the state is copied to host memory, while a thread
            writes it. `wait_for_save` gives the outcome. The default is False.
        skip_frozen: Whether to leave out the frozen parameters, such as LoRA's base model. The
            model that loads the checkpoint must have them already, and `load` checks that they
            are the same. The default is False.

    Raises:
        shardwise.FileError: A rank cannot write, or the ranks do not share the folder.
        shardwise.ArgumentError: `optimizer` is not the model's, or `extra` could not be loaded
            again.
    """
    sharding = prepared(model, optimizer)
    comm, folder = sharding.comm, os.fspath(path)
    if len(sharding.drivers) < 2:
        all_or_none(comm, lambda: _refuse_to_replace_several(folder) if comm.rank == 0 else None)
    sharding.engine_states[0].engine.save(
        folder,
        keep_last=keep_last,
        background=background,
        skip_frozen=skip_frozen,
        **save_arguments(sharding, extra),
    )


def wait_for_save(model: nn.Module) -> None:
    """Waits until a `save` in the background has finished, and raises its error if it failed.

    It returns at once if no save is running. `load` and the end of the process wait too. If a
    failure is never raised here and no other save follows, the process exits with status 1.

    Args:
        model: The model that was passed to `save`.
    """
    sharding_of(model).engine_states[0].engine.wait_for_save()
