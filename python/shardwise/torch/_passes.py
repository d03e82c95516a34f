"""Follows autograd's backward passes, and hands their gradients to the engines."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..errors import OrderError
from . import _compat
from ._buffer_sync import BufferSync
from ._gradient import ShardedGradient
from ._inventory import Entry
from ._part import Part, Phase


def weakly(method: Callable[..., None], *first: int) -> Callable[..., None]:
    """Does nothing once the method's object is gone.

    A cycle of references would keep an engine's memory until the collector runs, or through a
    parameter's hooks for good.
    """
    reference = weakref.WeakMethod(method)
    return lambda *rest: alive(*first, *rest) if (alive := reference()) else None


def _has_own_gradient(entry: Entry) -> bool:
    return entry.param.grad is not None and not isinstance(entry.param.grad, ShardedGradient)


class Passes:
    """A pass is one call of `backward`, with the calls that reentrant checkpoints nest in it."""

    def __init__(self, parts: list[Part], buffer_sync: BufferSync) -> None:
        self.syncs = True
        # Those that take gradients in this pass. Ranks may differ in what they use, so all of
        # them end it.
        self.taking: list[Part] = []
        # Whether any engine has been told of it. One for `autograd.grad` need not concern them.
        self.is_real = False
        self.find_units: Callable[[], Any] = lambda: None
        self.after_pass: Callable[[], None] = lambda: None
        self.buffer_sync = buffer_sync
        self._parts = parts
        self._is_active = self._has_failed = False
        self._tasks: set[int] = set()
        self._ready: set[Entry] = set()
        self._relays: list[Any] = []
        self._hooks: list[Any] = []
        self._takers: list[Any] = []
        for number, part in enumerate(parts):
            part.settle = weakly(self.settle)
            for index, entry in enumerate(part.trained):
                take = weakly(self._take_by_number, number, index)
                self._hooks.append(entry.param.register_hook(weakly(self.enter)))
                self._takers.append(entry.param.register_post_accumulate_grad_hook(take))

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
            for part in self._parts:
                if part in self.taking:
                    part.note_pass()
                part.show(mid_pass=part in self.taking)
        self._has_failed |= task in self._tasks

    def _begin(self, syncs: bool) -> None:
        for part in self._parts:
            part.notice_clearing()
        self.taking = [
            part
            for part in self._parts
            if part.phase < Phase.MEASURED
            and (part.phase is Phase.LOCAL or any(e.param.requires_grad for e in part.trained))
        ]
        for part in self._parts:
            part.hide()
        for part in self.taking:
            part.engine.set_sync(syncs)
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
        self._take(self._parts[number], self._parts[number].trained[index])

    def _take(self, part: Part, entry: Entry) -> None:
        """What the engine cannot take now stays in `param.grad` until the end of the pass."""
        self.is_real = True
        gradient = entry.param.grad
        if gradient is None or entry in self._ready:
            return
        if isinstance(gradient, ShardedGradient):
            raise OrderError(f'"{entry.name}" has been given a sharded gradient of an earlier step')
        if part not in self.taking:
            entry.param.grad = None
            raise OrderError(
                f'"{entry.name}" has got a gradient after those of its optimizer were clipped, '
                "unscaled or read. Call step() or zero_grad() before the next backward pass."
            )
        if self.units and not self.units.takes_gradient(entry):
            return
        self.buffer_sync.before_reduction()
        part.handover.add(entry, gradient)
        entry.param.grad = None
        part.ever_given.add(entry)
        part.zeroed.discard(entry)
        if not self.units:
            self._ready.add(entry)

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
            for part in self._parts:
                part.show()

    def _end(self) -> None:
        complaint = None
        self.buffer_sync.before_reduction()
        for part in self.taking:
            part.note_pass()
            for entry in part.zeroed - self._ready if not self._has_failed else ():
                if entry.param.grad is None:
                    entry.param.grad = torch.zeros(
                        entry.param.shape, dtype=entry.param.dtype, device=part.device
                    )
            while True:
                late = [entry for entry in part.trained if entry.param.grad is not None]
                late = [entry for entry in late if not self._has_failed or _has_own_gradient(entry)]
                self._sweep(part, late)
                part.handover.end_pass()
                try:
                    part.engine.backward_end(stream=part.stream)
                except OrderError as missing:  # A strict engine says so once, and the others wait.
                    part.engine.backward_end(stream=part.stream)
                    complaint = str(missing).partition(" To go on")[0]
                part.phase = Phase.REDUCED if self._syncs_now else Phase.LOCAL
                # A parameter in two reentrant checkpoints gets a gradient after it was ready.
                if all(entry.param.grad is None for entry in late):
                    break
                self._ready.difference_update(part.trained)
            if self._syncs_now:
                part.note_reduction()
        if self._syncs_now:
            self.buffer_sync.after_reduction()
        self.after_pass()
        if complaint:
            raise OrderError(complaint)

    def _sweep(self, part: Part, late: list[Entry]) -> None:
        for entry in late:
            if entry.param.grad is None:
                continue
            if not self.units:
                self._take(part, entry)
                continue
            with self.units.held_for_gradients(entry):
                for each in late:
                    self._take(part, each)

    def settle(self, part: Part) -> None:
        """Sees to it that the part's gradients are reduced.

        A rank that has skipped its backward pass, or has set `param.grad` itself, has one here.
        """
        self.finish()
        part.notice_clearing()
        if part.is_spent:
            raise OrderError(
                "the last step has used up its gradients, so these cannot be added to them: call "
                "zero_grad() between steps"
            )
        if self.units:
            self.units.release_all()
        if part.phase < Phase.REDUCED:
            if part.is_weighted and part.phase is Phase.EMPTY:
                part.engine.add_weight(0)
            self._begin(syncs=True)
            if part not in self.taking:
                part.engine.set_sync(True)
                self.taking.append(part)
            self.is_real = True
            self.finish()
