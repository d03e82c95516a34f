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
    """The optimizer that `shard` returns, with its state sharded over the ranks.

    Use it as you would the plain optimizer that it was made from. The two share their
    `param_groups`, so a learning rate scheduler can be on either, but only this one may step.
    Methods that the plain optimizer's class adds, such as a schedule-free optimizer's ``eval``, can
    be called on this one. It cannot be copied or pickled: use `state_dict` or `save`.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> loss_fn(model(x), y).backward()
        >>> norm = optimizer.clip_grad_norm_(1.0)
        >>> optimizer.step()
        >>> optimizer.zero_grad()
        >>> was_skipped = optimizer.report().skipped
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
        """The plain optimizer's state, with its usual keys and whole tensors.

        A rank fetches a tensor from the shards when it touches it. You may read, change and clear
        the state, alike on all ranks. Changes reach the shards in the next step or save.
        """
        self._driver.notice_assigned_state()
        return self._driver.state

    @state.setter
    def state(self, state: Any) -> None:
        self.state.replace(state)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The plain optimizer's groups. Change their settings alike on all ranks."""
        return self._driver.plain.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._driver.plain.param_groups = groups

    @property
    def engine(self) -> Engine:
        """The `shardwise.Engine` that has this optimizer's parameters, for reports and traces.

        The engine is replaced when what is trained changes, so do not keep it across such a change.
        """
        return self._driver.engine_state.engine

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clips the averaged gradients and updates the weights. Every rank must call it.

        If a gradient is inf or NaN on any rank, all ranks skip the update and the skip is logged.

        Args:
            closure: A function that runs the forward and backward pass and returns the loss. It is
                called once, before the update. By default there is none.

        Returns:
            What `closure` has returned, or None.

        Raises:
            shardwise.DivergedError: Earlier skips have reached `shard`'s `max_skips` or
                `min_loss_scale`.
            shardwise.MismatchError: The ranks differ in their settings, or in how they have changed
                the gradients.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._driver.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients. Every rank must call it.

        Without this call gradients add up across steps, as in plain PyTorch. At stage 3, call it
        before the forward pass, so that the activations can have the gradients' memory.

        Args:
            set_to_none: If True, the default, the next step leaves out a parameter that no rank has
                used by then. If False, that parameter is stepped with a gradient of zeros.
        """
        self._driver.backward.finish()
        self._driver.catch_up()
        self._driver.grads.zero_grad(set_to_none=set_to_none)
        for param in self._driver.untrained:
            param.grad = None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips the norm of this optimizer's averaged gradients. Every rank must call it.

        The result is that of `torch.nn.utils.clip_grad_norm_`, but the gradients are scaled inside
        the update, which saves a pass over them. It also takes gradients that you have assigned or
        that came from under `no_sync()`, since it averages them first.

        Args:
            max_norm: The limit on the norm of all of this optimizer's gradients together.
            norm_type: The order of the norm, by default 2. Any other order than `shard`'s
                `norm_type` costs a pass over the gradients.

        Returns:
            The norm before clipping, as a tensor with one element.
        """
        return self._driver.clip(float(max_norm), float(norm_type))

    def add_weight(self, weight: float | Tensor) -> None:
        """Counts the samples or tokens of a backward pass, for `shard`'s option `weighted`.

        The step divides the summed gradients by the total over all passes and ranks, and is skipped
        if that is zero. Each rank calls this after its backward pass, and waits for no other.

        Example:
            >>> optimizer = torch.optim.AdamW(model.parameters())
            >>> model, optimizer = shardwise.torch.shard(model, optimizer, weighted=True)
            >>> loss_fn(model(x), y, reduction="sum").backward()
            >>> optimizer.add_weight(len(x))
            >>> optimizer.step()
            >>> optimizer.zero_grad()

        Args:
            weight: The number of samples or tokens that this rank's loss was summed over.
        """
        self._driver.prepare()
        self.engine.add_weight(float(weight))

    def report(self) -> StepReport:
        """Returns the latest step's gradient norm, and whether that step was skipped.

        One rank may call it alone. On a GPU it waits until the step has run.
        """
        report, unedited = self.engine.report(), self._driver.grads.sums.unedited_norm
        if unedited is not None:
            report.norm = float(unedited)
        return report

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of the model's parameters to those that it trains. Every rank must call it.

        The weights, the optimizer state and the gradients move to new engines, so for a moment a
        rank holds its shards twice. A layer that is new in the model gets rank 0's values.

        Args:
            param_group: A dictionary with "params" and any settings, as for the plain optimizer.
        """
        self._driver.plain.add_param_group(param_group)
        self._driver.after_new_group()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collects the whole state on one rank's CPU, for `state_dict`. Every rank must call it.

        You need it only with the partitions "tensors" and "none", if the other ranks may have ended
        by the time that `state_dict` is called. The copy is dropped in the next step.

        Args:
            to: The rank that gets the state, by default 0.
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
        """Returns a state dict that the plain optimizer can load, with whole tensors on the CPU.

        One rank may call it alone, and reads the other ranks' shards. With the partitions "tensors"
        and "none" those ranks must still be running, unless `consolidate_state_dict` came first.
        `save` stores the state without ever holding all of it on one rank.
        """
        driver = self._driver
        if driver.consolidated is None or self.state.has_changes():
            packed = super().state_dict()
            return {**packed, "state": {k: snapshot_of(v) for k, v in packed["state"].items()}}
        with driver.state.hidden():
            return {**super().state_dict(), "state": driver.consolidated}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the state and the groups' settings. Every rank must call it.

        Args:
            state_dict: What `state_dict` has returned, of this class or of the plain optimizer.
                Every rank passes the same.

        Raises:
            shardwise.ArgumentError: The state has other groups or shapes than this optimizer.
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

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self._driver.plain!r})"

    def __getstate__(self) -> dict[str, Any]:
        raise OrderError("a sharded optimizer cannot be copied or pickled: use its state_dict()")


class ShardedGradScaler(_compat.GradScalerBase):
    """A `torch.amp.GradScaler` that takes fp16 gradients, and unscales them inside the update.

    It has the arguments and the methods of PyTorch's class. That class works on a sharded model
    too, but it is slower, and refuses the fp16 gradients of ``compute_dtype=torch.float16``. Every
    rank must call `unscale_` and `step`.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model, optimizer = shardwise.torch.shard(model, optimizer, compute_dtype=torch.float16)
        >>> scaler = shardwise.torch.ShardedGradScaler("cpu", init_scale=1024)
        >>> scaler.scale(loss_fn(model(x).float(), y)).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
    """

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
