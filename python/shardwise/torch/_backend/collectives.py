"""Collectives on any tensors: of every type, strided, sparse or in lists of uneven sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..._core import Communicator
from ...errors import ArgumentError
from .._tensors import NATIVE, copy_into, copyable, dense, export, stream_of, widened

_NAMES: dict[Any, str] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}
_ON_BOOLS = {"sum": "max", "prod": "min", "min": "min", "max": "max"}
_BITWISE: dict[Any, Any] = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a flat copy of the tensors, one after another."""
    return torch.cat([copyable(dense(tensor).detach()).reshape(-1) for tensor in tensors])


def _split_into(joined: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copies the pieces of a flat tensor into `tensors`, as the reverse of `_joined`."""
    for tensor, values in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
        copy_into(tensor, values)


def _have_one_size(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _dense_output(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise ArgumentError(f"only all_reduce takes a tensor of layout {tensor.layout}")
    return dense(tensor)


class Collectives:
    """One communicator's collectives. They block on the host, and use a GPU's current stream."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._device = torch.device(comm.device)

    @property
    def _stream(self) -> int | None:
        return stream_of(self._device)

    def _check_list(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self.comm.size:
            raise ArgumentError(f"the list has {len(tensors)} tensors for {self.comm.size} ranks")

    def barrier(self) -> None:
        self.comm.barrier(stream=self._stream)
        self.comm.wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        values = _dense_output(tensor)
        self.comm.broadcast(export(values), root=root, stream=self._stream)
        if self.comm.rank != root:
            copy_into(tensor, values)

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        values, name = _dense_output(tensor), _NAMES.get(op.op)
        if name and values.dtype in NATIVE:
            self.comm.all_reduce(export(values), op=name, stream=self._stream)
        else:
            values = self._emulate_all_reduce(values.detach(), op)
        copy_into(tensor, values)

    def _emulate_all_reduce(self, values: Tensor, op: ReduceOp) -> Tensor:
        """Reduces with a type or an operation that the library lacks. It may overwrite `values`."""
        name = _NAMES.get(op.op, "")
        if op.op in _BITWISE:
            rows = values.new_empty(self.comm.size, *values.shape)
            self.all_gather(rows, values)
            combined: Tensor = functools.reduce(_BITWISE[op.op], rows)
            return combined
        if op.op == ReduceOp.PREMUL_SUM:
            values, name = values * op.__getstate__()[1], "sum"  # type: ignore[index]
        if values.is_complex() and name in ("sum", "avg"):
            real = torch.view_as_real(values)
            self.comm.all_reduce(export(real), op=name, stream=self._stream)
            return values
        if values.dtype == torch.bool:
            name = _ON_BOOLS.get(name, "")
        is_too_wide = values.dtype == torch.uint64 and name not in ("sum", "prod")
        if not name or values.is_complex() or is_too_wide:
            raise ArgumentError(f"{op.op} is not defined for {values.dtype}")
        wide = values.to(widened(values.dtype))
        self.comm.all_reduce(export(wide), op=name, stream=self._stream)
        return wide

    def _all_reduce_sparse(self, tensor: Tensor, op: ReduceOp) -> None:
        """Sums by gathering all ranks' entries. An index stays even if its values cancel."""
        if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise ArgumentError(f"{op.op} is not defined for sparse tensors")
        own = tensor.detach().coalesce()
        indices, values = own.indices().T, own.values()
        counts = indices.new_empty(self.comm.size)
        self.all_gather(counts, indices.new_tensor([len(values)]))
        joined = []
        for rows in (indices, values):
            every = [rows.new_empty(count, *rows.shape[1:]) for count in counts.tolist()]
            self.all_gather_list(every, rows)
            joined.append(torch.cat(every))
        indices, values = joined
        result = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)
        if op.op == ReduceOp.AVG:
            result = result.coalesce() / self.comm.size
        with torch.no_grad():
            tensor.copy_(result.coalesce())

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> None:
        values, name = _dense_output(tensor), _NAMES.get(op.op)
        if name and values.dtype in NATIVE:
            self.comm.reduce(export(values), op=name, root=root, stream=self._stream)
        else:
            values = self._emulate_all_reduce(values.detach().clone(), op)
        if self.comm.rank == root:
            copy_into(tensor, values)

    def reduce_scatter(self, output: Tensor, whole: Tensor, op: ReduceOp) -> None:
        send, recv, name = dense(whole), _dense_output(output), _NAMES.get(op.op)
        if name and send.dtype in NATIVE:
            self.comm.reduce_scatter(export(send), export(recv), op=name, stream=self._stream)
            return copy_into(output, recv)
        combined = self._emulate_all_reduce(send.detach().clone(), op)
        copy_into(output, combined.view(self.comm.size, output.numel())[self.comm.rank])

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp) -> None:
        self._check_list(inputs)
        whole = _joined(inputs)
        if _have_one_size(inputs):
            return self.reduce_scatter(output, whole, op)
        self.all_reduce(whole, op)
        copy_into(output, whole.split([tensor.numel() for tensor in inputs])[self.comm.rank])

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        recv = _dense_output(output)
        self.comm.all_gather(export(dense(own)), export(recv), stream=self._stream)
        copy_into(output, recv)

    def all_gather_list(self, outputs: Sequence[Tensor], own: Tensor) -> None:
        self._check_list(outputs)
        if _have_one_size(outputs):
            whole = own.new_empty(self.comm.size * outputs[0].numel())
            self.all_gather(whole, own)
            return _split_into(whole, outputs)
        copy_into(outputs[self.comm.rank], own)
        for root, output in enumerate(outputs):
            self.broadcast(output, root)

    def gather(self, outputs: Sequence[Tensor], own: Tensor, root: int) -> None:
        """Gathers each rank's `own` into the root's `outputs`, which may also be one tensor."""
        is_root = self.comm.rank == root
        if outputs and not _have_one_size(outputs):
            raise ArgumentError("the tensors of a gather must have one size")
        whole = own.new_empty(sum(output.numel() for output in outputs))
        recv = export(whole) if is_root else None
        self.comm.gather(export(dense(own)), recv, root=root, stream=self._stream)
        if is_root:
            _split_into(whole, outputs)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        send, recv = None, _dense_output(output)
        if self.comm.rank == root:
            self._check_list(inputs)
            if not _have_one_size(inputs):
                raise ArgumentError("the tensors of a scatter must have one size")
            send = export(_joined(inputs))
        self.comm.scatter(send, export(recv), root=root, stream=self._stream)
        copy_into(output, recv)

    def all_to_all(
        self, output: Tensor, whole: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> None:
        send, recv = dense(whole), _dense_output(output)
        # Some ranks may give sizes and others not, so both cases take the same path.
        self.all_to_all_list(self._split(recv, output_rows), self._split(send, input_rows))
        copy_into(output, recv)

    def _split(self, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
        if rows:
            return torch.split(tensor.detach(), rows)
        if tensor.numel() % self.comm.size:
            raise ArgumentError(f"{self.comm.size} ranks cannot share {tensor.numel()} elements")
        return tensor.detach().view(self.comm.size, tensor.numel() // self.comm.size).unbind()

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._check_list(outputs)
        self._check_list(inputs)
        rank, size = self.comm.rank, self.comm.size
        received = [tensor.new_empty(tensor.shape) for tensor in outputs]  # They may be the inputs.
        for distance in range(size):
            to, source = (rank + distance) % size, (rank - distance) % size
            send, recv = export(dense(inputs[to])), export(received[source])
            self.comm.send_recv(send, to, recv, source, stream=self._stream)
        for output, values in zip(outputs, received, strict=True):
            copy_into(output, values)

    def send(self, tensor: Tensor, to: int) -> None:
        self.comm.send(export(dense(tensor)), to, stream=self._stream)

    def recv(self, tensor: Tensor, source: int) -> None:
        values = _dense_output(tensor)
        self.comm.recv(export(values), source, stream=self._stream)
        copy_into(tensor, values)
