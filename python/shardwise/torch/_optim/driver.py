"""The optimizer that `shard` returns, and the gradient scaler that goes with it."""

import copy
import warnings
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import ArgumentError, OrderError
from .. import _compat
from .._shard.backward import BackwardHooks
from .._shard.engine_state import EngineState, Phase
from .external import ElementRule, TensorRule
from .fused import FusedRule, States
from .rule import group_settings
from .state_guard import StateGuard


@dataclass(eq=False)
class OptimizerDriver:
    """All that changes. Lightning runs the optimizer's methods on a wrapper of its own."""

    plain: Optimizer
    engine_state: EngineState
    backward: BackwardHooks
    rule: FusedRule | ElementRule | TensorRule
    max_norm: float | None
    max_value: float | None
    guard: StateGuard = field(default_factory=StateGuard)
    is_detached: bool = False
    consolidated: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self._members = self._list_members()
        trained = {id(info.param) for info in self.engine_state.trained}
        self._frozen = [param for param in self.params() if id(param) not in trained]

    def params(self) -> list[Tensor]:
        return [param for group in self.plain.param_groups for param in group["params"]]

    def _list_members(self) -> list[list[int]]:
        return [[id(param) for param in group["params"]] for group in self.plain.param_groups]

    def detach(self) -> None:
        self.is_detached, self.guard.has_state = True, False

    def note_state_changed(self) -> None:
        """Of the optimizer's state."""
        self.consolidated, self.guard.has_state = None, self.rule.keeps_state

    def clip(self, max_norm: float, order: float) -> Tensor:
        engine_state = self.engine_state
        self.prepare()
        if (
            engine_state.phase is Phase.OPEN
            or engine_state.max_norm is not None
            or order != engine_state.norm_type
            or max_norm == 0
        ):
            engine_state.open()
            return torch.nn.utils.clip_grad_norm_(
                [e.param for e in engine_state.trained], max_norm, order
            )
        norm = engine_state.norm()
        engine_state.max_norm = max_norm if max_norm != torch.inf else None
        return norm.float()

    def prepare(self) -> None:
        if self.is_detached:
            raise OrderError("the model of this optimizer is no longer sharded")
        self.backward.finish()
        self.engine_state.notice_clearing()

    def step(self) -> None:
        engine_state = self.engine_state
        self.prepare()
        if self._list_members() != self._members or any(p.requires_grad for p in self._frozen):
            raise OrderError(
                "the optimizer has parameters that it lacked, or that were frozen, at shard(). To "
                "train them only later, have requires_grad on at shard() and turn it off after."
            )
        if cast(object, self.plain.state) is not self.guard:
            self.guard.refuse()
        self.rule.send_settings()
        norm = engine_state.norm()
        self.backward.buffer_sync.at_step()
        engine_state.adopt_edits()
        if self.backward.units:
            self.backward.units.release_all()
        max_value = self.max_value
        if self.max_norm is not None:
            self.clip(self.max_norm, engine_state.norm_type)
        if engine_state.phase is Phase.OPEN and max_value is not None:
            torch.nn.utils.clip_grad_value_([e.param for e in engine_state.trained], max_value)
            max_value = None
        if engine_state.phase is Phase.OPEN:
            engine_state.grad_edits.compare()
        self.guard.is_stepping = True
        try:
            self.rule.step(max_value)
        finally:
            self.guard.is_stepping = False
        engine_state.end_step()
        engine_state.is_spent = bool(engine_state.with_gradient)
        engine_state.note_weights(engine_state.trained)
        self.note_state_changed()
        _compat.note_step(self.plain)
        if engine_state.device.type == "cpu" and not norm.isfinite():
            warnings.warn("a gradient is inf or NaN, so every rank skips this step", stacklevel=4)

    def load_settings(self, groups: list[dict[str, Any]]) -> None:
        for own, given in zip(self.plain.param_groups, group_settings(groups), strict=True):
            own.update(copy.deepcopy(given))
        self.rule.forget_settings()

    def import_states(self, by_param: dict[int, dict[str, Any]]) -> None:
        """The states are by the `id` of each parameter."""
        states: States = {
            e: by_param[id(e.param)] for e in self.engine_state.trained if by_param.get(id(e.param))
        }
        for info, state in states.items() if not isinstance(self.rule, TensorRule) else ():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 0 and value.shape != info.param.shape:
                    raise ArgumentError(
                        f'{key} of "{info.name}" has shape {tuple(value.shape)}, but the '
                        f"parameter has {tuple(info.param.shape)}"
                    )
        self.rule.import_states(states)
        self.note_state_changed()
        self.guard.has_state &= bool(states)
