"""The rule for AdamW, Adam and SGD, which the engine runs itself."""

from typing import Any, Self

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from ... import _core
from ...errors import ArgumentError
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo
from .rule import Rule, States


def fused_settings(optimizer: Optimizer) -> list[_core.Optimizer] | None:
    """Returns the engine's settings for each group, if it computes just what `optimizer` would.

    Otherwise it returns None, as for any subclass, which may change the arithmetic.
    """
    groups = optimizer.param_groups
    extras = ("amsgrad", "maximize", "differentiable")
    if type(optimizer) not in (AdamW, Adam, SGD) or any(g.get(e) for g in groups for e in extras):
        return None
    return [_sgd(group) if type(optimizer) is SGD else _adam(group) for group in groups]


def _sgd(group: dict[str, Any]) -> _core.Optimizer:
    numbers = {key: float(group[key]) for key in ("lr", "momentum", "dampening", "weight_decay")}
    return _core.sgd(nesterov=bool(group["nesterov"]), **numbers)


def _adam(group: dict[str, Any]) -> _core.Optimizer:
    make = _core.adamw if group["decoupled_weight_decay"] else _core.adam
    numbers = {key: float(group[key]) for key in ("lr", "eps", "weight_decay")}
    first, second = group["betas"]
    return make(betas=(float(first), float(second)), **numbers)


class FusedRule(Rule):
    """Leaves the update and all state to the engine. The plain optimizer only has the settings."""

    stored_name = "FusedRule"

    def __init__(self, owner: EngineState, optimizer: Optimizer) -> None:
        super().__init__(owner, optimizer)
        self._is_sgd = type(optimizer) is SGD
        self._has_momentum = [bool(group.get("momentum")) for group in optimizer.param_groups]
        self.keeps_state = not self._is_sgd or any(self._has_momentum)

    def fits_optimizer(self) -> bool:
        groups = zip(self._optimizer.param_groups, self._has_momentum, strict=True)
        return not self._is_sgd or all(had or not group["momentum"] for group, had in groups)

    def settings(self) -> list[_core.Optimizer]:
        settings = fused_settings(self._optimizer)
        if settings is None:
            raise ArgumentError("amsgrad, maximize and differentiable must be set before shard()")
        return settings

    def send_settings(self) -> None:
        for group, each in enumerate(self.settings()):
            self._owner.engine.set_optimizer(group, each)

    def step(self, max_value: float | None) -> None:
        grads = self._owner.grads
        grads.norm()
        grads.engine.update(max_norm=grads.max_norm, max_value=max_value, stream=grads.stream)

    def _tensor_names(self, info: ParamInfo) -> dict[str, str]:
        """Returns the engine's name for each key of a parameter's state in PyTorch."""
        if not self._is_sgd:
            return {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
        return {"momentum_buffer": "moment1"} if self._has_momentum[info.group] else {}

    def export_states(self, root: int) -> States:
        states: States = {}
        for info in self._owner.trained:
            steps = self._owner.fetch(info, "step", root)
            names = self._tensor_names(info)
            state = {key: self._owner.fetch(info, name, root) for key, name in names.items()}
            if steps and state:
                states[info] = state if self._is_sgd else {"step": steps.float(), **state}
        return states

    def import_states(self, states: States) -> None:
        for info, state in states.items():
            if missing := self._tensor_names(info).keys() - state.keys():
                raise ArgumentError(f'the state of "{info.name}" has no {min(missing)}')
        for info in self._owner.trained:
            state = states.get(info, {})
            tensors = {name: state.get(key) for key, name in self._tensor_names(info).items()}
            has_begun = any(values is not None for values in tensors.values())
            self._owner.assign(info, "step", torch.tensor(int(state.get("step", has_begun))))
            for name, given in tensors.items():
                values = torch.zeros(info.param.shape) if given is None else given
                self._owner.assign(info, name, values)

    def take_over(self, old: Self) -> None:
        earlier = {id(info.param): info for info in old._owner.trained}
        for info in self._owner.trained:
            theirs = earlier.get(id(info.param))
            if theirs is None or not old._tensor_names(theirs):
                continue
            for name in ("step", *self._tensor_names(info).values()):
                values = old._owner.fetch(theirs, name, device=self._owner.device)
                self._owner.assign(info, name, values)
