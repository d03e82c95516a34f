"""Gives NumPy and other libraries copies of gathered weights, and not views of them.

They would not notice that the memory is reused. Any view of a weight can be exported, and views
are plain tensors, so it is `Tensor`'s own two methods that are wrapped.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat

# The units' storages, by their identity.
_reused = weakref.WeakValueDictionary[int | None, torch.UntypedStorage]()


def _copying(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _compat.storage_id(tensor) not in _reused:
            return export(tensor, *args, **kwargs)
        exported = export(tensor.clone(), *args, **kwargs)
        if hasattr(exported, "setflags"):
            exported.setflags(write=False)  # A write would be lost.
        return exported

    return method


@functools.cache
def _wrap_methods() -> None:
    for name in ("numpy", "__dlpack__"):
        setattr(Tensor, name, _copying(getattr(Tensor, name)))


def copy_on_export(storage: torch.UntypedStorage) -> None:
    """From now on, exporting any view of this storage exports a copy."""
    _wrap_methods()
    _reused[_compat.identity_of(storage)] = storage
