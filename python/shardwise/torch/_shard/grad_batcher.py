"""Gives an engine its gradients a bucket at a time, since on a GPU each call costs a launch."""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..._core import Engine
from .. import _compat
from .._tensors import current_stream, dense, export, stream_of
from .params import ParamInfo

# Gradients wait only until they have this many bytes, since they take memory meanwhile. On the CPU
# a large one is best copied at once, while it is in the cache.
_MAX_BYTES = {"cuda": 32 << 20, "cpu": 256 << 10}


class GradBatcher:
    """Collects gradients until their bucket is complete or they are large enough."""

    def __init__(self, engine: Engine, trained: list[ParamInfo], device: torch.device) -> None:
        self._engine = engine
        self._device = device
        self._has_streams = device.type == "cuda"
        self._max_bytes = _MAX_BYTES[device.type]
        self._bucket_of = {info: engine.grad_bucket(info.index) for info in trained}
        self._bucket_sizes = Counter(self._bucket_of.values())
        # How many gradients each bucket has yet to get in this pass.
        self._missing = dict(self._bucket_sizes)
        self._waiting: list[tuple[int, Any]] = []
        self._waiting_bytes = 0
        # The stream that the waiting gradients were computed on.
        self._stream: torch.cuda.Stream | None = None
        # At stage 3 the release of a unit says that its gradients are complete.
        self._declares_ready = engine.stage < 3

    def add(self, info: ParamInfo, gradient: Tensor) -> None:
        if self._has_streams and (stream := current_stream(self._device)) != self._stream:
            self.flush()
            self._stream = stream
        values = dense(gradient)
        self._waiting.append((info.indices[0], export(values)))
        for tied in info.indices[1:]:
            self._waiting.append((tied, None))
        self._waiting_bytes += values.nbytes
        bucket = self._bucket_of[info]
        self._missing[bucket] -= 1
        if self._missing[bucket] == 0 or self._waiting_bytes >= self._max_bytes:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return
        has_moved = current_stream(self._device) != self._stream
        with torch.cuda.stream(self._stream) if has_moved else contextlib.nullcontext():
            stream = stream_of(self._device)
            with _compat.profiled("reduce gradients" if self._declares_ready else "take gradients"):
                self._engine.add_grads(waiting, ready=self._declares_ready, stream=stream)

    def end_pass(self) -> None:
        self._missing = dict(self._bucket_sizes)
        self.flush()
