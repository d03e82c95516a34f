"""The order of a sharded optimizer's step: reduce, measure, clip, and update by the rule."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import ArgumentError, OrderError
from .. import _compat
from .._shard.backward import BackwardHooks
from .._shard.engine_state import EngineState
from .._shard.grad_state import Phase
from .external import TensorRule
from .rule import Rule, group_settings
from .state_guard import StateGuard


@dataclass(eq=False)
class OptimizerDriver:
    """Does the work of a `ShardedOptimizer`, and has all of its state that changes.

    The two are apart because Lightning runs the optimizer's methods with a wrapper of its own as
    `self`, where an assignment would be lost.
    """

    # The optimizer that was passed to `shard`.
    plain: Optimizer
    engine_state: EngineState
    backward: BackwardHooks
    # Makes the rule for an engine.
    make_rule: Callable[[EngineState], Rule]
    # These replace the model's engines if what is trained has changed, and are then collective.
    catch_up: Callable[[], None]
    after_new_group: Callable[[], None]
    max_norm: float | None
    max_value: float | None
    guard: StateGuard = field(default_factory=StateGuard)
    # Once it can no longer step, why.
    why_detached: str | None = None
    # What `consolidate_state_dict` has collected on this rank, until the state changes.
    consolidated: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self.rule = self.make_rule(self.engine_state)
        self.grads = self.engine_state.grads
        self._members = self._list_members()
        trained = {id(info.param) for info in self.grads.trained}
        # Its parameters that are frozen, or no longer in the model.
        self.untrained = [param for param in self.params() if id(param) not in trained]

    def move_to(self, engine_state: EngineState, backward: BackwardHooks) -> None:
        """Goes on in another engine, with the optimizer's state. Collective."""
        old = self.rule
        self.engine_state, self.backward, self.consolidated = engine_state, backward, None
        self.__post_init__()
        self.rule.take_over(old)

    def fits_optimizer(self) -> bool:
        """Whether the engine is still right for the optimizer's groups."""
        return self._list_members() == self._members and self.rule.fits_optimizer()

    def params(self) -> list[Tensor]:
        return [param for group in self.plain.param_groups for param in group["params"]]

    def _list_members(self) -> list[list[int]]:
        return [[id(param) for param in group["params"]] for group in self.plain.param_groups]

    def detach(self, why: str) -> None:
        self.why_detached, self.guard.has_state = why, False
        self.catch_up = self.after_new_group = lambda: None

    def note_state_changed(self) -> None:
        self.consolidated, self.guard.has_state = None, self.rule.keeps_state

    def prepare(self) -> None:
        """Catches up with the program, before the gradients are used."""
        self.backward.finish()
        self.catch_up()
        if self.why_detached:
            raise OrderError(self.why_detached)
        self.grads.detect_clearing()

    def clip(self, max_norm: float, order: float) -> Tensor:
        """Clips the gradients, and returns their norm. If it can, it leaves that to the update."""
        self.prepare()
        grads = self.grads
        is_untouched = grads.phase is not Phase.FINAL and grads.max_norm is None
        if is_untouched and order == grads.norm_type and max_norm != 0:
            norm = grads.norm()
            grads.max_norm = max_norm if max_norm != torch.inf else None
            return norm.float()
        grads.finalize()
        return torch.nn.utils.clip_grad_norm_([i.param for i in grads.trained], max_norm, order)

    def step(self) -> None:
        self.prepare()
        grads = self.grads
        if not self.fits_optimizer():
            raise OrderError("the optimizer's groups have changed, but its model is gone")
        if any(param.grad is not None for param in self.untrained):
            raise OrderError(
                "a parameter that is frozen, or no longer in the model, has a gradient, which no "
                "rank averages. Set it to None, or have the parameter require a gradient."
            )
        if cast(object, self.plain.state) is not self.guard:
            self.guard.refuse()
        self.engine_state.refuse_stale_views()
        self.rule.send_settings()
        if grads.is_measured and (assigned := grads.assigned()):
            raise OrderError(
                f'"{assigned[0].name}" has been assigned a gradient after those of its optimizer '
                "were clipped, unscaled or read. Assign it before that."
            )
        norm = grads.norm()
        self.backward.buffer_sync.at_step()
        self.engine_state.adopt_edits()
        if units := self.backward.units():
            units.release_all()
        max_value = self.max_value
        if self.max_norm is not None:
            self.clip(self.max_norm, grads.norm_type)
        if grads.phase is Phase.FINAL:  # The update no longer changes the gradients.
            if max_value is not None:
                torch.nn.utils.clip_grad_value_([info.param for info in grads.trained], max_value)
                max_value = None
            grads.edits.compare()
        self.guard.is_stepping = True
        try:
            with _compat.profiled("update"):
                self.rule.step(max_value)
        finally:
            self.guard.is_stepping = False
        grads.end_step()
        grads.is_consumed = bool(grads.with_grad)
        self.engine_state.note_weights(grads.trained)
        self.note_state_changed()
        _compat.note_step(self.plain)
        if grads.device.type == "cpu" and not norm.isfinite():
            warnings.warn("a gradient is inf or NaN, so every rank skips this step", stacklevel=4)

    def load_settings(self, groups: list[dict[str, Any]]) -> None:
        for own, given in zip(self.plain.param_groups, group_settings(groups), strict=True):
            own.update(copy.deepcopy(given))
        self.rule.forget_settings()

    def import_states(self, by_param: dict[int, dict[str, Any]]) -> None:
        """Replaces the parameters' states by whole ones, given by the `id` of each parameter."""
        states = {i: state for i in self.grads.trained if (state := by_param.get(id(i.param)))}
        if not isinstance(self.rule, TensorRule):  # The others shard a state as its parameter.
            for info, state in states.items():
                shape = tuple(info.param.shape)
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.ndim > 0 and value.shape != shape:
                        raise ArgumentError(
                            f'{key} of "{info.name}" has shape {tuple(value.shape)}, but the '
                            f"parameter has {shape}"
                        )
        self.rule.import_states(states)
        self.note_state_changed()
        self.guard.has_state &= bool(states)
