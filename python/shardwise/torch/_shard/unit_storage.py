"""A unit's weights at stage 3, which are whole only while the unit is held."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import OrderError
from .. import _compat
from .._tensors import rebind, store
from .allocator import RELEASED, resize_unit
from .engine_state import EngineState
from .exports import copy_on_export
from .params import ParamInfo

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


class UnitStorage:
    """The parameters of one unit in one engine.

    Autograd keeps views of them from the forward pass. So they stay views of one storage, and it
    is the storage that gets memory and loses it again. With an allocator the engine has it resized
    and gathers into it. Otherwise it is pointed at the engine's pool.
    """

    def __init__(
        self, engine_state: EngineState, unit: int, released: Callable[[type], type]
    ) -> None:
        _compat.require_access_errors()
        self.engine_state = engine_state
        self.number = engine_state.unit_numbers[unit]
        self.infos = [info for info in engine_state.infos if info.unit == unit]
        self.bytes = engine_state.engine.locate(self.infos[0].indices[0])[1]
        self._classes = [(type(e.param), released(type(e.param))) for e in self.infos]
        memory = torch.empty(self.bytes, dtype=torch.uint8, device=engine_state.device)
        self.storage = memory.untyped_storage()
        copy_on_export(self.storage)
        # Whether `copy_to_storage`, and not the engine, has given the storage its memory.
        self._is_copy = False
        self._gathered_into: Tensor | None = None
        self.views = self.cut(memory)
        for info, view in self.views.items():
            rebind(info.param, view)
        if engine_state.allocator:
            engine_state.allocator.unit_storages[self.number] = self.storage
            resize_unit(self.storage, 0)
        self.unbind()

    def cut(self, memory: Tensor) -> dict[ParamInfo, Tensor]:
        views = {}
        for info in self.infos:
            dtype, shape = self.engine_state.dtypes[info], info.param.shape
            first = self.engine_state.engine.locate(info.indices[0])[0]
            views[info] = (
                memory[first : first + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            )
        return views

    def bind(self, memory: Any, *, is_callers: bool) -> None:
        """`memory` is where the engine has gathered the unit, by its own choice or the caller's."""
        if not self.engine_state.allocator:
            _compat.allow_access(self.storage)
            if memory is not None:
                _compat.swap_in_memory(self.storage, torch.from_dlpack(memory))
        elif is_callers:
            self._gathered_into = memory
        else:
            _compat.allow_access(self.storage)
        for info, (whole, _) in zip(self.infos, self._classes, strict=True):
            info.param.__class__ = _held_class(whole)

    def copy_to_storage(self) -> None:
        """For a graph from before the unit was gathered elsewhere, which still has the storage."""
        elsewhere, self._gathered_into = self._gathered_into, None
        if elsewhere is None:
            return
        self._is_copy = self.storage.nbytes() == 0
        _compat.allow_access(self.storage)
        if self._is_copy:
            self.storage.resize_(self.bytes).copy_(elsewhere.untyped_storage())

    def write(self, values: dict[ParamInfo, Tensor]) -> None:
        """Makes rank 0's values the weights. Collective, with no unit held."""
        engine_state = self.engine_state
        for info, whole in values.items():
            if whole.shape != self.views[info].shape:
                raise OrderError(f'"{info.name}" has been given another shape, which is fixed')
        engine_state.engine.gather_begin(self.number, writable=True, stream=engine_state.stream)
        for info, whole in values.items():
            store(engine_state.weights(info), whole.detach().to(engine_state.dtypes[info]))
        engine_state.engine.gather_end(stream=engine_state.stream)
        engine_state.note_weights(self.infos)

    def restore_classes(self) -> None:
        for info, (whole, _) in zip(self.infos, self._classes, strict=True):
            info.param.__class__ = whole

    def unbind(self) -> None:
        if self._is_copy:
            resize_unit(self.storage, 0)
        elif not self.engine_state.allocator:
            _compat.swap_out_memory(self.storage)
        self._is_copy, self._gathered_into = False, None
        _compat.forbid_access(self.storage, RELEASED)
        for info, (_, released) in zip(self.infos, self._classes, strict=True):
            info.param.__class__ = released
