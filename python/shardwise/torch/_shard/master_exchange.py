"""Lets a rank read the other ranks' master shards while they do something else.

Masters change only in a step, which needs every rank, so between steps a read needs no agreement.
A rank that leaves early, as the others do while rank 0 saves, hands its shards to one that stays.
"""

import contextlib
import struct
import sys
import threading

import torch
from torch import Tensor

from ... import _exit
from ..._core import Communicator, RpcWorker
from ...errors import DeadlineError, Error, PeerError
from .._tensors import export, stream_of

# A tensor's number, and the position of an element in it.
Key = tuple[int, int]
_KEY = struct.Struct("<qq")
_CHUNK = 1 << 24  # Elements in a message.
_CALL_SECONDS = 600.0
# How long a rank that leaves waits for the others to leave too.
_PATIENCE_SECONDS = 3.0


class _Shelf:
    """The chunks that this rank has. The RPC thread calls it."""

    def __init__(self, chunks: dict[Key, Tensor]) -> None:
        self.chunks = chunks
        self.is_leaving = False
        gpus = [chunk.device for chunk in chunks.values() if chunk.is_cuda]
        # The program's stream may be waiting for the very rank that asks.
        self._stream = torch.cuda.Stream(gpus[0]) if gpus else None

    def read(self, caller: str, request: bytes) -> bytes:
        chunk = self.chunks.get(_KEY.unpack(request))
        if chunk is None:
            return b""
        data = bytearray(chunk.nbytes)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            torch.frombuffer(data, dtype=torch.float32).copy_(chunk)
        return bytes(data)

    def inherit(self, caller: str, message: bytes) -> bytes:
        """A message with no values only asks."""
        if message and not self.is_leaving:
            values = torch.frombuffer(bytearray(message), dtype=torch.float32, offset=_KEY.size)
            self.chunks.setdefault(_KEY.unpack_from(message), values)
        return b"" if self.is_leaving else b"taken"


class MasterExchange:
    def __init__(
        self, comm: Communicator, shards: list[tuple[Tensor, int]], group: range, *, lingers: bool
    ) -> None:
        """Collective. `shards` are this rank's, each with the position of its first element, and
        the ranks in `group` have the rest. With `lingers` reads may come at any time.
        """
        device = torch.device(comm.device)
        own = torch.tensor([[first, len(shard)] for shard, first in shards], device=device)
        spans = own.new_empty(comm.size, *own.shape)
        comm.all_gather(export(own), export(spans), stream=stream_of(device))
        comm.wait()
        self._spans = dict(zip(group, spans[group.start : group.stop].tolist(), strict=True))
        self._shelf = _Shelf(
            {
                (number, first + done): shard[done : done + _CHUNK]
                for number, (shard, first) in enumerate(shards)
                for done in range(0, len(shard), _CHUNK)
            }
        )
        handlers = {"read": self._shelf.read, "inherit": self._shelf.inherit}
        self._rpc = RpcWorker(comm, handlers, None, 1, _CALL_SECONDS, -1)
        self._names = self._rpc.names
        self._others = [name for rank, name in enumerate(self._names) if rank != comm.rank]
        self._lingers = lingers
        self._leaving: threading.Thread | None = None
        _exit.on_exit(self, MasterExchange._finish_at_exit)

    def read(self, number: int, flat: Tensor) -> None:
        """Fills `flat` with a whole tensor."""
        for rank, spans in self._spans.items():
            first, count = spans[number]
            for position in range(first, first + count, _CHUNK):
                chunk = self._find((number, position), self._names[rank])
                flat[position : position + len(chunk)] = chunk

    def _find(self, key: Key, owner: str) -> Tensor:
        for name in (owner, *self._others):
            if key in self._shelf.chunks:
                break
            with contextlib.suppress(PeerError):
                if data := self._rpc.call(name, "read", _KEY.pack(*key), None):
                    return torch.frombuffer(bytearray(data), dtype=torch.float32)
        if key not in self._shelf.chunks:
            raise PeerError(
                f"rank {self._names.index(owner)} has failed, and its fp32 weights are lost with "
                "it. model.state_dict(keep_vars=True) has the 16-bit ones."
            )
        return self._shelf.chunks[key]

    def leave(self) -> None:
        """Does not wait."""
        if self._leaving is None:
            self._shelf.is_leaving = True
            self._leaving = threading.Thread(target=self._leave, name="shardwise", daemon=True)
            self._leaving.start()

    def _finish_at_exit(self) -> None:
        self._lingers &= not hasattr(sys, "last_value")
        self.leave()
        assert self._leaving is not None
        self._leaving.join()

    def _leave(self) -> None:
        try:
            if self._lingers:
                self._rpc.shutdown(_PATIENCE_SECONDS)
        except DeadlineError:
            any(self._bequeath(name) for name in self._others)
        except PeerError:
            pass  # All have come, except some that had gone already.
        finally:
            self._rpc.close()
            self._shelf.chunks.clear()

    def _bequeath(self, heir: str) -> bool:
        requests = [_KEY.pack(*key) for key in list(self._shelf.chunks)]
        try:
            return bool(self._rpc.call(heir, "inherit", b"", None)) and all(
                self._rpc.call(heir, "inherit", each + self._shelf.read(heir, each), None)
                for each in requests
            )
        except Error:
            return False
