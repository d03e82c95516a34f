"""The process group that PyTorch calls. It unpacks each call's arguments, and queues it."""

# PyTorch calls the methods in one way, but its stubs declare them in several.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core import Communicator
from ...errors import ArgumentError, UnavailableError
from .. import _compat
from .._connect import choose_timeout, connect
from .._tensors import with_memory
from .collectives import Collectives
from .point_to_point import PointToPoint
from .work_queue import Call, Work, WorkQueue

_HOST = torch.device("cpu")


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _in_memory(value: Any) -> Any:
    return [_in_memory(each) for each in value] if type(value) is list else with_memory(value)


def _takes_sharded(method: Callable[..., Work]) -> Callable[..., Work]:
    """Gives a method whole views of sharded tensors, which only the caller's thread may read."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Work:
        return method(self, *map(_in_memory, args[:2]), *args[2:], **kwargs)

    return call


def _op(opts: Any) -> dist.ReduceOp:
    """Returns the operation in `opts`, which the group's own methods may pass bare."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if isinstance(op, dist.ReduceOp) and hasattr(op, "op") else dist.ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _each(method: Callable[..., None], *columns: Any, last: tuple[Any, ...] = ()) -> Call:
    """Returns a call of `method` for each row of `columns`, with `last` after the row."""

    def call(collectives: Collectives) -> None:
        for row in zip(*columns, strict=True):
            method(collectives, *row, *last)

    return call


class _NoBackend:
    """Answers what PyTorch asks of the C++ backend inside a group, which ours does not have."""

    supports_splitting = False
    supports_coalescing = False


@_compat.uncompiled_class
class ProcessGroupShardwise(dist.ProcessGroup):
    """A process group with one communicator for each device, which connects at its first use."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.timeout_seconds = choose_timeout(timeout)
        # How many collectives this rank has begun.
        self.collective_count = 0
        self._store = store
        self._name = ""
        self._queues: dict[torch.device, WorkQueue] = {}
        self._coalesced: list[Work] | None = None
        self._queue_for(_HOST).run(lambda _: None, [], in_background=False)  # This connects.

    def _connect(self, device: torch.device) -> Communicator:
        store = dist.PrefixStore(device.type, self._store)
        comm = connect(store, self.rank(), self.size(), device, self.timeout_seconds)
        if device == _HOST:
            self._p2p = PointToPoint(comm)
        else:
            self._p2p.use_gpu(comm)
        return comm

    def _queue_for(self, device: torch.device) -> WorkQueue:
        if device in self._queues:
            return self._queues[device]
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"a tensor is on {device}, but must be on the CPU or a CUDA GPU")
        return self._queues.setdefault(device, WorkQueue(lambda: self._connect(device)))

    def _run(
        self, call: Call, tensors: list[Tensor], opts: Any, like: list[Tensor] | None = None
    ) -> Work:
        """Queues a call whose results are `tensors`. Without any, `like` tells the device."""
        self.collective_count += 1
        some = tensors or like
        device = some[0].device if some else _HOST
        queue, is_async = self._queue_for(device), getattr(opts, "asyncOp", True)
        if is_async and device.type == "cuda":
            work = queue.run_on_side_stream(call, tensors, device)
        else:
            work = queue.run(call, tensors, in_background=is_async)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    @_takes_sharded
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, opts = _listed(tensors), opts if op is None else op
        return self._run(_each(Collectives.all_reduce, tensors, last=(_op(opts),)), tensors, opts)

    @_takes_sharded
    def broadcast(self, tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        tensors, opts = _listed(tensors), opts if root is None else root
        return self._run(_each(Collectives.broadcast, tensors, last=(_root(opts),)), tensors, opts)

    @_takes_sharded
    def reduce(self, tensors: Any, opts: Any) -> Work:
        call = _each(Collectives.reduce, tensors, last=(_op(opts), _root(opts)))
        return self._run(call, tensors, opts)

    @_takes_sharded
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._run(_each(Collectives.all_gather_list, outputs, inputs), outputs[0], opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        by_input = [list(column) for column in zip(*outputs, strict=True)]
        return self.allgather(by_input, inputs, opts)

    @_takes_sharded
    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self._run(lambda each: each.all_gather(output, own), [output], opts)

    @_takes_sharded
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(_each(Collectives.all_gather, outputs, inputs), outputs, opts)

    @_takes_sharded
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        call = _each(Collectives.reduce_scatter_list, outputs, inputs, last=(_op(opts),))
        return self._run(call, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    @_takes_sharded
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        call = _each(Collectives.reduce_scatter, outputs, inputs, last=(_op(opts),))
        return self._run(call, outputs, opts)

    @_takes_sharded
    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        own, root = outputs[0] if outputs else [], _root(opts)
        return self._run(lambda each: each.gather(own, inputs[0], root), own, opts, inputs)

    def gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.gather([[output]], [own], opts)

    @_takes_sharded
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        own, root = inputs[0] if inputs else [], _root(opts)
        return self._run(lambda each: each.scatter(outputs[0], own, root), outputs, opts)

    @_takes_sharded
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(lambda each: each.all_to_all_list(outputs, inputs), outputs, opts)

    @_takes_sharded
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        rows = list(output_rows), list(input_rows)
        return self._run(lambda each: each.all_to_all(output, whole, *rows), [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        for device, queue in list(self._queues.items()):
            if device.type == "cuda":
                queue.run(lambda each: each.comm.wait(), [], in_background=False)
        return self._run(Collectives.barrier, [], opts)

    @_takes_sharded
    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        return self._p2p.send(tensors, to, tag)

    @_takes_sharded
    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        return self._p2p.recv(tensors, source, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise UnavailableError("the shardwise backend receives only from a rank that is named")

    allreduce_coalesced = allreduce
    # The names that some of PyTorch's own callers still use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        for work in works:
            work.wait()
        return Work([])

    def _get_backend(self, device: torch.device) -> Any:
        return _NoBackend()

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch sets a group up, it takes devices for a sign of a backend in C++.
        if not _compat.is_registered(self):
            return []
        return [_HOST, torch.device("cuda")] if torch.cuda.is_available() else [_HOST]

    def getBackendName(self) -> str:
        return "shardwise"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def shutdown(self) -> None:
        for queue in self._queues.values():
            queue.close()

    def abort(self) -> None:
        for queue in self._queues.values():
            queue.abort()
