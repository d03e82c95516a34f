"""Connects two ranks of a group, with no help from a third.

The group's store will not do: rank 0 usually serves it, and may have left by then. Nor does it
tell when the other rank is gone. So each of the two sends the other its keys by RPC, in JSON.
"""

import json
import time
from collections import deque
from collections.abc import Callable

import torch

from ... import _exit
from ..._core import Communicator, RpcCall, RpcWorker
from ...errors import PeerError

_SECONDS_BETWEEN_PINGS = 0.1  # Each takes the GIL from the other rank.


class PairRendezvous:
    def __init__(self, comm: Communicator, timeout: float) -> None:
        """Collective."""
        self._timeout = timeout
        self._inboxes: dict[str, dict[str, bytes]] = {}
        # With one thread, messages arrive in the order in which they were sent.
        self._rpc = RpcWorker(comm, {"deliver": self._deliver}, None, 1, timeout, -1)
        self._workers = self._rpc.names
        _exit.on_exit(self, PairRendezvous.close)

    def connect(self, name: str, peer: int, rank: int, device: torch.device) -> Communicator:
        """Returns a communicator of two: this process as `rank`, and the group's rank `peer`.

        The peer must call this with the same `name`.
        """

        def send(entries: dict[str, bytes]) -> RpcCall:
            text = json.dumps([name, {key: value.hex() for key, value in entries.items()}])
            return self._rpc.start(self._workers[peer], "deliver", text.encode(), None)

        store = _PairStore(send, self._inboxes.setdefault(name, {}))
        comm = Communicator(str(device), rank=rank, size=2, timeout=self._timeout, store=store)
        del self._inboxes[name]
        return comm

    def close(self) -> None:
        self._rpc.close()

    def _deliver(self, caller: str, data: bytes) -> bytes:
        name, entries = json.loads(data)
        for key, value in entries.items():
            self._inboxes.setdefault(name, {})[key] = bytes.fromhex(value)
        return b""


class _PairStore:
    """A store for two ranks, each of which reads only what the other has set. It never waits."""

    def __init__(
        self, send: Callable[[dict[str, bytes]], RpcCall], inbox: dict[str, bytes]
    ) -> None:
        self._send, self._inbox = send, inbox
        self._unanswered: deque[RpcCall] = deque()
        self._next_ping = time.monotonic() + _SECONDS_BETWEEN_PINGS

    def set(self, key: str, value: bytes) -> None:
        self._unanswered.append(self._send({key: value}))

    def get(self, key: str) -> bytes | None:
        if key not in self._inbox:
            self._check_peer()
        return self._inbox.get(key)

    def _check_peer(self) -> None:
        """Raises if the other rank is gone, which a regular empty message finds out."""
        try:
            while self._unanswered and self._unanswered[0].wait(0) is not None:
                self._unanswered.popleft()
        except PeerError as error:
            raise PeerError("the other rank has left the group or died") from error
        if not self._unanswered and time.monotonic() > self._next_ping:
            self._unanswered.append(self._send({}))
            self._next_ping = time.monotonic() + _SECONDS_BETWEEN_PINGS
