"""Communicators for the ranks of a torch.distributed group."""

import contextlib
import os
import queue
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._core import Communicator
from ..errors import ArgumentError, PeerError
from ..protocols import Array
from . import _compat
from ._tensors import export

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


@contextlib.contextmanager
def _gloo_on(interface: str | None) -> Iterator[None]:
    """Has Gloo use `interface`, and not the address of the host's name, which may be loopback."""
    before = os.environ.get("GLOO_SOCKET_IFNAME")
    if interface and (not before or os.environ.get("SHARDWISE_INTERFACE")):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        if before is not None:
            os.environ["GLOO_SOCKET_IFNAME"] = before


class _GlooTransport:
    """A `shardwise.protocols.Transport` over Gloo.

    Gloo's messages end only in a blocking wait, so each one in flight has a thread.
    """

    _IDLE_SECONDS = 5.0

    def __init__(self, store: dist.Store, comm: Communicator, timeout: float | None) -> None:
        # The store may still have the keys of an attempt that torchrun has restarted.
        prefix = torch.tensor(secrets.randbits(63), device="cpu")
        comm.broadcast(export(prefix))
        own = dist.PrefixStore(f"shardwise/gloo/{int(prefix)}", store)
        seconds = min(timeout or _timeout_in_environment() or 600, 1e8)
        limit = timedelta(seconds=seconds)
        with _gloo_on(comm.interface):
            self._gloo: Any = dist.ProcessGroupGloo(own, comm.rank, comm.size, limit)
        self._messages: queue.SimpleQueue[tuple[Any, Future[None]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def send(self, data: Array, to: int, tag: int) -> Future[None]:
        return self._start(self._gloo.send, data, to, tag)

    def receive(self, data: Array, source: int, tag: int) -> Future[None]:
        return self._start(self._gloo.recv, data, source, tag)

    def _start(self, method: Any, data: Array, peer: int, tag: int) -> Future[None]:
        tensors = [torch.from_dlpack(data)]
        try:
            work = method(tensors, peer, tag)
        except RuntimeError as error:  # Gloo has no other kind for a connection that is closed.
            raise PeerError(str(error)) from error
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
                work.wait(timedelta(days=365))  # The library's own timeout names the late rank.
            except Exception as error:
                future.set_exception(PeerError(str(error)))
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
    """Creates a communicator through a store, which can serve one after another. Collective."""
    options: dict[str, Any] = dict(rank=rank, size=size, timeout=timeout, lightweight=lightweight)
    comm = Communicator(str(device), store=_Store(store), **options)
    if device.type != "cpu" or size == 1 or not _spans_machines():
        return comm
    with comm:
        gloo = _GlooTransport(store, comm, timeout)
        return Communicator("cpu", transport=gloo, **options)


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
