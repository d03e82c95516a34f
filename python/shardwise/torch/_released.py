"""A unit's weights at stage 3, which are whole only while the unit is held."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import OrderError
from . import _compat
from ._allocator import RELEASED, resize_unit
from ._exports import copy_on_export
from ._inventory import Entry
from ._part import Part
from ._tensors import rebind, store

_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "__hash__", "__dir__"),
    _compat.SHALLOW_COPY_QUERY,
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones", "new_tensor"),
}

# Takes the function, and its arguments among which a released parameter is.
Borrow = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _needs_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__set__" and args[0] is args[1]:
        return False
    if (
        name == "to"
        and "copy" not in kwargs
        and not any(isinstance(a, Tensor | bool) for a in args[1:2])
    ):
        device, dtype, _, layout = _compat.parse_to_arguments(*args[1:], **kwargs)
        return (
            bool(layout)
            or device not in (None, args[0].device)
            or dtype not in (None, args[0].dtype)
        )
    if name in ("__get__", "__set__", "__delete__"):
        return func.__self__.__name__ in _VALUES
    return name not in _METADATA


def released_class(kind: type, borrow: Borrow) -> type:
    """A parameter has this class while its values are not there."""

    def call(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_values(func, args, kwargs or {}):
            return borrow(func, args, kwargs or {})
        with _compat.without_subclass_function():
            return func(*args, **(kwargs or {}))

    def describe(param: Tensor) -> str:
        return f"Parameter(sharded, shape={tuple(param.shape)}, dtype={param.dtype})"

    members = {"__torch_function__": classmethod(call), "__repr__": describe, "__slots__": ()}
    return type(f"Sharded{kind.__name__}", (kind,), {**members, "is_released": True})


def is_released(param: Tensor) -> bool:
    return hasattr(type(param), "is_released")


@functools.cache
def _held_class(kind: type) -> type:
    """Its `data` shares its version counter, so that a write through it is noticed."""
    data = property(Tensor.detach, _compat.data_property.__set__)
    return type(kind.__name__, (kind,), {"data": data, "__slots__": ()})


class Piece:
    """The parameters of one unit in one engine.

    Autograd keeps views of them from the forward pass. So they stay views of one storage, and it
    is the storage that gets memory and loses it again. With an allocator the engine has it resized
    and gathers into it. Otherwise it is pointed at the engine's pool.
    """

    def __init__(self, part: Part, unit: int, released: Callable[[type], type]) -> None:
        _compat.require_access_errors()
        self.part = part
        self.number = part.unit_numbers[unit]
        self.entries = [entry for entry in part.entries if entry.unit == unit]
        self.bytes = part.engine.locate(self.entries[0].indices[0])[1]
        self._classes = [(type(e.param), released(type(e.param))) for e in self.entries]
        memory = torch.empty(self.bytes, dtype=torch.uint8, device=part.device)
        self.storage = memory.untyped_storage()
        copy_on_export(self.storage)
        # Whether `copy_to_storage`, and not the engine, has given the storage its memory.
        self._is_copy = False
        self._gathered_into: Tensor | None = None
        self.views = self.cut(memory)
        for entry, view in self.views.items():
            rebind(entry.param, view)
        if part.allocator:
            part.allocator.unit_storages[self.number] = self.storage
            resize_unit(self.storage, 0)
        self.unbind()

    def cut(self, memory: Tensor) -> dict[Entry, Tensor]:
        views = {}
        for entry in self.entries:
            dtype, shape = self.part.dtypes[entry], entry.param.shape
            first = self.part.engine.locate(entry.indices[0])[0]
            views[entry] = (
                memory[first : first + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            )
        return views

    def bind(self, memory: Any, *, is_callers: bool) -> None:
        """`memory` is where the engine has gathered the unit, by its own choice or the caller's."""
        if not self.part.allocator:
            _compat.allow_access(self.storage)
            if memory is not None:
                _compat.swap_in_memory(self.storage, torch.from_dlpack(memory))
        elif is_callers:
            self._gathered_into = memory
        else:
            _compat.allow_access(self.storage)
        for entry, (whole, _) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = _held_class(whole)

    def copy_to_storage(self) -> None:
        """For a graph from before the unit was gathered elsewhere, which still has the storage."""
        elsewhere, self._gathered_into = self._gathered_into, None
        if elsewhere is None:
            return
        self._is_copy = self.storage.nbytes() == 0
        _compat.allow_access(self.storage)
        if self._is_copy:
            self.storage.resize_(self.bytes).copy_(elsewhere.untyped_storage())

    def write(self, values: dict[Entry, Tensor]) -> None:
        """Makes rank 0's values the weights. Collective, with no unit held."""
        part = self.part
        for entry, whole in values.items():
            if whole.shape != self.views[entry].shape:
                raise OrderError(f'"{entry.name}" has been given another shape, which is fixed')
        part.engine.gather_begin(self.number, writable=True, stream=part.stream)
        for entry, whole in values.items():
            store(part.weights(entry), whole.detach().to(part.dtypes[entry]))
        part.engine.gather_end(stream=part.stream)
        part.note_weights(self.entries)

    def restore_classes(self) -> None:
        for entry, (whole, _) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = whole

    def unbind(self) -> None:
        if self._is_copy:
            resize_unit(self.storage, 0)
        elif not self.part.allocator:
            _compat.swap_out_memory(self.storage)
        self._is_copy, self._gathered_into = False, None
        _compat.forbid_access(self.storage, RELEASED)
        for entry, (_, released) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = released
