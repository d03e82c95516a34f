"""The tensors that a model has besides the engines' parameters. Every rank has them whole."""

import torch
from torch import Tensor, nn

from .. import _compat
from .._state_dicts import live_state
from .._tensors import TRAINABLE, copy_of, copyable, is_strided, rebind, unset
from .params import ParamInfo, has_statistics, owners


def _distinct(tensor: Tensor) -> Tensor:
    """Returns a view without the repeats of an expanded tensor, which cannot be written to."""
    return tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Sets a buffer without autograd's noticing, as when a module updates its statistics."""
    target = _distinct(tensor.data)
    values = values[tuple(slice(size) for size in target.shape)]
    with torch.inference_mode():
        copyable(target).copy_(copyable(values.to(target.dtype)))


class Buffers:
    """Finds a model's buffers anew at each use, since a module may replace them."""

    def __init__(self, model: nn.Module, infos: list[ParamInfo]) -> None:
        # The shapes and types that the buffers had before `shard`.
        self._first_shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[int, torch.dtype] = {}
        self.find(model, infos)

    def find(self, model: nn.Module, infos: list[ParamInfo]) -> None:
        """Looks through the model's modules, which may have changed since the last call."""
        self._in_engines = {id(info.param) for info in infos}
        self._tables = [_compat.buffer_table(module) for module in model.modules()]
        # Parameters that no engine can hold, such as sparse ones, count as buffers.
        self._slots = [
            (table, key)
            for table in map(_compat.parameter_table, model.modules())
            for key, value in table.items()
            if value is not None and id(value) not in self._in_engines and id(value) not in owners
        ]
        given = {k: v for k, v in self.persistent_state(model).items() if isinstance(v, Tensor)}
        self._first_shapes = {key: value.shape for key, value in given.items()} | self._first_shapes
        self.dtypes = {id(buffer): buffer.dtype for buffer in self.all()} | self.dtypes

    def __bool__(self) -> bool:
        """Whether the model has any buffer, even one that is None for now."""
        return bool(self._slots) or any(self._tables)

    def all(self) -> list[Tensor]:
        tensors = [tensor for table in self._tables for tensor in table.values()]
        tensors += [table.get(key) for table, key in self._slots]
        found = {id(tensor): tensor for tensor in tensors if id(tensor) not in self._in_engines}
        return [tensor for tensor in found.values() if tensor is not None and is_strided(tensor)]

    def move(self, model: nn.Module, device: torch.device, float_dtype: torch.dtype | None) -> None:
        """Moves and casts the buffers. Those on the meta device get `unset` memory."""
        self._device = device
        modules = filter(has_statistics, model.modules())
        kept = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
        for tensor in self.all():
            is_cast = tensor.dtype in (*TRAINABLE, torch.float64) and id(tensor) not in kept
            dtype = float_dtype if float_dtype and is_cast else tensor.dtype
            if tensor.is_meta:
                rebind(tensor, unset(tensor.shape, dtype, device))
            elif tensor.device != device or tensor.dtype != dtype:
                tensor.data = tensor.data.to(device, dtype)

    def persistent_state(self, model: nn.Module) -> dict[str, Tensor]:
        """Returns the state dict without the engines' parameters. Not all of it is tensors."""
        state = live_state(model)
        return {key: value for key, value in state.items() if id(value) not in self._in_engines}

    def is_resizable(self, name: str, value: Tensor) -> bool:
        """Whether a buffer's module changes its shape, as an observer for quantization does."""
        return value.shape != self._first_shapes.get(name)

    @staticmethod
    def has_empty_slot(model: nn.Module, name: str) -> bool:
        """Whether a buffer of that name is registered, but is None."""
        path, _, key = name.rpartition(".")
        module = dict(model.named_modules(remove_duplicate=False)).get(path)
        return module is not None and _compat.buffer_table(module).get(key, 0) is None

    def restore(self, model: nn.Module, state: dict[str, object]) -> None:
        """Loads some of the `persistent_state`. A buffer takes the shape of its new values."""
        present, rest = self.persistent_state(model), {}
        registered = {id(buffer) for buffer in model.buffers() if is_strided(buffer)}
        for name, values in state.items():
            buffer = present.get(name)
            if buffer is None and isinstance(values, Tensor) and self.has_empty_slot(model, name):
                path, _, key = name.rpartition(".")
                setattr(model.get_submodule(path), key, values.to(self._device))
            elif buffer is None or id(buffer) not in registered or not isinstance(values, Tensor):
                rest[name] = values
            elif buffer.shape == values.shape:
                overwrite(buffer, values)
            else:
                buffer.data = copy_of(values, buffer.device, buffer.dtype)
        if rest:  # A module would take a buffer that is absent for one of an old version.
            model.load_state_dict({**self.persistent_state(model), **rest}, strict=False)
