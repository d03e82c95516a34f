"""Optimizers that are made after `shard`, from a sharded model's parameters.

PyTorch has no hook for a new optimizer, so `Optimizer.add_param_group` is wrapped. Such an
optimizer then *waits*: its class is replaced by a subclass whose collective methods first have the
model *adopt* it. That turns the same object into a `ShardedOptimizer`, so schedulers and other
holders need not know.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import _compat
from .driver import OptimizerDriver
from .optimizer import ShardedOptimizer
from .state_view import StateView

_ADOPTING = (
    *("step", "zero_grad", "load_state_dict"),
    *("clip_grad_norm_", "add_weight", "consolidate_state_dict"),
)
_watchers: "weakref.WeakSet[LateOptimizers]" = weakref.WeakSet()
# The class that each class of waiting optimizers stands in for.
_plain_classes: dict[type, type[Optimizer]] = {}


def ids_in(optimizer: Optimizer) -> set[int]:
    return {id(param) for group in optimizer.param_groups for param in group["params"]}


def adopt_if_waiting(optimizer: object) -> None:
    """Makes a waiting optimizer a sharded one, if it has something to train. Collective if so."""
    for watcher in list(_watchers):
        if any(optimizer is each for each in watcher.ready()):
            watcher.adopt(optimizer)


def adopt_older(optimizer: Optimizer) -> None:
    """As `adopt_if_waiting`, also for an optimizer that was made before its model was sharded."""
    if not isinstance(optimizer.state, StateView):
        for watcher, group in itertools.product(_watchers, optimizer.param_groups):
            watcher.notice(optimizer, group)
        adopt_if_waiting(optimizer)


def stop_waiting(optimizer: Optimizer) -> None:
    optimizer.__class__ = _plain_classes.get(type(optimizer), type(optimizer))


def plain_copy(waiting: Optimizer) -> Optimizer:
    """Returns an optimizer of the original class, with the same groups, state and hooks."""
    plain = object.__new__(_plain_classes.get(type(waiting), type(waiting)))
    vars(plain).update(vars(waiting))
    vars(plain).pop("step", None)  # A scheduler has bound it to the original.
    return plain


def become_sharded(waiting: Optimizer, driver: OptimizerDriver) -> None:
    marks = _compat.schedulers_marks(waiting)
    vars(waiting).clear()
    waiting.__class__ = ShardedOptimizer
    ShardedOptimizer.__init__(waiting, driver)  # type: ignore[arg-type]
    vars(waiting).update(marks)


@functools.cache
def _waiting_class(kind: type[Optimizer]) -> type:
    def adopting(name: str) -> Callable[..., Any]:
        def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            adopt_if_waiting(self)
            now = ShardedOptimizer if isinstance(self, ShardedOptimizer) else kind
            return getattr(now, name)(self, *args, **kwargs)

        return method

    waiting = type(kind.__name__, (kind,), {name: adopting(name) for name in _ADOPTING})
    _plain_classes[waiting] = kind
    return waiting


@functools.cache
def _watch_new_groups() -> None:
    add = Optimizer.add_param_group

    @functools.wraps(add)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        if not isinstance(getattr(self, "state", None), StateView):
            for watcher in list(_watchers):
                watcher.notice(self, param_group)

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]


class LateOptimizers:
    """The optimizers that wait for one sharded model."""

    def __init__(
        self, model: nn.Module, drivers: list[OptimizerDriver], adopt: Callable[[Any], None]
    ) -> None:
        """`drivers` is the model's own list, which changes."""
        self._model = weakref.ref(model)
        self._drivers = drivers
        self.adopt = adopt
        self._waiting: list[weakref.ref[Optimizer]] = []
        _watchers.add(self)
        _watch_new_groups()

    def remove(self) -> None:
        for optimizer in self._alive():
            stop_waiting(optimizer)
        _watchers.discard(self)

    def _params(self) -> Iterable[nn.Parameter]:
        model = self._model()
        return () if model is None else model.parameters()

    def _alive(self) -> list[Optimizer]:
        alive = [each for ref in self._waiting if type(each := ref()) in _plain_classes and each]
        self._waiting = [weakref.ref(each) for each in alive]
        return alive

    def notice(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Has an optimizer wait if its new group has any of the model's parameters."""
        # One that shares a sharded optimizer's groups is a wrapper, and leaves the step to that.
        is_wrapper = any(group is g for each in self._drivers for g in each.plain.param_groups)
        is_ours = not {id(param) for param in group["params"]}.isdisjoint(map(id, self._params()))
        if is_ours and not is_wrapper and optimizer not in self._alive():
            if type(optimizer) not in _plain_classes:
                optimizer.__class__ = _waiting_class(type(optimizer))  # type: ignore[arg-type]
            self._waiting.append(weakref.ref(optimizer))

    def ready(self) -> list[Optimizer]:
        """Returns those that have only the model's parameters, and one that requires a gradient."""
        alive = self._alive()
        params = list(self._params()) if alive else []
        ours, trainable = set(map(id, params)), {id(p) for p in params if p.requires_grad}
        return [each for each in alive if ids_in(each) <= ours and ids_in(each) & trainable]

    def without_rivals(self) -> list[Optimizer]:
        """Returns the ready ones that share no parameter with another optimizer.

        They can be adopted before they are used. Of rivals, only use shows which one is meant.
        """
        ready = self.ready()
        everyone = [*ready, *(driver.plain for driver in self._drivers)]
        return [
            each
            for each in ready
            if all(other is each or ids_in(each).isdisjoint(ids_in(other)) for other in everyone)
        ]
