"""The order of a sharded optimizer's step: reduce, measure, clip, and update by the rule."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import MismatchError, OrderError
from .. import _compat
from .._shard.backward import BackwardHooks
from .._shard.engine_state import EngineState
from .._shard.grad_state import CHANGED_DIFFERENTLY
from .rule import Rule, group_settings
from .state_view import StateView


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
    # Whether the plain optimizer's own `step` is being run for the sharded one.
    is_stepping: bool = False
    # Once it can no longer step, why.
    why_detached: str | None = None
    # What `consolidate_state_dict` has collected on this rank, until the state changes.
    consolidated: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self._use_engine()
        self.state = StateView(self.rule)

    def _use_engine(self) -> None:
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
        self._use_engine()
        self.rule.take_over(old)
        self.state.use(self.rule)

    def fits_optimizer(self) -> bool:
        """Whether the engine is still right for the optimizer's groups."""
        return self._list_members() == self._members and self.rule.fits_optimizer()

    def params(self) -> list[Tensor]:
        return [param for group in self.plain.param_groups for param in group["params"]]

    def _list_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.plain.param_groups]

    def detach(self, why: str) -> None:
        self.why_detached = why
        self.catch_up = self.after_new_group = lambda: None

    def note_state_changed(self) -> None:
        """Follows a load, which has replaced the state."""
        self.consolidated = None
        self.state.forget()

    def refuse_plain_use(self, *_: object) -> None:
        if not self.is_stepping:
            raise OrderError("this optimizer has been sharded: use the one that shard() returned")

    def notice_assigned_state(self) -> None:
        """Takes what has been assigned to the plain optimizer's `state`, as by its own methods."""
        if cast(object, self.plain.state) is not self.state:
            self.state.replace(self.plain.state)
            vars(self.plain)["state"] = self.state

    def commit_state(self) -> None:
        """Gives the rule what the program has written to the state. Collective."""
        self.notice_assigned_state()
        self.state.commit(self.engine_state.wait_for_readers)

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
        if order == grads.norm_type and max_norm != 0:
            return grads.clip_in_update(max_norm)
        grads.norm()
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
        self.notice_assigned_state()
        self.engine_state.refuse_stale_views()
        self.rule.send_settings()
        try:
            if self.max_norm is not None:
                self.clip(self.max_norm, grads.norm_type)
            norm = grads.norm()
        except MismatchError as error:
            if "sw_engine_edit_grads" not in str(error) or CHANGED_DIFFERENTLY in str(error):
                raise
            raise MismatchError(f"{error}\nThat is because {CHANGED_DIFFERENTLY}") from None
        self.backward.buffer_sync.at_step()
        self.engine_state.adopt_edits()
        grads.sums.max_value = self.max_value
        self.state.commit(self.rule.join_step)
        self.is_stepping = True
        try:
            with _compat.profiled("update"):
                self.rule.step()
        finally:
            self.is_stepping = False
        grads.end_step()
        self.engine_state.note_weights(grads.trained)
        self.consolidated = None
        self.state.refresh()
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
        self.rule.import_states(states)
        self.note_state_changed()
