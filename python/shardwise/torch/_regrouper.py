"""Follows the program when it changes what is trained, and by which optimizer.

An engine's parameters and groups are fixed. So the model then *regroups*: it makes new engines, and
moves all state over, one tensor at a time. That is collective, so it waits for a call that all
ranks make: one of an optimizer's, the end of a backward pass, or at stage 3 a forward pass that may
train.
"""

import weakref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import OrderError
from . import _compat
from ._optim import late
from ._optim.driver import OptimizerDriver
from ._shard.engine_state import EngineState
from ._shard.hooks import weak_callback
from ._shard.params import ParamInfo, owners
from ._shard.pending_grads import PendingGrads, check_same_start
from ._sharding import Sharding, choose_rule, initial_states
from ._tensors import is_strided


class Regrouper:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding: Sharding = weakref.proxy(sharding)
        adopt = weak_callback(self._adopt)
        self._late = late.LateOptimizers(sharding.model, sharding.drivers, adopt)
        # The parameters that have left the model, but are still in an optimizer.
        self._removed: list[ParamInfo] = []
        # Autograd's task that is known to end in adopting an optimizer.
        self._adopting_task: int | None = None

    def remove(self) -> None:
        self._late.remove()

    # When to regroup.

    def catch_up(self, *, ends_pass: bool = False) -> None:
        """Regroups if the engines no longer fit the program. Collective if so."""
        drivers, added = self._sharding.drivers, self._late.without_rivals()
        has_new_params = bool(drivers) and bool(self._sharding.untrained.requiring_gradients())
        if added or has_new_params or not all(driver.fits_optimizer() for driver in drivers):
            self._regroup(list(drivers), added, ends_pass=ends_pass)

    def after_pass(self) -> None:
        self.catch_up(ends_pass=True)

    def after_new_group(self) -> None:
        """Regroups at once for new parameters, so that all ranks compute with rank 0's values."""
        if self._new_params():
            self.catch_up()

    def on_untrained_gradient(self, name: str, param: Tensor) -> None:
        """Has the pass end in regrouping, if that gives the gradient to an engine."""
        task = _compat.current_graph_task()
        if task != self._adopting_task and not self._late.without_rivals():
            param.grad = None
            raise OrderError(
                f'"{name}" has got a gradient, but the model is without an optimizer, so the ranks '
                "do not average it. To train, pass one to shard(). One that is made later must "
                "have only this model's parameters, and share none with another. For the "
                "gradients of inputs, call model.requires_grad_(False)."
            )
        self._adopting_task = task
        self._sharding.backward.enter()
        self._sharding.backward.involve_engines()

    def _adopt(self, optimizer: Optimizer) -> None:
        """Regroups for a waiting optimizer that is being used, in place of any of its rivals."""
        taken = late.ids_in(optimizer)
        kept = [d for d in self._sharding.drivers if taken.isdisjoint(late.ids_in(d.plain))]
        wanted = [optimizer, *self._late.without_rivals()]
        self._regroup(kept, [each for each in self._late.ready() if each in wanted])

    def _new_params(self) -> list[nn.Parameter]:
        params = self._sharding.model.parameters()
        return [param for param in params if id(param) not in owners and is_strided(param)]

    # Regrouping.

    @torch.no_grad()
    def _regroup(
        self, kept: list[OptimizerDriver], waiting: list[Optimizer], *, ends_pass: bool = False
    ) -> None:
        """Makes new engines for the optimizers that are `kept`, and those that are `waiting`."""
        sharding = self._sharding
        sharding.prepare()
        present = {id(param) for param in sharding.model.parameters()}
        kept = [d for d in kept if any(id(info.param) in present for info in d.grads.trained)]
        added = [late.plain_copy(each) for each in waiting]
        optimizers = [*(driver.plain for driver in kept), *added]
        earlier = sharding.infos + self._removed
        infos, units = sharding.lay_out(sharding.asked_stage, optimizers, earlier)
        states = [initial_states(optimizer) for optimizer in added]
        choices = [choose_rule(optimizer, sharding.options) for optimizer in added]
        groups = [*(driver.rule.settings() for driver in kept), *(each for each, _ in choices)]
        check_same_start(sharding.comm, self._new_params())
        sharding.engine_states[0].engine.wait_for_save()
        sharding.options = {**sharding.options, "grad_order": None}  # It is for the old engine.
        engine_states = sharding.create_engines(sharding.asked_stage, infos, units, groups)
        self._copy_weights(engine_states)

        # An error up to here leaves the model as it was.
        pending = PendingGrads(sharding.model, sharding.engine_states)
        absent = set().union(*map(late.ids_in, optimizers)) - present
        self._removed = [info for info in earlier if id(info.param) in absent]
        sharding.replace_engines(engine_states, infos, units)
        self._keep_only(kept)
        for each, plain, (_, make_rule), state in zip(waiting, added, choices, states, strict=True):
            late.become_sharded(each, sharding.add_driver(plain, make_rule, state))

        if sharding.has_batch is not None:
            sharding.next_batch(sharding.has_batch)
        pending.restore(engine_states, sharding.backward, ends_pass=ends_pass)

    def _copy_weights(self, engine_states: list[EngineState]) -> None:
        old = {id(i.param): (owner, i) for i, owner in self._sharding.engine_state_of.items()}
        for owner in engine_states:
            for info in owner.infos:
                if id(info.param) in old:
                    owner.take_weights(info, *old[id(info.param)])
                else:
                    owner.assign_weights(info, info.param)

    def _keep_only(self, kept: list[OptimizerDriver]) -> None:
        """Moves these optimizers to the first of the new engines, and ends the others."""
        sharding = self._sharding
        for driver in sharding.drivers:
            if driver not in kept:
                driver.detach(
                    "this optimizer's parameters have left the model, or another has taken over"
                )
        sharding.drivers[:] = kept
        for driver, engine_state in zip(kept, sharding.engine_states, strict=False):
            driver.move_to(engine_state, sharding.backward)
