"""What a model holds besides the engine's parameters. It is whole, and free to be rebound."""

import torch
from torch import Tensor, nn

from .._core import Communicator, Engine, Param
from ..errors import ArgumentError, MismatchError
from . import _compat
from ._inventory import Entry, has_statistics
from ._tensors import dense, export, rebind, stream_of, unset, widened


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    return tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd does not notice, as it does not when a module updates its statistics."""
    if tensor.is_complex() and not values.is_complex():
        values = torch.view_as_complex(values)
    target = _distinct(tensor.data)
    with torch.inference_mode():
        target.copy_(values[tuple(slice(size) for size in target.shape)])


def _overwrite_all(tensors: list[Tensor], rows: list[Tensor], flat: Tensor) -> None:
    """`rows` are the bytes of each tensor, or of a dense copy. `flat` has new ones, end to end."""
    targets, sources = [], []
    for tensor, row, new in zip(tensors, rows, flat.split([len(row) for row in rows]), strict=True):
        if row.data_ptr() == tensor.data_ptr():
            targets.append(row.data)
            sources.append(new)
        else:
            overwrite(tensor, new.view(tensor.dtype).view(tensor.shape))
    if targets:
        with torch.inference_mode():
            _compat.foreach_copy_(targets, sources)


class Buffers:
    def __init__(self, model: nn.Module, entries: list[Entry]) -> None:
        self._model = model
        self._taken = {id(entry.param) for entry in entries}
        self._slots: list[tuple[dict[str, Tensor | None], str]] = [
            (table, key)
            for module in model.modules()
            for table in (_compat.buffer_table(module), _compat.parameter_table(module))
            for key, value in table.items()
            if id(value) not in self._taken
            and (value is not None or table is _compat.buffer_table(module))
        ]
        # What the engine saves and loads: the buffers themselves if they will do, or else copies.
        self._staged: dict[str, Tensor] = {}

    def all(self) -> list[Tensor]:
        found = {id(table.get(key)): table.get(key) for table, key in self._slots}
        return [tensor for tensor in found.values() if tensor is not None and _is_plain(tensor)]

    def move(self, device: torch.device, float_dtype: torch.dtype | None) -> None:
        """Those on the meta device get memory, which is marked as not yet set."""
        modules = filter(has_statistics, self._model.modules())
        kept = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
        for tensor in self.all():
            is_cast = tensor.is_floating_point() and id(tensor) not in kept
            dtype = float_dtype if float_dtype and is_cast else tensor.dtype
            if tensor.is_meta:
                rebind(tensor, unset(tensor.shape, dtype, device))
            elif tensor.device != device or tensor.dtype != dtype:
                tensor.data = tensor.data.to(device, dtype)

    def describe(self) -> list[Param]:
        for name, tensor in self.lasting().items():
            if _is_plain(tensor):
                values = dense(_real(tensor.detach()))
                self._staged[name] = values.to(widened(values.dtype))
        return [Param(name, values, role="buffer") for name, values in self._staged.items()]

    def lasting(self) -> dict[str, Tensor]:
        """The model's state apart from the engine's parameters. Not all of it need be tensors."""
        state = self._model.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if id(value) not in self._taken}

    def stage(self) -> dict[str, object]:
        """Readies the buffers for the engine, and returns the state that it has no place for."""
        rest: dict[str, object] = {}
        for name, value in self.lasting().items():
            staged = self._staged.get(name)
            if staged is None:
                rest[name] = value
            elif staged.shape != _real(value).shape:
                raise ArgumentError(
                    f'buffer "{name}" has had its shape changed since shard(), so a checkpoint has '
                    "no place for it. Register it with persistent=False."
                )
            elif staged.data_ptr() != value.data_ptr():
                overwrite(staged, _real(value.detach()))
        return rest

    def unstage(self) -> None:
        for name, value in self.lasting().items():
            staged = self._staged.get(name)
            if staged is not None and staged.data_ptr() != value.data_ptr():
                overwrite(value, staged)

    def sync(self, comm: Communicator, engines: list[Engine]) -> None:
        """Gives every rank rank 0's values. Collective.

        Two communicators whose kernels run at the same time can deadlock a GPU. So the broadcast
        waits for the engines' reductions, and their later work waits for the broadcast.
        """
        tensors = [t for t in self.all() if t.numel() > 0] if comm.size > 1 else []
        if not tensors:
            return
        tensors.sort(key=lambda tensor: -tensor.element_size())  # Each then starts aligned.
        rows = [dense(tensor.detach()).reshape(-1).view(torch.uint8) for tensor in tensors]
        device = torch.device(comm.device)
        flat = torch.cat([row.to(device) for row in rows])
        stream = stream_of(device)
        for engine in engines:
            engine.join(stream=stream)
        try:
            comm.broadcast(export(flat), stream=stream)
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nThis rank was taking rank 0's buffers. If their sizes differ between "
                "ranks, as a cache's may, pass broadcast_buffers=False to shard()."
            ) from None
        for engine in engines:
            engine.join(stream=stream)
        if comm.rank != 0:
            _overwrite_all(tensors, rows, flat)
