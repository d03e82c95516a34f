"""A base for tensors that watch the operations on them, and are plain once copied or saved."""

import copy
from typing import Any

from torch import Tensor

from .. import _compat


def plain(tensor: Tensor) -> Tensor:
    """Returns a plain `Tensor` with the same memory and the same place in the graph."""
    with _compat.without_subclass_function():
        return tensor.as_subclass(Tensor)


def shares_memory(one: Tensor, other: Tensor) -> bool:
    storage = _compat.storage_id(one)
    return storage is not None and storage == _compat.storage_id(other)


class WatchedTensor(Tensor):
    @classmethod
    def run(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Calls `func` as if these were plain tensors, but still dispatches to other subclasses."""
        if any(kind not in (cls, Tensor) for kind in types):
            args, kwargs = _compat.tree_map_only(cls, plain, (args, kwargs))
            return func(*args, **kwargs)
        with _compat.without_subclass_function():
            return func(*args, **kwargs)

    def _for_copying(self) -> Tensor:
        return plain(self.detach()).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_copying().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._for_copying(), memo)
