"""Watches the parameters whose gradients no engine takes: frozen ones, and those added later."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import child_table, parameter_table
from .hooks import HookOwner
from .params import ParamInfo


def _before_forward(untrained: "UntrainedParams | None", *_: object) -> None:
    if untrained and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        untrained.hook_gradients()


class UntrainedParams(HookOwner):
    def __init__(self, model: nn.Module, on_gradient: Callable[[str, Tensor], None]) -> None:
        """In a model without trained parameters, `on_gradient` gets each one that gets a gradient.

        In any other model the end of a backward pass is noticed anyway.
        """
        super().__init__()
        self._model = weakref.ref(model)
        self._on_gradient = on_gradient
        self._trained: set[int] = set()
        self._tables: list[dict[str, Any]] = []
        self._members: list[int] | None = None
        self._named: list[tuple[str, nn.Parameter]] = []
        self._hooked: dict[int, Tensor] = {}
        self._hooks.append(
            model.register_forward_pre_hook(functools.partial(_before_forward, self))
        )

    def reset(self, infos: list[ParamInfo]) -> None:
        """Takes note of the parameters that the engines now have."""
        self._trained = {id(info.param) for info in infos if info.is_trained}
        self._members = None
        if self._trained:
            self.remove()
        self.hook_gradients()

    def _list_members(self) -> list[int]:
        """Lists all submodules and parameters, several times as fast as a walk would."""
        return list(map(id, itertools.chain.from_iterable(map(dict.values, self._tables))))

    def requiring_gradients(self) -> list[tuple[str, nn.Parameter]]:
        model = self._model()
        if model is not None and self._list_members() != self._members:
            modules = list(model.modules())
            self._tables = [*map(child_table, modules), *map(parameter_table, modules)]
            self._members = self._list_members()
            named = model.named_parameters()
            self._named = [(name, param) for name, param in named if id(param) not in self._trained]
        return [(name, param) for name, param in self._named if param.requires_grad]

    def hook_gradients(self) -> None:
        if self._trained:
            return
        for name, param in self.requiring_gradients():
            if id(param) not in self._hooked:
                self._hooked[id(param)] = param
                hook = functools.partial(self._on_gradient, name)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))
