"""Training that outlives its ranks: snapshots in the launcher's memory, and resuming from them."""

import os
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _core
from ..errors import ArgumentError
from ._checkpoint import Optimizers, prepared, save_arguments, wait_for_save
from ._checkpoint_load import load_checkpoint
from ._generators import generator_states, set_generator_states
from ._objects import all_or_none, from_bytes, to_bytes
from ._sharding import Sharding, sharding_of

_GENERATORS = "torch.generators"


@dataclass(eq=False)
class _Series:
    """The snapshots of one model."""

    folder: str | None = None
    has_begun: bool = False
    has_warned: bool = False


_series_of: weakref.WeakKeyDictionary[Sharding, _Series] = weakref.WeakKeyDictionary()
# The model whose snapshot is the latest for each folder.
_latest: dict[str | None, _Series] = {}


def _restore_generators(sharding: Sharding, path: str) -> None:
    """On another number of ranks nothing is restored, since no run could be repeated there."""
    with _core.Checkpoint(path) as state:
        data = state.blob(_GENERATORS, sharding.comm.rank)
        if data is not None and state.ranks == sharding.comm.size:
            set_generator_states(from_bytes(data), torch.device(sharding.comm.device))


def _with_generators(sharding: Sharding, extra: Any) -> dict[str, Any]:
    arguments = save_arguments(sharding, extra)
    generators = generator_states(torch.device(sharding.comm.device))
    arguments["rank_blobs"][_GENERATORS] = to_bytes(generators)
    return arguments


def write_snapshot(sharding: Sharding, extra: Any, *, skip_frozen: bool) -> None:
    """Writes to the model's folder what the launcher would have, if it held snapshots."""
    path = os.path.join(_series_of[sharding].folder or "", "snapshot")
    arguments = _with_generators(sharding, extra)
    sharding.engine_states[0].engine.save(path, skip_frozen=skip_frozen, **arguments)


def snapshot(
    model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None, skip_frozen: bool = False
) -> bool:
    """Copies the training state to the launcher's memory, for `resume`. Every rank must call it.

    A snapshot has all that `save` would write, and the states of the global random generators of
    PyTorch, Python and NumPy. Taking one touches no disk, and the last one is kept until the next
    is whole. If the job ends before it has finished, the launcher writes the latest snapshot to the
    folder that `resume` was given. See `docs/restarts.md`.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> start = shardwise.torch.resume("run", model, optimizer) or 0
        >>> for step in range(start, 3):
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        ...     is_held = shardwise.torch.snapshot(model, optimizer, extra=step + 1)

    Args:
        model: A model that `shard` has returned.
        optimizer: The model's optimizer, or the list of all that it has, as for `save`. The
            default is None.
        extra: This rank's own data, which `resume` returns, such as the step and the `state_dict()`
            of a scheduler or a sampler. A rank that passes None, the default, gets rank 0's back.
        skip_frozen: Whether to leave out the frozen parameters, as for `save`. The default is
            False.

    Returns:
        Whether the launcher holds the snapshot. Only ``shardwise run`` and `shardwise.spawn` do.
        Under any other launcher nothing is kept, and rank 0 warns once.

    Raises:
        shardwise.OutOfMemoryError: A machine lacks the memory. The last snapshot stays.
        shardwise.ArgumentError: Two models take turns at snapshots for the same folder.
    """
    sharding = prepared(model, optimizer)
    series = _series_of.setdefault(sharding, _Series())
    if series.has_begun and _latest[series.folder] is not series:
        raise ArgumentError(
            "two models take turns at snapshots for one folder, so each would resume from the "
            "other's. Call resume() with a folder for each, or shard them together in a ModuleList."
        )
    series.has_begun, _latest[series.folder] = True, series
    arguments = _with_generators(sharding, extra)
    engine = sharding.engine_states[0].engine
    is_held = engine.snapshot(series.folder, skip_frozen=skip_frozen, **arguments)
    if not is_held and not series.has_warned and sharding.comm.rank == 0:
        series.has_warned = True
        warnings.warn(
            "this job's launcher holds no snapshots, so only what is saved outlives the ranks. "
            "`shardwise run` and shardwise.spawn hold them.",
            stacklevel=2,
        )
    return is_held


def use_folder(sharding: Sharding, folder: str | os.PathLike[str]) -> None:
    """Makes `folder` that of the model's snapshots from now on."""
    _series_of[sharding] = _Series(os.path.join(os.getcwd(), folder))


def find_state(sharding: Sharding, folder: str | os.PathLike[str]) -> str | None:
    """Makes `folder` that of the model's snapshots, and returns the path to resume from, if any."""
    path, passed_over = _core.find_resumable(sharding.comm, folder)
    use_folder(sharding, folder)
    for line in passed_over.splitlines():
        warnings.warn(line, stacklevel=3)
    return path


def load_state(sharding: Sharding, path: str, *, with_optimizers: bool) -> Any:
    """Loads what `find_state` has found into a prepared sharding, and returns this rank's extra."""
    extra = load_checkpoint(sharding, path, with_optimizers=with_optimizers, is_verified=True)
    all_or_none(sharding.comm, lambda: _restore_generators(sharding, path))
    return extra


def resume(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Loads the newest snapshot or checkpoint, if there is one. Every rank must call it.

    It looks in the launcher's memory and in `folder`, and passes over damaged state with a warning.
    A snapshot from the same number of ranks also restores the global random generators, so call
    this last before the training loop. `snapshot` has an example.

    Args:
        folder: A folder of checkpoints, or one checkpoint, that all ranks share. It need not exist.
            The launcher writes this model's last snapshot there if the job ends early, so each
            model of a job needs a folder of its own.
        model: A model that `shard` has returned.
        optimizer: The model's optimizer, or the list of all that it has. With None, the default,
            only the weights and buffers are loaded.

    Returns:
        The `extra` of that snapshot or checkpoint, as `load` gives it, or None on a first start.

    Raises:
        shardwise.FileError: There is saved state, but all of it is damaged.
        shardwise.ArgumentError: The state does not fit the model or the optimizers.
    """
    sharding = prepared(model, optimizer)
    wait_for_save(model)
    path = find_state(sharding, folder)
    if path is None:
        return None
    return load_state(sharding, path, with_optimizers=optimizer is not None)


def should_stop(model: nn.Module) -> bool:
    """Tells whether any rank has got SIGTERM, SIGUSR1 or SIGUSR2. Every rank must call it.

    From the first call on, those signals no longer end the process. So call it once before the
    training loop, and then after every step. When it returns True, call `snapshot` or `save`, and
    leave the loop.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> if shardwise.torch.should_stop(model):
        ...     shardwise.torch.save("saves/stopped", model, optimizer)
        ...     raise SystemExit(143)

    Args:
        model: A model that `shard` has returned. Its ranks are the ones that agree.

    Returns:
        Whether the job should stop. All ranks get the same answer.
    """
    return _core.should_stop(sharding_of(model).comm)
