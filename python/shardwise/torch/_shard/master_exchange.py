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
from .._tensors import gather_rows

# A tensor's number, and the position of an element in it.
Key = tuple[int, int]
_KEY = struct.Struct("<qq")
_CHUNK = 1 << 24  # Elements in a message.
_CALL_SECONDS = 600.0
# How long a rank that leaves waits for the others to leave too.
_EXIT_WAIT_SECONDS = 3.0


class _ChunkServer:
    """Serves the chunks of master weights that this rank has, on the RPC thread."""

    def __init__(self, shards: list[tuple[Tensor, int]]) -> None:
        self.chunks: dict[Key, Tensor] = {}
        for number, (shard, first) in enumerate(shards):
            for done in range(0, len(shard), _CHUNK):
                self.chunks[number, first + done] = shard[done : done + _CHUNK]
        self.is_leaving = False
        gpus = [chunk.device for chunk in self.chunks.values() if chunk.is_cuda]
        # The program's stream may be waiting for the very rank that asks.
        self._stream = torch.cuda.Stream(gpus[0]) if gpus else None

    def read(self, caller: str, request: bytes) -> bytes:
        """Returns the chunk with the requested key, or nothing if this rank lacks it."""
        chunk = self.chunks.get(_KEY.unpack(request))
        if chunk is None:
            return b""
        data = bytearray(chunk.nbytes)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            torch.frombuffer(data, dtype=torch.float32).copy_(chunk)
        return bytes(data)

    def adopt(self, caller: str, message: bytes) -> bytes:
        """Keeps a leaving rank's chunk, unless this rank is leaving too and so returns nothing.

        An empty message only asks whether it would.
        """
        if message and not self.is_leaving:
            values = torch.frombuffer(bytearray(message), dtype=torch.float32, offset=_KEY.size)
            self.chunks.setdefault(_KEY.unpack_from(message), values)
        return b"" if self.is_leaving else b"taken"


class MasterExchange:
    def __init__(
        self,
        comm: Communicator,
        shards: list[tuple[Tensor, int]],
        group: range,
        *,
        serves_at_exit: bool,
    ) -> None:
        """Collective.

        Args:
            shards: This rank's shards, each with the position of its first element.
            group: The ranks that have all the shards between them.
            serves_at_exit: Whether other ranks may still read after this one is done.
        """
        own = [[first, len(shard)] for shard, first in shards]
        spans = gather_rows(comm, torch.tensor(own, device=comm.device))
        comm.wait()
        self._spans = dict(zip(group, spans[group.start : group.stop].tolist(), strict=True))
        self._server = _ChunkServer(shards)
        handlers = {"read": self._server.read, "adopt": self._server.adopt}
        self._rpc = RpcWorker(comm, handlers, None, 1, _CALL_SECONDS, -1)
        self._names = self._rpc.names
        self._others = [name for rank, name in enumerate(self._names) if rank != comm.rank]
        self._serves_at_exit = serves_at_exit
        self._leaving: threading.Thread | None = None
        _exit.on_exit(self, MasterExchange._finish_at_exit)

    def read(self, number: int, flat: Tensor) -> None:
        """Fills `flat` with all ranks' shards of the tensor with this number."""
        for rank, spans in self._spans.items():
            first, count = spans[number]
            for position in range(first, first + count, _CHUNK):
                chunk = self._find((number, position), self._names[rank])
                flat[position : position + len(chunk)] = chunk

    def _find(self, key: Key, owner: str) -> Tensor:
        """Returns a chunk from this rank, from its owner, or from the rank that has adopted it."""
        for name in (owner, *self._others):
            if key in self._server.chunks:
                break
            with contextlib.suppress(PeerError):
                if data := self._rpc.call(name, "read", _KEY.pack(*key), None):
                    return torch.frombuffer(bytearray(data), dtype=torch.float32)
        if key not in self._server.chunks:
            raise PeerError(
                f"rank {self._names.index(owner)} has failed, and its fp32 weights are lost with "
                "it. model.state_dict(keep_vars=True) has the 16-bit ones."
            )
        return self._server.chunks[key]

    def leave(self) -> None:
        """Begins to stop serving, in the background."""
        if self._leaving is None:
            self._server.is_leaving = True
            self._leaving = threading.Thread(target=self._leave, name="shardwise", daemon=True)
            self._leaving.start()

    def _finish_at_exit(self) -> None:
        self._serves_at_exit &= not hasattr(sys, "last_value")
        self.leave()
        assert self._leaving is not None
        self._leaving.join()

    def _leave(self) -> None:
        try:
            if self._serves_at_exit:
                self._rpc.shutdown(_EXIT_WAIT_SECONDS)
        except DeadlineError:
            for name in self._others:
                if self._hand_over(name):
                    break
        except PeerError:
            pass  # No rank is left to read: the others are leaving too, or have gone.
        finally:
            self._rpc.close()
            self._server.chunks.clear()

    def _hand_over(self, worker: str) -> bool:
        """Sends all chunks to another rank, and returns whether it has kept them."""
        requests = [_KEY.pack(*key) for key in list(self._server.chunks)]
        try:
            return bool(self._rpc.call(worker, "adopt", b"", None)) and all(
                self._rpc.call(worker, "adopt", each + self._server.read(worker, each), None)
                for each in requests
            )
        except Error:
            return False
