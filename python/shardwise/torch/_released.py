"""A unit's weights at stage 3, which are whole only while the unit is held."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._inventory import Entry
from ._part import Part
from ._tensors import rebind

_GONE = (
    "Shardwise has released these weights. A view of them has outlived its forward pass, or a "
    "backward pass has reached them other than through the outputs of their unit."
)
_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "__hash__", "__dir__"),
    "_has_compatible_shallow_copy_type",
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
        device, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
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
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def describe(param: Tensor) -> str:
        return f"Parameter(sharded, shape={tuple(param.shape)}, dtype={param.dtype})"

    members = {"__torch_function__": classmethod(call), "__repr__": describe, "__slots__": ()}
    return type(f"Sharded{kind.__name__}", (kind,), members)


@functools.cache
def _held_class(kind: type) -> type:
    """Its `data` shares its version counter, so that a write through it is noticed."""
    data = property(Tensor.detach, vars(torch._C.TensorBase)["data"].__set__)
    return type(kind.__name__, (kind,), {"data": data, "__slots__": ()})


class Piece:
    """The parameters of one unit in one engine.

    Autograd keeps views of them from the forward pass. So they stay views of one storage, and it
    is the storage that gets the engine's memory, wherever that is, and loses it again.
    """

    def __init__(self, part: Part, unit: nn.Module, released: Callable[[type], type]) -> None:
        self.part = part
        self.number = part.unit_numbers[unit]
        self.entries = [entry for entry in part.entries if entry.unit is unit]
        self.bytes = part.engine.locate(self.entries[0].indices[0])[1]
        self._classes = [(type(e.param), released(type(e.param))) for e in self.entries]
        memory = torch.empty(self.bytes, dtype=torch.uint8, device=part.device)
        self.storage: Any = memory.untyped_storage()
        self.views = self.cut(memory)
        for entry, view in self.views.items():
            rebind(entry.param, view)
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

    def bind(self, memory: Any) -> None:
        torch._C._clear_storage_data_ptr_access_error_msg(self.storage._cdata)
        if memory is not None:
            self.storage._swap_data_ptr_(torch.from_dlpack(memory).untyped_storage())
        for entry, (whole, _) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = _held_class(whole)

    def restore_classes(self) -> None:
        for entry, (whole, _) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = whole

    def unbind(self) -> None:
        # It keeps its size, or autograd would complain of that before it comes to our message.
        nothing = torch._C._construct_storage_from_data_pointer(0, self.part.device, self.bytes)
        self.storage._swap_data_ptr_(nothing)
        torch._C._set_storage_data_ptr_access_error_msg(self.storage._cdata, _GONE)
        for entry, (_, released) in zip(self.entries, self._classes, strict=True):
            entry.param.__class__ = released
