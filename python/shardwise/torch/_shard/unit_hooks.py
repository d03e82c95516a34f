"""Stage 3: gathers each unit for the calls of its module, and again for their backward passes.

Forward. A module's pre-hook begins a `Call` and gathers the module's unit. A released parameter
that is used meanwhile adds its own unit to that call. The module's post-hook releases them all.

Backward. When autograd reaches a hooked node of a call (see `calls.py`), the call's units are
gathered. They are released as soon as a hooked node from before the call is reached, since none of
the call's nodes is then left to run, or else at the end of the task. That needs no hook on a call's
inputs, which may not require a gradient.

Saved-tensor hooks could gather on demand instead, but the program's own would silently displace
them.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import OrderError
from .. import _compat
from .backward import BackwardHooks
from .calls import Call, CallLog
from .engine_state import EngineState
from .grad_state import GradState
from .hooks import HookOwner
from .outside_uses import OutsideUses, is_recorded
from .params import ParamInfo
from .released import released_class
from .unit import Unit, UnitStorage


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yields the tensors in `value`, however they are nested in containers or other objects."""
    if isinstance(value, Tensor):
        yield value
    elif not (id(value) in seen or isinstance(value, str | nn.Module) or callable(value)):
        seen.add(id(value))
        inside: list[Any] = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, Mapping):
            inside += value.values()
        elif isinstance(value, tuple | list | set):
            inside += value
        elif dataclasses.is_dataclass(value):
            inside += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for each in inside:
            yield from _tensors_in(each, seen)


@_compat.uncompiled_function
def _before_forward(hooks: "UnitHooks | None", module: nn.Module, _: object) -> None:
    if hooks:
        hooks.up_to_date().begin_call(id(module))


@_compat.uncompiled_function
def _after_forward(hooks: "UnitHooks | None", module: nn.Module, _: object, output: object) -> None:
    if hooks:
        hooks.end_call(id(module), output)


def _alive(hooks: "weakref.ref[UnitHooks]") -> "UnitHooks":
    alive = hooks()
    if alive is None:
        raise OrderError("this parameter was sharded, and its model is gone")
    return alive


_watching: "weakref.WeakSet[UnitHooks]" = weakref.WeakSet()


def _before_backward(roots: list[Any]) -> None:
    for hooks in list(_watching):
        hooks.hook_side_entries(roots)


class UnitHooks(HookOwner):
    """Decides when each unit is held.

    The modules keep it alive through their hooks, so it refers to them only by `id` or weakly.
    """

    # `Sharding` sets it. It is made later, since its hooks need the parameters' final storages.
    backward: BackwardHooks
    # `Sharding` sets this too. It may replace the engines, and so this object by its `successor`.
    before_training: Callable[[], None]

    def __init__(self, modules: list[nn.Module], engine_states: list[EngineState]) -> None:
        """`modules` has the module of each unit, and the first is the model."""
        super().__init__()
        self.engine_states = engine_states
        self.successor: UnitHooks | None = None
        self.outside = OutsideUses(engine_states)
        self.whole, self.snapshot = self.outside.whole, self.outside.snapshot
        # The unit of each module and of each parameter, by their `id`.
        self.by_module: dict[int, Unit] = {}
        self.by_param: dict[int, Unit] = {}
        names = {module: name for name, module in modules[0].named_modules()}
        source = functools.partial(_alive, weakref.ref(self))
        released = functools.cache(lambda kind: released_class(kind, source))
        for number, module in enumerate(modules):
            if owners := [each for each in engine_states if number in each.unit_numbers]:
                name = f'"{names[module]}"' if names[module] else "the root"
                unit = Unit(name, [UnitStorage(owner, number, released) for owner in owners])
                self.by_module[id(module)] = unit
                self.by_param.update((id(info.param), unit) for info in unit.infos)
        self._log = CallLog(len(modules))
        # How many scopes of `gathered` are open.
        self.scopes = 0
        # The calls that are in their forward pass, innermost last, and those in their backward.
        self.forward_calls: list[Call] = []
        self._backward_calls: list[Call] = []
        # Units that stay held for the graph that a pass with `create_graph` has made.
        self._pinned: list[Unit] = []
        self._add_hooks(modules[0], set(modules[1:]), is_outside=True)
        _watching.add(self)
        _compat.watch_backward(_before_backward)

    def _add_hooks(self, module: nn.Module, inner: set[nn.Module], *, is_outside: bool) -> None:
        """Hooks the `inner` units, and the modules outside them, which a program may call too."""
        has_params = (id(param) in self.by_param for param in module.parameters())
        if module in inner or (is_outside and any(has_params)):
            before = functools.partial(_before_forward, self)
            after = functools.partial(_after_forward, self)
            self._hooks.append(module.register_forward_pre_hook(before, prepend=True))
            self._hooks.append(module.register_forward_hook(after, always_call=True))
        for child in module.children():
            self._add_hooks(child, inner, is_outside=is_outside and module not in inner)

    def remove(self) -> None:
        super().remove()
        _watching.discard(self)
        for unit in self.by_module.values():
            for storage in unit.storages:
                storage.restore_classes()

    def release_all(self) -> None:
        """Ends all holds, between passes. Ctrl-C leaves calls open, since no hook runs for it."""
        if self.scopes:
            raise OrderError("this cannot be done inside shardwise.torch.gathered()")
        while self.forward_calls:
            self.end_call(self.forward_calls[-1].module, None)
        self.unpin()

    # Forward.

    def up_to_date(self) -> "UnitHooks":
        """Returns the hooks for a forward pass, once they fit the parameters that it may train."""
        is_outermost = not self.forward_calls and not self.scopes and not self._pinned
        if is_outermost and torch.is_grad_enabled() and _compat.current_graph_task() < 0:
            self.before_training()
        return self.successor or self

    def begin_call(self, module: int | None) -> None:
        self.backward.rescue.settle()
        parent = self.forward_calls[-1] if self.forward_calls else None
        if parent is None:
            for engine_state in self.engine_states:
                engine_state.wholes.tidy()
        self.forward_calls.append(Call(module, parent, self.scopes, _compat.next_node_number()))
        if torch.is_grad_enabled():
            self._log.begin(self.forward_calls[-1])
        if module in self.by_module:
            self._hold_for_call(self.by_module[module])

    def _hold_for_call(self, unit: Unit) -> None:
        unit.acquire([])
        self.forward_calls[-1].units.append(unit)

    def end_call(self, module: int | None, output: object) -> None:
        if not self.forward_calls or self.forward_calls[-1].module != module:
            return  # A pre-hook before ours has failed, so the call has not begun.
        call = self.forward_calls.pop()
        call.end_node = _compat.next_node_number()
        if not call.units:
            return
        outputs = [each for each in _tensors_in(output, set()) if id(each) not in self.by_param]
        if torch.is_grad_enabled():
            self._hook_outputs(call, outputs)
        storages = {_compat.identity_of(s.storage): s for unit in call.units for s in unit.storages}
        for tensor in outputs:
            if storage := storages.get(_compat.storage_id(tensor) or 0):
                tensor.data = self._lasting_view(tensor.data, storage, is_linked=module is None)
        for unit in call.units:
            unit.release([])

    def _lasting_view(self, view: Tensor, storage: UnitStorage, *, is_linked: bool) -> Tensor:
        """Returns a view of gathered weights in lasting memory. If linked, writes to it count."""
        for info, whole in storage.views.items() if is_linked else ():
            offset = int(view.storage_offset() - whole.storage_offset())
            if whole.dtype == view.dtype and 0 <= offset < whole.numel():
                return self.outside.link_view(view, info, offset)
        return view.clone()

    def _hook_outputs(self, call: Call, outputs: list[Tensor]) -> None:
        for tensor in outputs:
            # If a view is changed in place, only the node of its base stays in the graph.
            for each in (tensor, _compat.base_of(tensor)):
                node = None if each is None or id(each) in self.by_param else each.grad_fn
                if node is not None and _compat.node_number(node) >= call.first_node:
                    self._hook(call, node)

    def hook_side_entries(self, roots: list[Any]) -> None:
        for call, node in self._log.side_entries(roots):
            self._hook(call, node)

    def _hook(self, call: Call, node: Any) -> None:
        number = _compat.node_number(node)
        call.hooked.add(number)
        node.register_prehook(functools.partial(self._before_node, call, number))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on released parameters, which are being used outside their units.

        In a call it adds their units to that. Outside any, it is a call by itself if autograd
        records it, and otherwise needs only those parameters.
        """
        tensors = list(_tensors_in((args, kwargs), set()))
        params = [tensor for tensor in tensors if self.outside.has(tensor)]
        if not params:
            raise OrderError(f"{func} has a sharded parameter in a place where it cannot be read")
        is_own_call = not self.forward_calls
        if is_own_call and not is_recorded(func, tensors):
            self.backward.rescue.settle()
            return self.outside.run(func, args, kwargs)
        if is_own_call:
            self.begin_call(None)
        result = None
        try:
            for unit in dict.fromkeys(self.by_param[id(param)] for param in params):
                self._hold_for_call(unit)
            result = func(*args, **kwargs)
            return result
        finally:
            if is_own_call:
                self.end_call(None, result)

    # Backward.

    def _before_node(self, call: Call, node: int, _: object) -> None:
        """Releases the units of later calls, which are done, and gathers those of `call`."""
        if self.successor:
            raise OrderError(
                "the parameters that are trained have changed since this forward pass, which at "
                "stage 3 cannot then be differentiated. Run the forward pass after the change."
            )
        self.backward.enter()
        task = _compat.current_graph_task()
        self._release([c for c in self._backward_calls if c.task == task and c.first_node > node])
        if call.task is not None:
            return
        if _compat.is_accumulating() and any(unit.is_trained for unit in call.units):
            self.backward.involve_engines()
        accumulates = _compat.is_accumulating() and self.backward.involves_engines
        call.task, call.receivers = task, list(self.backward.receivers) if accumulates else []
        self._backward_calls.append(call)
        for unit in call.units:
            unit.acquire(call.receivers)
            if call.scopes < self.scopes:
                for storage in unit.storages:
                    storage.fill_storage()
            if torch.is_grad_enabled():  # The graph that this pass creates has no hooks of ours.
                unit.acquire([])
                self._pinned.append(unit)

    def _release(self, calls: list[Call]) -> None:
        for call in calls:
            self._backward_calls.remove(call)
            call.task = None
            for unit in call.units:
                unit.release(call.receivers)

    def end_backward(self, task: int | None = None) -> None:
        """Releases the units that one of autograd's tasks holds, or with None the whole pass."""
        self._release([c for c in reversed(self._backward_calls) if task in (None, c.task)])
        if task is None and self.backward.involves_engines and not torch.is_grad_enabled():
            self.unpin()

    def unpin(self) -> None:
        while self._pinned:
            self._pinned.pop().release([])

    def is_held_for_backward(self, grads: GradState, info: ParamInfo) -> bool:
        """Whether the engine can take this parameter's gradient now."""
        return self.by_param[id(info.param)].backward_holds[grads] > 0

    @contextlib.contextmanager
    def held_for_backward(self, grads: GradState, info: ParamInfo) -> Iterator[None]:
        """Holds a parameter's unit, for a gradient that has come while it was not held."""
        unit = self.by_param[id(info.param)]
        unit.acquire([grads])
        try:
            yield
        finally:
            unit.release([grads])
