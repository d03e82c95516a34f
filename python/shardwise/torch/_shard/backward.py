"""Follows autograd's backward passes, and hands their gradients to the engines."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...errors import OrderError
from .. import _compat
from .buffer_sync import BufferSync
from .engine_state import EngineState, Phase
from .params import ParamInfo
from .sharded_grad import ShardedGradient


def weakly(method: Callable[..., None], *first: int) -> Callable[..., None]:
    """Does nothing once the method's object is gone.

    A cycle of references would keep an engine's memory until the collector runs, or through a
    parameter's hooks for good.
    """
    reference = weakref.WeakMethod(method)
    return lambda *rest: alive(*first, *rest) if (alive := reference()) else None


def _has_own_gradient(info: ParamInfo) -> bool:
    return info.param.grad is not None and not isinstance(info.param.grad, ShardedGradient)


class BackwardHooks:
    """A pass is one call of `backward`, with the calls that reentrant checkpoints nest in it."""

    def __init__(self, engine_states: list[EngineState], buffer_sync: BufferSync) -> None:
        self.syncs = True
        # Those that take gradients in this pass. Ranks may differ in what they use, so all of
        # them end it.
        self.taking: list[EngineState] = []
        # Whether any engine has been told of it. One for `autograd.grad` need not concern them.
        self.is_real = False
        self.find_units: Callable[[], Any] = lambda: None
        self.after_pass: Callable[[], None] = lambda: None
        self.buffer_sync = buffer_sync
        self._engine_states = engine_states
        self._is_active = self._has_failed = False
        self._tasks: set[int] = set()
        self._ready: set[ParamInfo] = set()
        self._relays: list[Any] = []
        self._hooks: list[Any] = []
        self._takers: list[Any] = []
        for number, engine_state in enumerate(engine_states):
            engine_state.settle = weakly(self.settle)
            for index, info in enumerate(engine_state.trained):
                take = weakly(self._take_by_number, number, index)
                self._hooks.append(info.param.register_hook(weakly(self.enter)))
                self._takers.append(info.param.register_post_accumulate_grad_hook(take))

    @property
    def units(self) -> Any:
        """At stage 3: gives back the units of one graph task or of all, says whether a parameter's
        unit is acquired for backward, and holds it for a gradient that has come too late.
        """
        return self.find_units()

    def remove(self) -> None:
        for hook in self._hooks + self._takers:
            hook.remove()

    def enter(self, _: object = None) -> None:
        """For every hook of ours that autograd calls."""
        task = _compat.current_graph_task()
        if task in self._tasks:
            return
        if self._has_failed:
            self.finish()
        if not self._is_active:
            self._begin(self.syncs)
        self._tasks.add(task)
        leave = functools.partial(self._leave, task)
        weakref.finalize(leave, self._notice_failure, task).atexit = False
        _compat.call_after_graph_task(leave)

    def _notice_failure(self, task: int) -> None:
        """A task that raises drops its callbacks. The program may then clear the gradients."""
        if task in self._tasks and self.is_real:
            for engine_state in self._engine_states:
                if engine_state in self.taking:
                    engine_state.note_pass()
                engine_state.show(mid_pass=engine_state in self.taking)
        self._has_failed |= task in self._tasks

    def _begin(self, syncs: bool) -> None:
        for engine_state in self._engine_states:
            engine_state.notice_clearing()
        self.taking = [
            engine_state
            for engine_state in self._engine_states
            if engine_state.phase < Phase.MEASURED
            and (
                engine_state.phase is Phase.LOCAL
                or any(e.param.requires_grad for e in engine_state.trained)
            )
        ]
        for engine_state in self._engine_states:
            engine_state.hide()
        for engine_state in self.taking:
            engine_state.engine.set_sync(syncs)
        for taker in self._takers:  # The program's own hooks come first, to see the gradient.
            if len(hooks := taker.hooks_dict_ref()) > 1:
                hooks[taker.id] = hooks.pop(taker.id)
        self._is_active, self._syncs_now = True, syncs

    def _leave(self, task: int) -> None:
        self._tasks.discard(task)
        outer = _compat.current_node()
        if outer is None:
            return self.finish()
        if self.units:
            self.units.close(task)
        if not self._tasks:
            # Only a hook that runs in the enclosing task can wait for its end.
            following = [node for node, _ in outer.next_functions if node is not None]
            self._relays += [node.register_prehook(self.enter) for node in following]

    def _take_by_number(self, number: int, index: int, _: object) -> None:
        self._take(self._engine_states[number], self._engine_states[number].trained[index])

    def _take(self, engine_state: EngineState, info: ParamInfo) -> None:
        """What the engine cannot take now stays in `param.grad` until the end of the pass."""
        self.is_real = True
        gradient = info.param.grad
        if gradient is None or info in self._ready:
            return
        if isinstance(gradient, ShardedGradient):
            raise OrderError(f'"{info.name}" has been given a sharded gradient of an earlier step')
        if engine_state not in self.taking:
            info.param.grad = None
            raise OrderError(
                f'"{info.name}" has got a gradient after those of its optimizer were clipped, '
                "unscaled or read. Call step() or zero_grad() before the next backward pass."
            )
        if self.units and not self.units.takes_gradient(info):
            return
        self.buffer_sync.before_reduction()
        engine_state.grad_batcher.add(info, gradient)
        info.param.grad = None
        engine_state.ever_given.add(info)
        engine_state.zeroed.discard(info)
        if not self.units:
            self._ready.add(info)

    def finish(self) -> None:
        """Also ends a pass that an exception has cut short."""
        if not self._is_active:
            return
        try:
            if self.units:
                self.units.close()
            if self.is_real:
                with torch.no_grad():
                    self._end()
        finally:
            for relay in self._relays:
                relay.remove()
            self._is_active = self.is_real = self._has_failed = False
            self._tasks, self._ready, self._relays = set(), set(), []
            for engine_state in self._engine_states:
                engine_state.show()

    def _end(self) -> None:
        complaint = None
        self.buffer_sync.before_reduction()
        for engine_state in self.taking:
            engine_state.note_pass()
            for info in engine_state.zeroed - self._ready if not self._has_failed else ():
                if info.param.grad is None:
                    info.param.grad = torch.zeros(
                        info.param.shape, dtype=info.param.dtype, device=engine_state.device
                    )
            while True:
                late = [info for info in engine_state.trained if info.param.grad is not None]
                late = [info for info in late if not self._has_failed or _has_own_gradient(info)]
                self._sweep(engine_state, late)
                engine_state.grad_batcher.end_pass()
                try:
                    engine_state.engine.backward_end(stream=engine_state.stream)
                except OrderError as missing:  # A strict engine says so once, and the others wait.
                    engine_state.engine.backward_end(stream=engine_state.stream)
                    complaint = str(missing).partition(" To go on")[0]
                engine_state.phase = Phase.REDUCED if self._syncs_now else Phase.LOCAL
                # A parameter in two reentrant checkpoints gets a gradient after it was ready.
                if all(info.param.grad is None for info in late):
                    break
                self._ready.difference_update(engine_state.trained)
            if self._syncs_now:
                engine_state.note_reduction()
        if self._syncs_now:
            self.buffer_sync.after_reduction()
        self.after_pass()
        if complaint:
            raise OrderError(complaint)

    def _sweep(self, engine_state: EngineState, late: list[ParamInfo]) -> None:
        for info in late:
            if info.param.grad is None:
                continue
            if not self.units:
                self._take(engine_state, info)
                continue
            with self.units.held_for_gradients(info):
                for each in late:
                    self._take(engine_state, each)

    def settle(self, engine_state: EngineState) -> None:
        """Sees to it that the part's gradients are reduced.

        A rank that has skipped its backward pass, or has set `param.grad` itself, has one here.
        """
        self.finish()
        engine_state.notice_clearing()
        if engine_state.is_spent:
            raise OrderError(
                "the last step has used up its gradients, so these cannot be added to them: call "
                "zero_grad() between steps"
            )
        if self.units:
            self.units.release_all()
        if engine_state.phase < Phase.REDUCED:
            if engine_state.is_weighted and engine_state.phase is Phase.EMPTY:
                engine_state.engine.add_weight(0)
            self._begin(syncs=True)
            if engine_state not in self.taking:
                engine_state.engine.set_sync(True)
                self.taking.append(engine_state)
            self.is_real = True
            self.finish()
