"""The optimizer that `shard` returns, and the gradient scaler that goes with it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core import Engine, StepReport
from ...errors import ArgumentError, OrderError
from .. import _compat
from .driver import OptimizerDriver
from .external import common_state_in


class ShardedOptimizer(Optimizer):
    """Shares its `param_groups` with the optimizer that it was made from, so that a scheduler can
    be on either. Its methods are collective, except `state_dict`.
    """

    def __init__(self, driver: OptimizerDriver) -> None:
        plain = driver.plain
        self._driver = driver
        self.__setstate__({"defaults": plain.defaults})
        _compat.swap_step_hooks(self, plain)
        plain.register_step_pre_hook(driver.guard.refuse_plain_use)
        plain.register_state_dict_pre_hook(driver.guard.refuse_plain_use)
        plain.register_load_state_dict_pre_hook(driver.guard.refuse_plain_use)
        vars(plain)["state"] = driver.guard

    def __getattr__(self, name: str) -> Any:
        """What the plain optimizer's class adds. A method that uses the state is an error."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._driver.plain, name)

    @property
    def state(self) -> Any:
        return self._driver.guard

    @state.setter
    def state(self, state: object) -> None:
        self._driver.guard.refuse()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._driver.plain.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._driver.plain.param_groups = groups

    @property
    def engine(self) -> Engine:
        """For its reports and traces."""
        return self._driver.engine_state.engine

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._driver.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        engine_state = self._driver.engine_state
        self._driver.backward.finish()
        zeroed = {e for e in engine_state.trained if e.param.grad is not None and not set_to_none}
        for info in engine_state.trained:
            info.param.grad = None
        engine_state.clear_grads(zeroed)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, which works too, but with no pass of its own."""
        return self._driver.clip(float(max_norm), float(norm_type))

    def add_weight(self, weight: float | Tensor) -> None:
        """With `weighted`: adds to the number of samples or tokens that this step's losses were
        summed over. Call it after the backward pass. It is not collective.
        """
        self._driver.prepare()
        self.engine.add_weight(float(weight))

    def report(self) -> StepReport:
        """Of the latest step: its norm, and whether it was skipped. It waits for a GPU."""
        return self.engine.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise OrderError("a sharded optimizer takes no more groups: add them before shard()")

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collects the state on the CPU of one rank, for `state_dict`."""
        driver = self._driver
        states = {id(e.param): state for e, state in driver.rule.export_states(to).items()}
        driver.consolidated = None
        if driver.engine_state.comm.rank == to:
            numbered = enumerate(driver.params())
            driver.consolidated = {i: states[id(p)] for i, p in numbered if id(p) in states}
            driver.consolidated.update(copy.deepcopy(driver.rule.common_state()))

    def state_dict(self) -> dict[str, Any]:
        """What the plain optimizer's would be, on the rank that it was consolidated to."""
        states = self._driver.consolidated
        if states is None:
            raise OrderError(
                "the optimizer's state is sharded: first call consolidate_state_dict() on every "
                "rank, and then this on the one that it names"
            )
        guard = self._driver.guard
        has_state, guard.has_state = guard.has_state, False
        try:
            return {**super().state_dict(), "state": states}
        finally:
            guard.has_state = has_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that of the plain optimizer, which every rank passes."""
        driver, groups = self._driver, state_dict["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ArgumentError("the state has other groups, or other sizes, than this optimizer")
        keys = [key for group in groups for key in group["params"]]
        pairs = zip(driver.params(), keys, strict=True)
        driver.import_states({id(param): state_dict["state"].get(key) for param, key in pairs})
        driver.rule.set_common_state(copy.deepcopy(common_state_in(state_dict["state"])))
        driver.load_settings(groups)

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
        driver = optimizer._driver
        engine_state = driver.engine_state
        driver.prepare()
        if engine_state.is_measured:
            return None
        engine_state.unscale(scale)
        return (~engine_state.norm().isfinite()).float()
