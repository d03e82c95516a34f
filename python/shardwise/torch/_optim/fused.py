"""The rule for AdamW, Adam and SGD, which the engine runs itself."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ... import _core
from ...errors import ArgumentError
from .._compat import tree_map_only
from .._objects import from_bytes, to_bytes
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo
from .rule import BlobReader, Blobs, Rule, States, check_shape, copy_if_tensor, describe_keys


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
        # What the program keeps in the state for itself, as a wrapper of the optimizer may.
        self._extras: States = {}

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
            self.owner.engine.set_optimizer(group, each)

    def step(self) -> None:
        sums, stream = self.owner.grads.sums, self.owner.stream
        self.owner.engine.update(max_norm=sums.max_norm, max_value=sums.max_value, stream=stream)

    def _tensor_names(self, info: ParamInfo) -> dict[str, str]:
        """Returns the engine's name for each key of a parameter's state in PyTorch."""
        if not self._is_sgd:
            return {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
        return {"momentum_buffer": "moment1"} if self._has_momentum[info.group] else {}

    def _own_keys(self, info: ParamInfo) -> list[str]:
        return [*([] if self._is_sgd else ["step"]), *self._tensor_names(info)]

    def state_keys(self, info: ParamInfo) -> dict[str, bool]:
        own = self._own_keys(info)
        has_begun = bool(own) and bool(self.owner.read(info, "step"))
        return dict.fromkeys(own if has_begun else (), True) | describe_keys(
            self._extras.get(info, {})
        )

    def read_state(self, info: ParamInfo, key: str) -> Any:
        if key not in self._own_keys(info):
            return copy_if_tensor(self._extras[info][key])
        if key == "step":
            return self.owner.read(info, "step").float().cpu()
        return self.owner.read(info, self._tensor_names(info)[key])

    def write_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None:
        own, names = self._own_keys(info), self._tensor_names(info)
        extras = self._extras.get(info, {}) | {k: v for k, v in values.items() if k not in own}
        self._extras[info] = {key: value for key, value in extras.items() if key not in deleted}
        given = {key: values[key] for key in own if values.get(key) is not None}
        for key, value in given.items():
            check_shape(info, key, value)
        restarts = any(key in deleted or values.get(key, 0) is None for key in own)
        if restarts:
            self._set_state(info, {})
        if self._is_sgd and given:
            self.owner.assign(info, "step", self.owner.read(info, "step").clamp(min=1))
        for key, value in given.items():
            self.owner.assign(info, names.get(key, key), torch.as_tensor(value))

    def export_states(self, root: int) -> States:
        states: States = {}
        for info in self.owner.trained:
            steps = self.owner.fetch(info, "step", root)
            names = self._tensor_names(info)
            state = {key: self.owner.fetch(info, name, root) for key, name in names.items()}
            if steps and state:
                states[info] = state if self._is_sgd else {"step": steps.float(), **state}
            if extras := self._extras.get(info):
                states[info] = states.get(info, {}) | copy.deepcopy(extras)
        return states

    def import_states(self, states: States) -> None:
        for info, state in states.items():
            missing = self._tensor_names(info).keys() - state.keys()
            if missing and not state.keys().isdisjoint(self._own_keys(info)):
                raise ArgumentError(f'the state of "{info.name}" has no {min(missing)}')
            for key in self._tensor_names(info):
                check_shape(info, key, state.get(key))
        for info in self.owner.trained:
            state, own = states.get(info, {}), {"step", *self._own_keys(info)}
            self._set_state(info, state)
            self._extras[info] = {k: copy.deepcopy(v) for k, v in state.items() if k not in own}

    def _set_state(self, info: ParamInfo, state: dict[str, Any]) -> None:
        tensors = {name: state.get(key) for key, name in self._tensor_names(info).items()}
        has_begun = any(values is not None for values in tensors.values())
        self.owner.assign(info, "step", torch.tensor(int(state.get("step", has_begun))))
        for name, given in tensors.items():
            self.owner.assign(info, name, torch.zeros(info.param.shape) if given is None else given)

    def blobs(self) -> Blobs:
        extras = {info.name: each for info, each in self._extras.items() if each}
        return {"torch.extras": to_bytes(extras)} if extras else {}, {}

    def prepare_load(self, read_blob: BlobReader) -> Callable[[], None]:
        saved = from_bytes(read_blob("torch.extras", None) or to_bytes({}))
        saved = tree_map_only(Tensor, lambda t: t.to(self.owner.device) if t.ndim else t, saved)

        def finish() -> None:
            self._extras = {info: saved.get(info.name, {}) for info in self.owner.trained}

        return finish

    def take_over(self, old: Self) -> None:
        self.common = old.common
        earlier = {id(info.param): info for info in old.owner.trained}
        for info in self.owner.trained:
            theirs = earlier.get(id(info.param))
            if theirs in old._extras:
                self._extras[info] = old._extras[theirs]
            if theirs is None or not old._tensor_names(theirs):
                continue
            for name in ("step", *self._tensor_names(info).values()):
                values = old.owner.fetch(theirs, name, device=self.owner.device)
                self.owner.assign(info, name, values)
