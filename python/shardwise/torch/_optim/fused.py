"""AdamW, Adam and SGD, which the engine runs itself."""

from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from ... import _core
from ...errors import ArgumentError
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo

States = dict[ParamInfo, dict[str, Any]]


def settings_of(optimizer: Optimizer) -> list[_core.Optimizer] | None:
    """None unless the engine computes just what this optimizer would. A subclass may not."""
    groups = optimizer.param_groups
    extras = ("amsgrad", "maximize", "differentiable")
    if type(optimizer) not in (AdamW, Adam, SGD) or any(g.get(e) for g in groups for e in extras):
        return None
    return [_sgd(group) if type(optimizer) is SGD else _adam(group) for group in groups]


def _sgd(group: dict[str, Any]) -> _core.Optimizer:
    return _core.sgd(
        float(group["lr"]),
        momentum=float(group["momentum"]),
        dampening=float(group["dampening"]),
        weight_decay=float(group["weight_decay"]),
        nesterov=bool(group["nesterov"]),
    )


def _adam(group: dict[str, Any]) -> _core.Optimizer:
    first, second = group["betas"]
    return (_core.adamw if group["decoupled_weight_decay"] else _core.adam)(
        float(group["lr"]),
        betas=(float(first), float(second)),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
    )


class FusedRule:
    stored_name = "FusedRule"

    def __init__(self, engine_state: EngineState, optimizer: Optimizer) -> None:
        self._engine_state = engine_state
        self._optimizer = optimizer
        self._has_momentum = [bool(group.get("momentum")) for group in optimizer.param_groups]

    @property
    def keeps_state(self) -> bool:
        return type(self._optimizer) is not SGD or any(self._has_momentum)

    def common_state(self) -> dict[str, Any]:
        return {}

    def set_common_state(self, state: dict[str, Any]) -> None:
        pass

    def forget_settings(self) -> None:
        pass

    def send_settings(self) -> None:
        settings = settings_of(self._optimizer)
        if settings is None:
            raise ArgumentError("amsgrad, maximize and differentiable must be set before shard()")
        for group, each in enumerate(settings):
            self._engine_state.engine.set_optimizer(group, each)

    def step(self, max_value: float | None) -> None:
        engine_state = self._engine_state
        engine_state.norm()
        engine_state.engine.update(
            max_norm=engine_state.max_norm, max_value=max_value, stream=engine_state.stream
        )

    def _tensors(self, info: ParamInfo) -> dict[str, str]:
        if type(self._optimizer) is not SGD:
            return {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
        return {"momentum_buffer": "moment1"} if self._has_momentum[info.group] else {}

    def export_states(self, root: int) -> States:
        states: States = {}
        for info in self._engine_state.trained:
            steps = self._engine_state.fetch(info, "step", root)
            state = {
                key: self._engine_state.fetch(info, name, root)
                for key, name in self._tensors(info).items()
            }
            if steps and state:
                states[info] = (
                    state if type(self._optimizer) is SGD else {"step": steps.float(), **state}
                )
        return states

    def import_states(self, states: States) -> None:
        for info, state in states.items():
            missing = self._tensors(info).keys() - state.keys()
            if missing:
                raise ArgumentError(f'the state of "{info.name}" has no {min(missing)}')
        for info in self._engine_state.trained:
            state = states.get(info, {})
            tensors = {name: state.get(key) for key, name in self._tensors(info).items()}
            has_begun = any(values is not None for values in tensors.values())
            self._engine_state.assign(info, "step", torch.tensor(int(state.get("step", has_begun))))
            for name, values in tensors.items():
                self._engine_state.assign(
                    info, name, torch.zeros(info.param.shape) if values is None else values
                )

    def blobs(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        return {}, {}

    def prepare_load(self, checkpoint: _core.Checkpoint) -> Any:
        return lambda: None
