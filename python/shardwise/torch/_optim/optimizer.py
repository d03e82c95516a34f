"""The optimizer that `shard` returns, and the gradient scaler that goes with it."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core import Engine, StepReport
from ...errors import ArgumentError, OrderError
from .. import _compat
from .._shard.hooks import weak_callback
from .driver import OptimizerDriver
from .precise_params import precise_params
from .rule import common_state_in
from .state_view import snapshot_of


class ShardedOptimizer(Optimizer):
    """The optimizer that `shard` returns. Its methods are collective unless they say otherwise.

    It shares its `param_groups` with the optimizer that it was made from, so a scheduler can be on
    either.
    """

    def __init__(self, driver: OptimizerDriver) -> None:
        plain = driver.plain
        self._driver = driver
        self.__setstate__({"defaults": plain.defaults})
        _compat.swap_step_hooks(self, plain)
        plain.register_step_pre_hook(weak_callback(driver.refuse_plain_use))
        plain.register_state_dict_pre_hook(weak_callback(driver.refuse_plain_use))
        plain.register_load_state_dict_pre_hook(weak_callback(driver.refuse_plain_use))
        vars(plain)["state"] = driver.state

    def __getattr__(self, name: str) -> Any:
        """Forwards what the plain optimizer's class adds."""
        if name.startswith("_"):
            raise AttributeError(name)
        driver = self._driver
        found = getattr(driver.plain, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            with precise_params(driver.plain, driver.engine_state, driver.state):
                result = found(*args, **kwargs)
            driver.notice_assigned_state()
            return self if result is driver.plain else result

        return method

    @property
    def state(self) -> Any:
        self._driver.notice_assigned_state()
        return self._driver.state

    @state.setter
    def state(self, state: Any) -> None:
        self.state.replace(state)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._driver.plain.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._driver.plain.param_groups = groups

    @property
    def engine(self) -> Engine:
        """The engine that has this optimizer's parameters, for its reports and traces."""
        return self._driver.engine_state.engine

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every rank's weights, unless a gradient is inf or NaN.

        Args:
            closure: Runs the forward and backward pass once, and returns the loss.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._driver.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients.

        Args:
            set_to_none: If false, a parameter that goes unused next is stepped with zeros.
        """
        self._driver.backward.finish()
        self._driver.catch_up()
        self._driver.grads.zero_grad(set_to_none=set_to_none)
        for param in self._driver.untrained:
            param.grad = None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips as `torch.nn.utils.clip_grad_norm_` does, but inside the update, at no cost.

        Args:
            max_norm: The limit on the norm of all of this optimizer's gradients together.
            norm_type: The norm's order. Any other than that of `shard` costs a pass.

        Returns:
            The norm before clipping.
        """
        return self._driver.clip(float(max_norm), float(norm_type))

    def add_weight(self, weight: float | Tensor) -> None:
        """With `weighted`, adds to this step's divisor, after a backward pass. Not collective.

        Args:
            weight: The number of samples or tokens that this rank's loss was summed over.
        """
        self._driver.prepare()
        self.engine.add_weight(float(weight))

    def report(self) -> StepReport:
        """Returns the latest step's norm and whether it was skipped. It waits for a GPU."""
        report, unedited = self.engine.report(), self._driver.grads.sums.unedited_norm
        if unedited is not None:
            report.norm = float(unedited)
        return report

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of the model's parameters, as the plain optimizer does."""
        self._driver.plain.add_param_group(param_group)
        self._driver.after_new_group()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collects the whole state on one rank's CPU, for `state_dict`.

        Args:
            to: The rank that gets it.
        """
        driver = self._driver
        driver.catch_up()
        driver.commit_state()
        states = {id(i.param): state for i, state in driver.rule.export_states(to).items()}
        driver.consolidated = None
        if driver.engine_state.comm.rank == to:
            numbered = enumerate(driver.params())
            driver.consolidated = {i: states[id(p)] for i, p in numbered if id(p) in states}
            driver.consolidated.update(copy.deepcopy(driver.rule.common))

    def state_dict(self) -> dict[str, Any]:
        """Returns the plain optimizer's state dict, on the CPU. One rank may call it alone.

        It reads the other ranks' shards, unless `consolidate_state_dict` has collected them.
        """
        driver = self._driver
        if driver.consolidated is None or self.state.has_changes():
            packed = super().state_dict()
            return {**packed, "state": {k: snapshot_of(v) for k, v in packed["state"].items()}}
        with driver.state.hidden():
            return {**super().state_dict(), "state": driver.consolidated}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the state and the groups' settings.

        Args:
            state_dict: A state dict of the plain optimizer. Every rank passes the same.
        """
        driver, groups = self._driver, state_dict["param_groups"]
        driver.catch_up()
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ArgumentError("the state has other groups, or other sizes, than this optimizer")
        keys = [key for group in groups for key in group["params"]]
        pairs = zip(driver.params(), keys, strict=True)
        driver.import_states({id(param): state_dict["state"].get(key) for param, key in pairs})
        driver.rule.common = copy.deepcopy(common_state_in(state_dict["state"]))
        driver.load_settings(groups)

    def __getstate__(self) -> dict[str, Any]:
        raise OrderError("a sharded optimizer cannot be copied or pickled: use its state_dict()")


class ShardedGradScaler(_compat.GradScalerBase):
    """A `torch.amp.GradScaler` that takes fp16 gradients, and unscales inside the update."""

    def _takes_fp16(self, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, ShardedOptimizer)

    def _unscale_in_update(self, optimizer: Optimizer, scale: Tensor) -> Tensor | None:
        if not isinstance(optimizer, ShardedOptimizer):
            return None
        optimizer._driver.prepare()
        grads = optimizer._driver.grads
        if grads.is_measured:
            return None
        grads.unscale(scale)
        return (~grads.norm().isfinite()).float()
