"""Parameters that no sharded optimizer trains. The ranks would not average their gradients."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import OrderError
from .._compat import child_table, parameter_table
from .hooks import HookOwner
from .params import ParamInfo


def _refuse_training(name: str, param: Tensor) -> None:
    param.grad = None
    raise OrderError(
        f'"{name}" has got a gradient, but the model was sharded without an optimizer, so the '
        "ranks do not average it. To train, make the optimizer first and pass it to shard(). For "
        "the gradients of inputs, call model.requires_grad_(False)."
    )


def _before_forward(untrained: "UntrainedParams | None", *_: object) -> None:
    if untrained and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        untrained.forbid_training()


class UntrainedParams(HookOwner):
    """Raises if such a parameter gets a gradient, also if it was added after `shard`."""

    def __init__(self, model: nn.Module, infos: list[ParamInfo]) -> None:
        super().__init__()
        self._model = weakref.ref(model)
        self._trained = {id(info.param) for info in infos if info.is_trained}
        self._tables: list[dict[str, Any]] = []
        self._members: list[int] | None = None
        self._named: list[tuple[str, nn.Parameter]] = []
        self._forbidden: dict[int, Tensor] = {}
        if not self._trained:  # No `BackwardHooks` will call `refuse_gradients`.
            self.forbid_training()
            before = functools.partial(_before_forward, self)
            self._hooks.append(model.register_forward_pre_hook(before))

    def _list_members(self) -> list[int]:
        """Lists all submodules and parameters, several times as fast as a walk would."""
        return [id(member) for table in self._tables for member in table.values()]

    def _requiring_gradients(self) -> list[tuple[str, nn.Parameter]]:
        model = self._model()
        if model is not None and self._list_members() != self._members:
            modules = list(model.modules())
            self._tables = [*map(child_table, modules), *map(parameter_table, modules)]
            self._members = self._list_members()
            named = model.named_parameters()
            self._named = [(name, param) for name, param in named if id(param) not in self._trained]
        return [(name, param) for name, param in self._named if param.requires_grad]

    def refuse_gradients(self) -> None:
        """Raises if the backward pass that has just ended has reached an untrained parameter."""
        for name, param in self._requiring_gradients():
            if param.grad is not None:
                raise OrderError(
                    f'"{name}" has a gradient, but was frozen or absent at shard(), so the ranks '
                    "do not average it. To train it only later, freeze it after shard()."
                )

    def forbid_training(self) -> None:
        """Hooks each parameter so that it raises when it gets a gradient."""
        for name, param in self._requiring_gradients():
            if id(param) not in self._forbidden:
                self._forbidden[id(param)] = param
                refuse = functools.partial(_refuse_training, name)
                self._hooks.append(param.register_post_accumulate_grad_hook(refuse))
