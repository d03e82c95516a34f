"""Lets a rank read optimizer state that another keeps as Python objects, at any time."""

import contextlib
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _exit
from ..._core import Communicator, RpcWorker
from .._objects import from_bytes, to_bytes
from .rule import describe_keys

_CALL_SECONDS = 600.0


class StateServer:
    def __init__(self, comm: Communicator, state_of: Callable[[str], dict[str, Any]]) -> None:
        """Collective. `state_of` gives the state of one of this rank's parameters, by its name."""
        if comm.size == 1:
            return
        device = torch.device(comm.device)
        # The program's stream may be waiting for the very rank that asks.
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None

        def answer(caller: str, request: bytes) -> bytes:
            name, key = json.loads(request)
            state = state_of(name)
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                return to_bytes(describe_keys(state) if key is None else state[key])

        self._rpc = RpcWorker(comm, {"state": answer}, None, 1, _CALL_SECONDS, -1)
        weakref.finalize(self, self._rpc.close).atexit = False
        _exit.on_exit(self, lambda server: server._rpc.close())

    def value(self, rank: int, name: str, key: str | None) -> Any:
        request = json.dumps([name, key]).encode()
        return from_bytes(self._rpc.call(self._rpc.names[rank], "state", request, None))

    def keys(self, rank: int, name: str) -> dict[str, bool]:
        return dict(self.value(rank, name, None))
