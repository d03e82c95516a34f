"""Communicators for the ranks of a torch.distributed group."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._core import Communicator
from ..errors import ArgumentError
from . import _compat

Group = dist.ProcessGroup | Communicator | None


class _Store:
    """Makes PyTorch's store a `shardwise.protocols.Store`."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def _timeout_in_environment() -> float | None:
    text = os.environ.get("SHARDWISE_TIMEOUT", "").strip()
    try:
        return float(text) if text else None
    except ValueError:
        raise ArgumentError(f'SHARDWISE_TIMEOUT is "{text}", which is not a number') from None


def choose_timeout(given: timedelta) -> float:
    """Returns the timeout for a group of our backend. If the user set none, `given` is default."""
    is_default = given == dist.default_pg_timeout
    return (is_default and _timeout_in_environment()) or given.total_seconds()


def connect(
    store: dist.Store,
    rank: int,
    size: int,
    device: torch.device,
    timeout: float | None,
    *,
    lightweight: bool = False,
) -> Communicator:
    """Creates a communicator through a store, which can serve one after another. Collective."""
    options: dict[str, Any] = dict(rank=rank, size=size, timeout=timeout, lightweight=lightweight)
    return Communicator(str(device), store=_Store(store), **options)


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


def communicator(group: Group, device: torch.device) -> Communicator:
    """Creates a communicator for `group`, or else the default group, or else the launcher's ranks.

    It is for creating engines and for small values, so it takes little of a GPU's memory.
    """
    group = default_group() if group is None else group
    if group is None:
        return Communicator(str(device), lightweight=True)
    if isinstance(group, Communicator):
        if torch.device(group.device) != device:
            raise ArgumentError(f"the communicator is on {group.device}, but is needed on {device}")
        own = group.split(0)
        assert own is not None
        return own
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not a member of process_group")
    store = _compat.store_of(group)
    timeout = getattr(group, "timeout_seconds", None) or _compat.chosen_timeout(group)
    return connect(store, group.rank(), group.size(), device, timeout, lightweight=True)
