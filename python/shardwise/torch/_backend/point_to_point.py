"""The backend's sends and receives, which are the library's tagged messages.

A group's GPUs connect in its first CUDA collective, which needs all ranks. Two ranks must not wait
for a third, so until then their CUDA tensors are staged through the host.
"""

import threading
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ..._core import Communicator, Request
from ...errors import ArgumentError, DeadlineError, Error
from .._compat import uncompiled_class
from .._tensors import copy_into, copy_of, dense, export, stream_of
from .collectives import dense_output
from .work_queue import Progress, Work, future_of

# PyTorch's tags have 32 bits. As with NCCL, messages between GPUs ignore theirs.
_STAGED_TAG = 1 << 32


class StagedCounts:
    """Decides which messages between GPUs are staged, so that both of their ends agree.

    One end may be posted before the GPUs connect and the other after. So on connecting, the ranks
    find out how many messages either end of each pair has posted, and that many are staged.
    """

    def __init__(self) -> None:
        self._posted: Counter[tuple[int, int]] = Counter()
        self._limits: dict[tuple[int, int], int] | None = None

    def is_next_staged(self, source: int, to: int) -> bool:
        self._posted[source, to] += 1
        return self._limits is None or self._posted[source, to] <= self._limits.get((source, to), 0)

    def agree(self, comm: Communicator) -> None:
        """Collective and blocking."""
        device = torch.device(comm.device)

        def maximum(values: Tensor) -> Tensor:
            values = values.to(device)
            comm.all_reduce(export(values), op="max", stream=stream_of(device))
            return values.cpu()

        self._limits = {}
        if not maximum(torch.tensor([len(self._posted)], device="cpu")):
            return
        counts = torch.zeros(comm.size, comm.size, dtype=torch.int64, device="cpu")
        for pair, count in self._posted.items():
            counts[pair] = count
        counts = maximum(counts)
        self._limits = {(a, b): int(counts[a, b]) for a, b in counts.nonzero().tolist()}


@uncompiled_class
class MessageWork(Work):
    """The handle of a send or a receive. `after` copies what was received to where it belongs."""

    def __init__(
        self, tensors: list[Tensor], source: int, requests: list[Request], after: Callable[[], None]
    ) -> None:
        super().__init__([])
        self._tensors, self.source, self._requests = tensors, source, requests
        self._after: Callable[[], None] | None = after
        self._lock = threading.Lock()

    def _finish(self, seconds: float | None) -> bool:
        if not all(request.wait(seconds) for request in self._requests):
            return False
        with self._lock:
            if self._after is not None:
                self._after()
                self._after = None
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._finish(timeout.total_seconds() if timeout else None):
            raise DeadlineError(f"the work is still running after {timeout}")
        return True

    def is_completed(self) -> bool:
        try:
            return self._finish(0)
        except Error:
            return True

    def exception(self) -> BaseException | None:
        try:
            self._finish(0)
        except Error as error:
            return error
        return None

    def get_future(self) -> Any:
        def wait_for_future(progress: Progress) -> None:
            try:
                self.wait()
            except Error as error:
                return progress.set_exception(error)
            progress.set_result(None)

        if self._future is None:
            self._future = future_of(progress := Progress(), self._tensors)
            threading.Thread(target=wait_for_future, args=[progress], daemon=True).start()
        return self._future


class PointToPoint:
    def __init__(self, host: Communicator) -> None:
        self._host = host
        self._gpu: Communicator | None = None
        self._staged = StagedCounts()
        self._lock = threading.Lock()

    def use_gpu(self, comm: Communicator) -> None:
        """Takes the group's CUDA communicator, once it has connected. Collective."""
        with self._lock:
            if self._gpu is None:
                self._staged.agree(comm)
                self._gpu = comm

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        requests = []
        for tensor in tensors:
            comm, own_tag = self._route(tensor, self._host.rank, to, tag)
            values = dense(tensor)
            if own_tag == _STAGED_TAG:
                values = copy_of(values, "cpu", values.dtype)
            stream = stream_of(values.device)
            requests.append(comm.isend(export(values), to, tag=own_tag, stream=stream))
        return MessageWork(tensors, self._host.rank, requests, lambda: None)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        requests, buffers = [], []
        for tensor in tensors:
            values = dense_output(tensor)
            comm, own_tag = self._route(tensor, source, self._host.rank, tag)
            if own_tag == _STAGED_TAG:
                values = torch.empty_like(values, device="cpu")
            stream = stream_of(values.device)
            requests.append(comm.irecv(export(values), source, tag=own_tag, stream=stream))
            buffers.append(values)

        def copy_back() -> None:
            for tensor, values in zip(tensors, buffers, strict=True):
                copy_into(tensor, values)
                if tensor.is_cuda and values is not tensor:  # Any stream may use it next.
                    torch.cuda.current_stream(tensor.device).synchronize()

        return MessageWork(tensors, source, requests, copy_back)

    def _route(self, tensor: Tensor, source: int, to: int, tag: int) -> tuple[Communicator, int]:
        """Returns the communicator and the tag that carry a message."""
        if source == to:
            raise ArgumentError(f"rank {to} cannot send to itself")
        if not tensor.is_cuda:
            return self._host, tag % _STAGED_TAG
        with self._lock:
            if self._staged.is_next_staged(source, to) or self._gpu is None:
                return self._host, _STAGED_TAG
            return self._gpu, 0
