"""Keeps a stand-in in `param.grad` exactly where plain PyTorch would have a gradient.

During a pass the stand-ins are taken out, so that autograd does not add to them. No hook runs when
the program sets `param.grad`, as `model.zero_grad()` does. So before each use of the gradients,
every `param.grad` is compared with the stand-in that was put there.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

from torch import Tensor

from .. import _compat
from .params import ParamInfo
from .sharded_grad import GradOwner, ShardedGradient


def _count_references(table: Mapping[Any, object], key: object) -> int:
    return sys.getrefcount(table[key])


# What that gives for an object that nothing but the table refers to.
_ONLY_IN_TABLE = _count_references({0: object()}, 0)


class StandIns:
    """Its loops run several times in a step, so they bypass the class of a released parameter."""

    def __init__(self, trained: list[ParamInfo]) -> None:
        self._positions = {info: position for position, info in enumerate(trained)}
        self._all: dict[ParamInfo, ShardedGradient] = {}
        # The stand-ins that have been put in `param.grad`.
        self.installed: dict[ParamInfo, ShardedGradient] = {}

    def _not_installed(self) -> list[ParamInfo]:
        if len(self.installed) == len(self._positions):
            return []
        return [info for info in self._positions if info not in self.installed]

    def install(self, owner: GradOwner, with_grad: Set[ParamInfo]) -> None:
        """Puts a stand-in in each empty `param.grad` that should have a gradient."""
        with _compat.without_subclass_function():
            for info in self._not_installed():
                if info in with_grad and info.param.grad is None:
                    if info not in self._all:
                        self._all[info] = ShardedGradient(owner, self._positions[info])
                    info.param.grad = self.installed[info] = self._all[info]

    def take_out(self) -> None:
        with _compat.without_subclass_function():
            for info, stand_in in self.installed.items():
                if info.param.grad is stand_in:
                    info.param.grad = None
        self.installed = {}

    def displaced(self) -> list[ParamInfo]:
        """Returns the parameters whose gradient the program has cleared or replaced."""
        with _compat.without_subclass_function():
            return [info for info, own in self.installed.items() if info.param.grad is not own]

    def assigned(self) -> list[ParamInfo]:
        """Returns the parameters that have a gradient of the program's own."""
        with _compat.without_subclass_function():
            return [info for info in self._not_installed() if info.param.grad is not None]

    def retire(self, infos: Collection[ParamInfo], whole: Callable[[ParamInfo], Tensor]) -> None:
        """Unties stand-ins from their parameters. One that the program has keeps its values.

        Any other is used again, since making one takes longer than the rest of a small tensor's
        step.
        """
        for info in infos:
            self.installed.pop(info, None)
            if info in self._all and self._may_be_kept(info):
                reference = weakref.ref(self._all.pop(info))
                if (stand_in := reference()) is not None:
                    stand_in.kept = whole(info)

    def _may_be_kept(self, info: ParamInfo) -> bool:
        in_python = _count_references(self._all, info) > _ONLY_IN_TABLE
        return in_python or _compat.count_owners(self._all[info]) > 1
