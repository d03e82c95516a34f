"""The optimizer that `shard` returns, and the gradient scaler that goes with it."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core import Engine, StepReport
from ..errors import ArgumentError, OrderError
from . import _compat
from ._foreign import ElementRule, TensorRule, common_state_in
from ._fused import FusedRule, States, settings_in
from ._part import Part, Phase
from ._passes import Passes
from ._state_guard import StateGuard


@dataclass(eq=False)
class Stepper:
    """All that changes. Lightning runs the optimizer's methods on a wrapper of its own."""

    plain: Optimizer
    part: Part
    passes: Passes
    rule: FusedRule | ElementRule | TensorRule
    max_norm: float | None
    max_value: float | None
    guard: StateGuard = field(default_factory=StateGuard)
    is_detached: bool = False
    consolidated: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self._members = self._list_members()
        trained = {id(entry.param) for entry in self.part.trained}
        self._frozen = [param for param in self.params() if id(param) not in trained]

    def params(self) -> list[Tensor]:
        return [param for group in self.plain.param_groups for param in group["params"]]

    def _list_members(self) -> list[list[int]]:
        return [[id(param) for param in group["params"]] for group in self.plain.param_groups]

    def detach(self) -> None:
        self.is_detached, self.guard.has_state = True, False

    def note_change(self) -> None:
        """Of the optimizer's state."""
        self.consolidated, self.guard.has_state = None, self.rule.keeps_state

    def clip(self, max_norm: float, order: float) -> Tensor:
        part = self.part
        self.prepare()
        if (
            part.phase is Phase.OPEN
            or part.max_norm is not None
            or order != part.norm_type
            or max_norm == 0
        ):
            part.open()
            return torch.nn.utils.clip_grad_norm_([e.param for e in part.trained], max_norm, order)
        norm = part.norm()
        part.max_norm = max_norm if max_norm != torch.inf else None
        return norm.float()

    def prepare(self) -> None:
        if self.is_detached:
            raise OrderError("the model of this optimizer is no longer sharded")
        self.passes.finish()
        self.part.notice_clearing()

    def step(self) -> None:
        part = self.part
        self.prepare()
        if self._list_members() != self._members or any(p.requires_grad for p in self._frozen):
            raise OrderError(
                "the optimizer has parameters that it lacked, or that were frozen, at shard(). To "
                "train them only later, have requires_grad on at shard() and turn it off after."
            )
        if cast(object, self.plain.state) is not self.guard:
            self.guard.refuse()
        self.rule.send_settings()
        norm = part.norm()
        self.passes.buffer_sync.at_step()
        part.adopt_edits()
        if self.passes.units:
            self.passes.units.release_all()
        max_value = self.max_value
        if self.max_norm is not None:
            self.clip(self.max_norm, part.norm_type)
        if part.phase is Phase.OPEN and max_value is not None:
            torch.nn.utils.clip_grad_value_([e.param for e in part.trained], max_value)
            max_value = None
        if part.phase is Phase.OPEN:
            part.grad_edits.compare()
        self.guard.is_stepping = True
        try:
            self.rule.step(max_value)
        finally:
            self.guard.is_stepping = False
        part.end_step()
        part.is_spent = bool(part.with_gradient)
        part.note_weights(part.trained)
        self.note_change()
        _compat.note_step(self.plain)
        if part.device.type == "cpu" and not norm.isfinite():
            warnings.warn("a gradient is inf or NaN, so every rank skips this step", stacklevel=4)

    def load_settings(self, groups: list[dict[str, Any]]) -> None:
        for own, given in zip(self.plain.param_groups, settings_in(groups), strict=True):
            own.update(copy.deepcopy(given))
        self.rule.forget_settings()

    def import_states(self, by_param: dict[int, dict[str, Any]]) -> None:
        """The states are by the `id` of each parameter."""
        states: States = {
            e: by_param[id(e.param)] for e in self.part.trained if by_param.get(id(e.param))
        }
        for entry, state in states.items() if not isinstance(self.rule, TensorRule) else ():
            for key, value in state.items():
                if (
                    isinstance(value, Tensor)
                    and value.ndim > 0
                    and value.shape != entry.param.shape
                ):
                    raise ArgumentError(
                        f'{key} of "{entry.name}" has shape {tuple(value.shape)}, but the '
                        f"parameter has {tuple(entry.param.shape)}"
                    )
        self.rule.import_states(states)
        self.note_change()
        self.guard.has_state &= bool(states)


class ShardedOptimizer(Optimizer):
    """Shares its `param_groups` with the optimizer that it was made from, so that a scheduler can
    be on either. Its methods are collective, except `state_dict`.
    """

    def __init__(self, stepper: Stepper) -> None:
        plain = stepper.plain
        self._stepper = stepper
        self.__setstate__({"defaults": plain.defaults})
        _compat.swap_step_hooks(self, plain)
        plain.register_step_pre_hook(stepper.guard.refuse_plain_use)
        plain.register_state_dict_pre_hook(stepper.guard.refuse_plain_use)
        plain.register_load_state_dict_pre_hook(stepper.guard.refuse_plain_use)
        vars(plain)["state"] = stepper.guard

    def __getattr__(self, name: str) -> Any:
        """What the plain optimizer's class adds. A method that uses the state is an error."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stepper.plain, name)

    @property
    def state(self) -> Any:
        return self._stepper.guard

    @state.setter
    def state(self, state: object) -> None:
        self._stepper.guard.refuse()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._stepper.plain.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._stepper.plain.param_groups = groups

    @property
    def engine(self) -> Engine:
        """For its reports and traces."""
        return self._stepper.part.engine

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._stepper.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        part = self._stepper.part
        self._stepper.passes.finish()
        zeroed = {e for e in part.trained if e.param.grad is not None and not set_to_none}
        for entry in part.trained:
            entry.param.grad = None
        part.clear(zeroed)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, which works too, but with no pass of its own."""
        return self._stepper.clip(float(max_norm), float(norm_type))

    def add_weight(self, weight: float | Tensor) -> None:
        """With `weighted`: adds to the number of samples or tokens that this step's losses were
        summed over. Call it after the backward pass. It is not collective.
        """
        self._stepper.prepare()
        self.engine.add_weight(float(weight))

    def report(self) -> StepReport:
        """Of the latest step: its norm, and whether it was skipped. It waits for a GPU."""
        return self.engine.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise OrderError("a sharded optimizer takes no more groups: add them before shard()")

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collects the state on the CPU of one rank, for `state_dict`."""
        stepper = self._stepper
        states = {id(e.param): state for e, state in stepper.rule.export_states(to).items()}
        stepper.consolidated = None
        if stepper.part.comm.rank == to:
            numbered = enumerate(stepper.params())
            stepper.consolidated = {i: states[id(p)] for i, p in numbered if id(p) in states}
            stepper.consolidated.update(copy.deepcopy(stepper.rule.common_state()))

    def state_dict(self) -> dict[str, Any]:
        """What the plain optimizer's would be, on the rank that it was consolidated to."""
        states = self._stepper.consolidated
        if states is None:
            raise OrderError(
                "the optimizer's state is sharded: first call consolidate_state_dict() on every "
                "rank, and then this on the one that it names"
            )
        guard = self._stepper.guard
        has_state, guard.has_state = guard.has_state, False
        try:
            return {**super().state_dict(), "state": states}
        finally:
            guard.has_state = has_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that of the plain optimizer, which every rank passes."""
        stepper, groups = self._stepper, state_dict["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ArgumentError("the state has other groups, or other sizes, than this optimizer")
        keys = [key for group in groups for key in group["params"]]
        pairs = zip(stepper.params(), keys, strict=True)
        stepper.import_states({id(param): state_dict["state"].get(key) for param, key in pairs})
        stepper.rule.set_common_state(copy.deepcopy(common_state_in(state_dict["state"])))
        stepper.load_settings(groups)

    def __getstate__(self) -> dict[str, Any]:
        raise OrderError("a sharded optimizer cannot be copied or pickled: use its state_dict()")


class ShardedGradScaler(_compat.GradScalerBase):
    """As `torch.amp.GradScaler`, which works too, but it takes fp16 gradients, and unscales them
    inside the update.
    """

    def _takes_fp16(self, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, ShardedOptimizer)

    def _unscale_in_update(self, optimizer: Optimizer, scale: Tensor) -> Tensor | None:
        if not isinstance(optimizer, ShardedOptimizer):
            return None
        stepper = optimizer._stepper
        part = stepper.part
        stepper.prepare()
        if part.is_measured:
            return None
        part.unscale(scale)
        return (~part.norm().isfinite()).float()
