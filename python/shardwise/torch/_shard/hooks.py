"""What all of our hooks on a model have in common."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class HookOwner:
    """Owns hooks on a model's modules or parameters.

    A copy of a sharded model is not sharded, but `deepcopy` and `pickle` copy its modules' hooks.
    So an owner is copied as None, and a module's hook is a `functools.partial` of the owner and a
    plain function that does nothing for None. Pickles name that function: see `_old_pickles.py`.
    """

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def weak_callback(method: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """Returns a function that calls `method(*first, ...)` for as long as its object lives.

    A cycle of references would keep an engine's memory until the collector runs, or, through a
    parameter's hooks, for good.
    """
    bound: Any = method
    owner, function = weakref.ref(bound.__self__), bound.__func__
    return lambda *rest: None if (alive := owner()) is None else function(alive, *first, *rest)
