"""Communicators for the ranks of a torch.distributed group."""

import os
import queue
import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._core import Communicator
from ..errors import ArgumentError
from ..protocols import Array
from . import _compat

Group = dist.ProcessGroup | Communicator | None


class _Store:
    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


class _Gloo:
    """Gloo's messages end only in a blocking wait, so each one in flight has a thread."""

    _IDLE_SECONDS = 5.0

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float | None) -> None:
        # Gloo connects before there is a communicator to ask.
        text = os.environ.get("SHARDWISE_TIMEOUT") or "600"
        try:
            limit = timeout or float(text)
        except ValueError:
            raise ArgumentError(f'SHARDWISE_TIMEOUT is "{text}", which is not a number') from None
        self._gloo: Any = dist.ProcessGroupGloo(
            store, rank, size, timedelta(seconds=min(limit, 1e8))
        )
        self._messages: queue.SimpleQueue[tuple[Any, Future[None]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def send(self, data: Array, to: int, tag: int) -> Future[None]:
        return self._await(self._gloo.send([torch.from_dlpack(data)], to, tag))

    def receive(self, data: Array, source: int, tag: int) -> Future[None]:
        return self._await(self._gloo.recv([torch.from_dlpack(data)], source, tag))

    def _await(self, work: Any) -> Future[None]:
        future: Future[None] = Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="shardwise-gloo", daemon=True).start()
        self._messages.put((work, future))
        return future

    def _serve(self) -> None:
        while True:
            try:
                work, future = self._messages.get(timeout=self._IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            try:
                work.wait(timedelta(days=365))  # The deadline is ours, which names the late rank.
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)
            del work, future
            self._idle.release()


def _spans_machines() -> bool:
    here, everywhere = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return bool(here and everywhere and int(here) < int(everywhere))


def connect(
    store: dist.Store,
    rank: int,
    size: int,
    device: torch.device,
    timeout: float | None,
    *,
    lightweight: bool = False,
) -> Communicator:
    """Collective. A store can be used again, for one communicator after another."""
    own = dist.PrefixStore(f"shardwise/{store.add(f'shardwise/count/{rank}', 1)}", store)
    uses_gloo = device.type == "cpu" and size > 1 and _spans_machines()
    return Communicator(
        str(device),
        rank=rank,
        size=size,
        timeout=timeout,
        store=None if uses_gloo else _Store(own),
        transport=_Gloo(own, rank, size, timeout) if uses_gloo else None,
        lightweight=lightweight,
    )


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


def communicator(group: Group, device: torch.device) -> Communicator:
    """A new one for the ranks of `group`, or of the default group, or of the launcher.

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
    store, timeout = _compat.store_of(group), getattr(group, "timeout", None)
    return connect(store, group.rank(), group.size(), device, timeout, lightweight=True)
