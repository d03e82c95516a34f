"""AdamW, Adam and SGD, which the engine runs itself."""

from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from .. import _core
from ..errors import ArgumentError
from ._inventory import Entry
from ._part import Part

States = dict[Entry, dict[str, Any]]


def settings_in(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A function among them is the program's, and is neither saved nor loaded."""
    members = ("params", "param_names")
    return [{k: v for k, v in g.items() if k not in members and not callable(v)} for g in groups]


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
    def __init__(self, part: Part, optimizer: Optimizer) -> None:
        self._part = part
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
            self._part.engine.set_optimizer(group, each)

    def step(self, max_value: float | None) -> None:
        part = self._part
        part.norm()
        part.engine.update(max_norm=part.max_norm, max_value=max_value, stream=part.stream)

    def _tensors(self, entry: Entry) -> dict[str, str]:
        if type(self._optimizer) is not SGD:
            return {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
        return {"momentum_buffer": "moment1"} if self._has_momentum[entry.group] else {}

    def export_states(self, root: int) -> States:
        states: States = {}
        for entry in self._part.trained:
            steps = self._part.fetch(entry, "step", root)
            state = {
                key: self._part.fetch(entry, name, root)
                for key, name in self._tensors(entry).items()
            }
            if steps and state:
                states[entry] = (
                    state if type(self._optimizer) is SGD else {"step": steps.float(), **state}
                )
        return states

    def import_states(self, states: States) -> None:
        for entry, state in states.items():
            missing = self._tensors(entry).keys() - state.keys()
            if missing:
                raise ArgumentError(f'the state of "{entry.name}" has no {min(missing)}')
        for entry in self._part.trained:
            state = states.get(entry, {})
            tensors = {name: state.get(key) for key, name in self._tensors(entry).items()}
            has_begun = any(values is not None for values in tensors.values())
            self._part.assign(entry, "step", torch.tensor(int(state.get("step", has_begun))))
            for name, values in tensors.items():
                self._part.assign(
                    entry, name, torch.zeros(entry.param.shape) if values is None else values
                )

    def blobs(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        return {}, {}

    def prepare_load(self, checkpoint: _core.Checkpoint) -> Any:
        return lambda: None
