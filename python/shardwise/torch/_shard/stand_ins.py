"""Keeps a stand-in in `param.grad` exactly where plain PyTorch would have a gradient.

During a pass the stand-ins are taken out, so that autograd does not add to them. No hook runs when
the program sets `param.grad`, as `model.zero_grad()` does. So before each use of the gradients,
every `param.grad` is compared with the stand-in that was put there.
"""

import weakref
from collections.abc import Callable, Container

from torch import Tensor

from .params import ParamInfo
from .sharded_grad import GradOwner, ShardedGradient


class StandIns:
    def __init__(self, trained: list[ParamInfo]) -> None:
        self._trained = trained
        self._all: dict[ParamInfo, ShardedGradient] = {}
        # The parameters whose stand-in has been put in `param.grad`.
        self.installed: set[ParamInfo] = set()

    def install(self, owner: GradOwner, with_grad: Container[ParamInfo]) -> None:
        """Puts a stand-in in each empty `param.grad` that should have a gradient."""
        for position, info in enumerate(self._trained):
            if info in with_grad and info not in self.installed and info.param.grad is None:
                if info not in self._all:
                    self._all[info] = ShardedGradient(owner, position)
                info.param.grad = self._all[info]
                self.installed.add(info)

    def take_out(self) -> None:
        for info in self.installed:
            if info.param.grad is self._all[info]:
                info.param.grad = None
        self.installed = set()

    def displaced(self) -> list[ParamInfo]:
        """Returns the parameters whose gradient the program has cleared or replaced."""
        return [info for info in self.installed if info.param.grad is not self._all[info]]

    def assigned(self) -> list[ParamInfo]:
        """Returns the parameters that have a gradient of the program's own."""
        return [i for i in self._trained if i not in self.installed and i.param.grad is not None]

    def retire(self, info: ParamInfo, whole: Callable[[ParamInfo], Tensor]) -> None:
        """Unties a stand-in from its parameter. If the program has it, it keeps its values."""
        self.installed.discard(info)
        if info not in self._all:
            return
        reference = weakref.ref(self._all.pop(info))
        if (stand_in := reference()) is not None:
            stand_in.kept = whole(info)
