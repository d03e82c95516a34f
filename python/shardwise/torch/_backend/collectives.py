"""Collectives on any tensors: of every type, strided, sparse or in lists of uneven sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..._core import Communicator
from ...errors import ArgumentError
from .._tensors import copy_into, copyable, dense, export, name_of, stream_of, widened

_NAMES: dict[Any, str] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a flat copy of the tensors, one after another."""
    return torch.cat([copyable(dense(tensor).detach()).reshape(-1) for tensor in tensors])


def _split_into(joined: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copies the pieces of a flat tensor into `tensors`, as the reverse of `_joined`."""
    for tensor, values in zip(tensors, joined.split(_sizes(tensors)), strict=True):
        copy_into(tensor, values)


def _have_one_size(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def dense_output(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise ArgumentError(f"only all_reduce takes a tensor of layout {tensor.layout}")
    return dense(tensor)


def _native_name(dtype: torch.dtype, op: ReduceOp) -> str | None:
    """Returns the library's name for `op`, if it has it and can reduce values of `dtype`."""
    is_other_float8 = dtype.is_floating_point and dtype.itemsize == 1 and dtype not in _FLOAT8
    return None if dtype.is_complex or is_other_float8 else _NAMES.get(op.op)


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class Collectives:
    """One communicator's collectives. They block on the host, and use a GPU's current stream."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._device = torch.device(comm.device)

    @property
    def _stream(self) -> int | None:
        return stream_of(self._device)

    def _numbers(self, tensor: Tensor) -> Any:
        """Exports a dense tensor for a reduction. `export` alone gives 8-bit floats as bytes."""
        if tensor.dtype not in _FLOAT8:
            return export(tensor)
        return self.comm.view_bytes_as(export(tensor), name_of(tensor.dtype))

    def _check_list(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self.comm.size:
            raise ArgumentError(f"the list has {len(tensors)} tensors for {self.comm.size} ranks")

    def barrier(self) -> None:
        self.comm.barrier(stream=self._stream)
        self.comm.wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        values = dense_output(tensor)
        self.comm.broadcast(export(values), root=root, stream=self._stream)
        if self.comm.rank != root:
            copy_into(tensor, values)

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        values = dense_output(tensor)
        if name := _native_name(values.dtype, op):
            self.comm.all_reduce(self._numbers(values), op=name, stream=self._stream)
        else:
            values = self._emulate_all_reduce(values.detach(), op)
        copy_into(tensor, values)

    def _emulate_all_reduce(self, values: Tensor, op: ReduceOp) -> Tensor:
        """Reduces with a type or an operation that the library lacks. It may overwrite `values`."""
        name = _NAMES.get(op.op, "")
        if op.op == ReduceOp.PREMUL_SUM:  # Its factor may be a tensor, and differ by rank.
            values, name = values * op.__getstate__()[1], "sum"  # type: ignore[index]
        if values.is_complex() and name in ("sum", "avg"):
            real = torch.view_as_real(values)
            self.comm.all_reduce(export(real), op=name, stream=self._stream)
            return values
        if not name or values.is_complex():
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
        values = dense_output(tensor)
        if name := _native_name(values.dtype, op):
            self.comm.reduce(self._numbers(values), op=name, root=root, stream=self._stream)
        else:
            values = self._emulate_all_reduce(values.detach().clone(), op)
        if self.comm.rank == root:
            copy_into(tensor, values)

    def reduce_scatter(self, output: Tensor, whole: Tensor, op: ReduceOp) -> None:
        send, recv = dense(whole), dense_output(output)
        if name := _native_name(send.dtype, op):
            self.comm.reduce_scatter(
                self._numbers(send), self._numbers(recv), op=name, stream=self._stream
            )
            return copy_into(output, recv)
        combined = self._emulate_all_reduce(send.detach().clone(), op)
        copy_into(output, combined.view(self.comm.size, output.numel())[self.comm.rank])

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: ReduceOp) -> None:
        self._check_list(inputs)
        whole = _joined(inputs)
        if inputs[0].dtype.itemsize == 1:  # Some such types are joined as bytes.
            whole = whole.view(inputs[0].dtype)
        if _have_one_size(inputs):
            return self.reduce_scatter(output, whole, op)
        if name := _native_name(whole.dtype, op):
            recv = dense_output(output)
            self.comm.reduce_scatter_v(
                self._numbers(whole),
                self._numbers(recv),
                _sizes(inputs),
                op=name,
                stream=self._stream,
            )
            return copy_into(output, recv)
        self.all_reduce(whole, op)
        copy_into(output, whole.split(_sizes(inputs))[self.comm.rank])

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        recv = dense_output(output)
        self.comm.all_gather(export(dense(own)), export(recv), stream=self._stream)
        copy_into(output, recv)

    def all_gather_list(self, outputs: Sequence[Tensor], own: Tensor) -> None:
        self._check_list(outputs)
        sizes = _sizes(outputs)
        whole = own.new_empty(sum(sizes))
        if _have_one_size(outputs):
            self.all_gather(whole, own)
        else:
            self.comm.all_gather_v(export(dense(own)), export(whole), sizes, stream=self._stream)
        _split_into(whole, outputs)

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
        send, recv = None, dense_output(output)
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
        send, recv = dense(whole), dense_output(output)
        if send.untyped_storage().data_ptr() == recv.untyped_storage().data_ptr():
            send = copyable(send.detach()).clone()
        # Some ranks may give sizes and others not, so both cases take the same path.
        sent, received = self._counts(send, input_rows), self._counts(recv, output_rows)
        self.comm.all_to_all_v(export(send), export(recv), sent, received, stream=self._stream)
        copy_into(output, recv)

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Returns each rank's number of elements, given its number of rows or else equal shares."""
        size, length = self.comm.size, len(tensor) if tensor.dim() else 1
        if not rows and length % size:
            raise ArgumentError(f"{size} ranks cannot share {length} rows equally")
        rows = rows or [length // size] * size
        if len(rows) != size or min(rows) < 0 or sum(rows) != length:
            raise ArgumentError(f"the split sizes {rows} do not give {length} rows to {size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._check_list(outputs)
        self._check_list(inputs)
        received = outputs[0].new_empty(sum(_sizes(outputs)))
        self.all_to_all(received, _joined(inputs), _sizes(outputs), _sizes(inputs))
        _split_into(received, outputs)
