"""The classes that a parameter takes on at stage 3, so that each use of it is noticed.

Between uses a parameter is *released*: it has its shape and type, but no values. Its class then
intercepts every operation, answers those that need only metadata, and has the values fetched for
the others. While its unit is gathered the parameter is *held*, and all but plain.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from .. import _compat

_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA_METHODS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "__hash__", "__dir__"),
    _compat.SHALLOW_COPY_QUERY,
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones", "new_tensor"),
    "full_like",
}
# The results of `data` of held parameters, with the `id` of each parameter.
data_aliases: list[tuple[int, Tensor]] = []


class Source(Protocol):
    """Where a released parameter's values come from."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def whole(self, param: Tensor) -> Tensor: ...
    def snapshot(self, param: Tensor) -> Tensor: ...


def needs_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__set__" and args[0] is args[1]:
        return False
    if name == "to" and "copy" not in kwargs:  # Unless it converts, it returns the parameter.
        if not any(isinstance(each, Tensor | bool) for each in args[1:2]):
            device, dtype, _, layout = _compat.parse_to_arguments(*args[1:], **kwargs)
            stays = device in (None, args[0].device) and dtype in (None, args[0].dtype)
            return bool(layout) or not stays
    if name in ("__get__", "__set__", "__delete__"):
        return func.__self__.__name__ in _VALUE_PROPERTIES
    return name not in _METADATA_METHODS


def released_class(kind: type, source: Callable[[], Source]) -> type:
    """Returns the subclass of `kind` for released parameters."""

    def call(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_values(func, args, kwargs or {}):
            return source().run(func, args, kwargs or {})
        with _compat.without_subclass_function():
            return func(*args, **(kwargs or {}))

    def describe(param: Tensor) -> str:
        return f"Parameter(sharded, shape={tuple(param.shape)}, dtype={param.dtype})"

    def plain_copy(param: Tensor) -> Any:
        copy = _compat.make_subclass(kind, source().snapshot(param), param.requires_grad)
        vars(copy).update(vars(param))
        return copy

    members = {
        "__slots__": (),
        "__torch_function__": classmethod(call),
        "__repr__": describe,
        "__deepcopy__": lambda param, memo: plain_copy(param).__deepcopy__({}),
        "__reduce_ex__": lambda param, protocol: plain_copy(param).__reduce_ex__(protocol),
        "shardwise_whole": lambda param: source().whole(param),
        "is_released": True,
    }
    return type(f"Sharded{kind.__name__}", (kind,), members)


def is_released(param: object) -> bool:
    return hasattr(type(param), "is_released")


def is_deferred(param: object) -> bool:
    """Whether its values are still in a file. See `_huggingface/deferred.py`."""
    return hasattr(type(param), "is_deferred")


def _watched_data(param: Tensor) -> Tensor:
    alias: Tensor = _compat.data_property.__get__(param)
    data_aliases.append((id(param), alias))
    return alias


@functools.cache
def held_class(kind: type) -> type:
    """Returns the subclass of `kind` for held parameters.

    A write through its `data` moves no version counter but that of the alias, so it lists those.
    """
    data = property(_watched_data, _compat.data_property.__set__)
    return type(kind.__name__, (kind,), {"data": data, "__slots__": ()})
