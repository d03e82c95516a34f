"""Follows autograd's backward passes, and gives their gradients to the engines.

A *task* is one run of autograd's engine. A *pass* is one call of `backward` by the program: a task,
and the tasks that reentrant checkpoints nest in it. The engines must be told when a pass ends, but
autograd has no hook for that. It can only call back at the end of the task that is running:

1. Each of our hooks calls `enter`. The first call in a task queues `_leave` for the task's end.
2. If no node is running when `_leave` is called, the task was the outermost, and the pass ends.
3. Otherwise the task was nested in that node. The enclosing task may not have reached any hook of
   ours, so `enter` is hooked to the nodes that follow, and step 1 repeats there.
4. A task that raises drops its callbacks without calling them. A finalizer on the callback notices
   that, and the pass is ended by the next call of `finish`: the next pass, step or `zero_grad`.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ... import _core
from ...errors import OrderError
from .. import _compat
from .buffer_sync import BufferSync
from .grad_state import GradState, Phase
from .hooks import HookOwner, weak_callback
from .params import ParamInfo
from .rescue import Rescue
from .sharded_grad import ShardedGradient


class UnitHolder(Protocol):
    """What a backward pass needs of stage 3's `UnitHooks`."""

    def is_held_for_backward(self, grads: GradState, info: ParamInfo) -> bool: ...
    def held_for_backward(
        self, grads: GradState, info: ParamInfo
    ) -> AbstractContextManager[None]: ...
    def end_backward(self, task: int | None = None) -> None: ...
    def release_all(self) -> None: ...


def _before_forward(hooks: "BackwardHooks | None", *_: object) -> None:
    if hooks and not torch.compiler.is_compiling():
        hooks.before_forward()


class BackwardHooks(HookOwner):
    """Takes each trained parameter's gradient from a hook, and finds the end of the pass."""

    def __init__(
        self, model: nn.Module, grad_states: list[GradState], buffer_sync: BufferSync, group: object
    ) -> None:
        """`group` is the process group that was given to `shard`, if any."""
        super().__init__()
        callbacks = weak_callback(self._on_failed_forward), weak_callback(self._catch_up)
        self.rescue = Rescue(model, group, *callbacks)
        self.buffer_sync = buffer_sync
        # False under `no_sync`.
        self.syncs = True
        # The engines that take gradients in this pass. Ranks may differ in what they use, so all of
        # these end the pass, also one that has got no gradient.
        self.receivers: list[GradState] = []
        # Whether any engine has been told of this pass, as none is for `autograd.grad`.
        self.involves_engines = False
        self._pass_syncs = True
        # `Sharding` sets these two, to weak references.
        self.units: Callable[[], UnitHolder | None] = lambda: None
        self.after_pass: Callable[[], None] = lambda: None
        self._grad_states = grad_states
        self._is_active = self._has_failed = False
        self._reports_unused = True
        # The running tasks that will call `_leave`.
        self._tasks: set[int] = set()
        # The parameters whose gradient an engine has taken in this pass. Up to stage 2 it then
        # counts as complete, and the engine takes no second one.
        self._taken: set[ParamInfo] = set()
        self._outer_task_hooks: list[RemovableHandle] = []
        self._grad_hooks: list[RemovableHandle] = []
        for number, grads in enumerate(grad_states):
            grads.ensure_reduced = weak_callback(self._ensure_reduced)
            for position, info in enumerate(grads.trained):
                on_gradient = weak_callback(self._on_gradient, number, position)
                requires_grad = info.param.requires_grad
                info.param.requires_grad_(True)  # A frozen one would take no hook.
                self._hooks.append(info.param.register_hook(weak_callback(self.enter)))
                self._grad_hooks.append(info.param.register_post_accumulate_grad_hook(on_gradient))
                info.param.requires_grad_(requires_grad)
        self._hooks += self._grad_hooks
        self._frees_gradients = grad_states[0].engine.stage == 3
        before_forward = functools.partial(_before_forward, self)
        self._hooks.append(model.register_forward_pre_hook(before_forward))

    def remove(self) -> None:
        self.rescue.settle()
        self.rescue.remove()
        super().remove()

    def before_forward(self) -> None:
        _core.heartbeat()  # Up to stage 2, an evaluation may call nothing else.
        if self._frees_gradients:
            self._free_cleared_gradients()

    def _free_cleared_gradients(self) -> None:
        """Notices a `model.zero_grad()` after the step, so that the activations get the memory."""
        for grads in self._grad_states:
            if grads.phase is Phase.EMPTY and grads.has_sums and not self._is_active:
                grads.detect_clearing()

    # The beginning and the end of a pass.

    def enter(self, _: object = None) -> None:
        """Begins a pass if none is active, and asks to be told of the running task's end."""
        task = _compat.current_graph_task()
        if task in self._tasks:
            return
        self.rescue.settle()
        if self._has_failed:
            self.finish()
        if not self._is_active:
            self._begin(self.syncs)
        self._tasks.add(task)
        leave = functools.partial(self._leave, task)
        weakref.finalize(leave, self._detect_failure, task).atexit = False
        _compat.call_after_graph_task(leave)

    def _begin(self, syncs: bool) -> None:
        for grads in self._grad_states:
            grads.detect_clearing()
        for grads in self._grad_states:
            grads.stand_ins.take_out()
        self.receivers = self._choose_receivers()
        for handle in self._grad_hooks:  # Ours go last, so that the program's see the gradient.
            hooks = handle.hooks_dict_ref()
            if hooks is not None and len(hooks) > 1:
                hooks[handle.id] = hooks.pop(handle.id)
        self._is_active, self._pass_syncs = True, syncs

    def _choose_receivers(self) -> list[GradState]:
        return [
            grads
            for grads in self._grad_states
            if grads.phase is Phase.LOCAL or any(i.param.requires_grad for i in grads.trained)
        ]

    def involve_engines(self) -> None:
        """Tells the engines of the active pass, once it is known to make gradients. Collective."""
        if self.involves_engines:
            return
        self.involves_engines = True
        if self._pass_syncs:
            self._grad_states[0].engine.announce_pass(self.rescue.position())
        with torch.no_grad():
            for grads in self.receivers:
                grads.commit(before_pass=True)
                grads.engine.set_sync(self._pass_syncs)

    def _leave(self, task: int) -> None:
        """Runs at the end of a task that has succeeded."""
        self._tasks.discard(task)
        outer = _compat.current_node()
        if outer is None:
            has_trained = self.involves_engines
            self.finish()
            if has_trained:
                self.after_pass()
            return
        if units := self.units():
            units.end_backward(task)
        if not self._tasks:
            following = [node for node, _ in outer.next_functions if node is not None]
            self._outer_task_hooks += [node.register_prehook(self.enter) for node in following]

    def _detect_failure(self, task: int) -> None:
        """Runs when a task drops its callback. The task has raised unless it has called `_leave`.

        The stand-ins go back at once, since the program may clear the gradients next.
        """
        if task not in self._tasks:
            return
        if self.involves_engines:
            for grads in self._grad_states:
                if grads in self.receivers:
                    grads.note_pass()
                grads.install_stand_ins(wherever_possible=True)
        elif self._pass_syncs:
            self._expect_missed_pass()
        self._has_failed = True
        self.rescue.note_failure()

    def _on_failed_forward(self) -> None:
        if _compat.current_graph_task() < 0 and self.syncs:
            self.finish()
            for grads in self._grad_states:
                grads.detect_clearing()
            self._expect_missed_pass()
            self.rescue.note_failure()

    def _expect_missed_pass(self) -> None:
        for grads in self._choose_receivers():
            grads.note_pass()
            grads.install_stand_ins(wherever_possible=True)

    def _catch_up(self, position: int) -> None:
        """Ends a pass that has failed, and joins those that other ranks have begun since."""
        self.finish()
        while self._grad_states[0].engine.has_missed_pass(position):
            self.receivers = self._choose_receivers()
            for grads in self.receivers:
                if grads.phase is Phase.EMPTY:  # The others may have cleared theirs in between.
                    grads.forget_sums()
            self._is_active = self._has_failed = self._pass_syncs = True
            self.involve_engines()
            self.finish()

    def finish(self) -> None:
        """Ends the active pass, if there is one, also if an exception has cut it short."""
        self.rescue.settle()
        if not self._is_active:
            return
        try:
            if units := self.units():
                units.end_backward()
            if self.involves_engines:
                with torch.no_grad(), _compat.profiled("end of backward"):
                    self._end_pass()
        finally:
            for hook in self._outer_task_hooks:
                hook.remove()
            self._is_active = self.involves_engines = self._has_failed = False
            self._tasks, self._taken, self._outer_task_hooks = set(), set(), []
            for grads in self._grad_states:
                grads.install_stand_ins()

    def _end_pass(self) -> None:
        """Ends the pass in every engine. Collective."""
        unused = None
        self.buffer_sync.before_reduction()
        for grads in self.receivers:
            grads.note_pass()
            if not self._has_failed:  # A gradient that was zeroed, and not None, is still stepped.
                for info in grads.zeroed | grads.carried.keys():
                    if info.param.grad is None:
                        shape, dtype = info.param.shape, info.param.dtype
                        info.param.grad = torch.zeros(shape, dtype=dtype, device=grads.device)
            # A parameter in two reentrant checkpoints gets a gradient after the engine had it as
            # complete. The engine takes that one in a pass of its own.
            while True:
                late = self._take_late_gradients(grads)
                unused = self._end_engine_pass(grads) or unused
                if all(info.param.grad is None for info in late):
                    break
                self._taken.difference_update(grads.trained)
            grads.note_end_of_pass(has_reduced=self._pass_syncs)
        if self._pass_syncs:
            self.buffer_sync.after_reduction()
        # It is raised only now, since the other ranks wait for the calls above.
        if unused and self._reports_unused and not self._has_failed:
            raise OrderError(
                f'the engine is strict, and parameter "{unused.name}" has no gradient in this pass.'
            )

    def _end_engine_pass(self, grads: GradState) -> ParamInfo | None:
        """Returns the first parameter without a gradient if the engine is strict, or else None."""
        grads.batcher.end_pass()
        try:
            grads.engine.backward_end(stream=grads.stream)
        except OrderError:  # A strict engine refuses once. Any other cause is raised again here.
            grads.engine.backward_end(stream=grads.stream)
            return next(info for info in grads.trained if info not in self._taken)
        return None

    def _ensure_reduced(self, grads: GradState) -> None:
        """Makes an engine's sums the gradients that the step will take. Collective.

        A rank that has skipped its backward pass, or has set `param.grad` itself, has a pass here.
        """
        self.finish()
        grads.detect_clearing()
        if units := self.units():
            units.release_all()
        grads.check_clipping()
        has_own = grads.phase is Phase.LOCAL or bool(grads.stand_ins.assigned())
        had_sums = grads.has_sums
        if had_sums and not has_own:
            with torch.no_grad():
                grads.commit(before_pass=False)
        elif had_sums and grads.phase is not Phase.LOCAL:
            self.reduce_assigned(grads)
        else:
            if grads.is_weighted and grads.phase is Phase.EMPTY:
                grads.engine.add_weight(0)
            self._run_empty_pass(grads)
        if grads.is_lost:
            raise OrderError(
                "with weighted=True a step uses up its gradients, so these cannot be added to "
                "them: call zero_grad() between steps"
            )

    def reduce_assigned(self, grads: GradState | None = None) -> None:
        """Runs a pass of its own for the gradients that are in `param.grad`. Collective."""
        self._reports_unused = False
        try:
            self._run_empty_pass(grads)
        finally:
            self._reports_unused = True

    def _run_empty_pass(self, grads: GradState | None) -> None:
        self._begin(syncs=True)
        if grads is not None and grads not in self.receivers:
            self.receivers.append(grads)
        try:
            self.involve_engines()
        finally:
            self.finish()

    # Gradients.

    def _on_gradient(self, number: int, position: int, _: object) -> None:
        """A parameter's hook. It gets numbers, since it must not keep the parameter alive."""
        grads = self._grad_states[number]
        self._take(grads, grads.trained[position])

    def _take(self, grads: GradState, info: ParamInfo) -> None:
        """Moves `param.grad` to the engine, or leaves it for later if the engine cannot take it."""
        self.involve_engines()
        gradient, units = info.param.grad, self.units()
        if gradient is None or (units is None and info in self._taken):
            return
        if grads not in self.receivers:
            info.param.grad = None
            raise OrderError(f'"{info.name}" has got a gradient, though it was frozen in the pass')
        if units and not units.is_held_for_backward(grads, info):
            return
        self.buffer_sync.before_reduction()
        if info in grads.carried:
            gradient = grads.carried.pop(info) + gradient
        grads.batcher.add(info, gradient)
        info.param.grad = None
        grads.used_here.add(info)
        grads.zeroed.discard(info)
        self._taken.add(info)

    def _take_late_gradients(self, grads: GradState) -> list[ParamInfo]:
        """Takes what is still in `param.grad`, and returns the parameters that had something."""
        with _compat.without_subclass_function():
            late = [info for info in grads.trained if info.param.grad is not None]
        if self._has_failed:  # The stand-ins are back already.
            late = [info for info in late if not isinstance(info.param.grad, ShardedGradient)]
        units = self.units()
        for info in late:
            if units is None:
                self._take(grads, info)
            elif info.param.grad is not None:
                with units.held_for_backward(grads, info):
                    for each in late:  # This takes all that are in the same unit.
                        self._take(grads, each)
        return late
