"""Stage 3: gathers each unit for the calls of its module, and again for their backward passes.

Forward. A module's pre-hook begins a `Call` and gathers the module's unit. A released parameter
that is used meanwhile adds its own unit to that call. The module's post-hook releases them all.

Backward. Autograd numbers its nodes as it makes them, and runs them from the latest to the
earliest. A call notes the number of its first node, and hooks the nodes that have made its outputs.
When one of those is reached, the call's units are gathered. They are released as soon as a hooked
node from before the call is reached, since none of the call's nodes is then left to run, or else at
the end of the task. That needs no hook on a call's inputs, which may not require a gradient.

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
from .engine_state import EngineState
from .grad_state import GradState
from .hooks import HookOwner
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


@dataclasses.dataclass(eq=False)
class Call:
    """A call of a module, or one operation on released parameters outside any module."""

    # The `id` of the module, or None for an operation.
    module: int | None
    first_node: int
    # How many scopes of `gathered` it was made in.
    scopes: int
    units: list[Unit] = dataclasses.field(default_factory=list)
    # While its backward pass runs: autograd's task, and the engines that take its gradients.
    task: int | None = None
    receivers: list[GradState] = dataclasses.field(default_factory=list)


@_compat.uncompiled_function
def _before_forward(hooks: "UnitHooks | None", module: nn.Module, _: object) -> None:
    if hooks:
        hooks.up_to_date().begin_call(id(module))


@_compat.uncompiled_function
def _after_forward(hooks: "UnitHooks | None", module: nn.Module, _: object, output: object) -> None:
    if hooks:
        hooks.end_call(id(module), output)


def _gather_and_call(hooks: "weakref.ref[UnitHooks]", *operation: Any) -> Any:
    alive = hooks()
    if alive is None:
        raise OrderError("this parameter was sharded, and its model is gone")
    return alive.gather_and_call(*operation)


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
        # Whether any operation may gather a parameter, and not only one that autograd records.
        self.always_gathers = False
        # The unit of each module and of each parameter, by their `id`.
        self.by_module: dict[int, Unit] = {}
        self.by_param: dict[int, Unit] = {}
        names = {module: name for name, module in modules[0].named_modules()}
        gather_and_call = functools.partial(_gather_and_call, weakref.ref(self))
        released = functools.cache(lambda kind: released_class(kind, gather_and_call))
        for number, module in enumerate(modules):
            if owners := [each for each in engine_states if number in each.unit_numbers]:
                name = f'"{names[module]}"' if names[module] else "the root"
                unit = Unit(name, [UnitStorage(owner, number, released) for owner in owners])
                self.by_module[id(module)] = unit
                self.by_param.update((id(info.param), unit) for info in unit.infos)
        self._submodules: dict[int | None, list[weakref.ref[nn.Module]]] = {
            id(module): [weakref.ref(each) for each in module.modules()] for module in modules
        }
        # How many scopes of `gathered` are open.
        self.scopes = 0
        # The calls that are in their forward pass, innermost last, and those in their backward.
        self.forward_calls: list[Call] = []
        self._backward_calls: list[Call] = []
        # Units that stay held for the graph that a pass with `create_graph` has made.
        self._pinned: list[Unit] = []
        self._add_hooks(modules[0], set(modules[1:]), is_outside=True)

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
        self.forward_calls.append(Call(module, _compat.next_node_number(), self.scopes))
        if module in self.by_module:
            self._hold_for_call(self.by_module[module])

    def _hold_for_call(self, unit: Unit) -> None:
        unit.acquire([])
        self.forward_calls[-1].units.append(unit)

    def end_call(self, module: int | None, output: object) -> None:
        if not self.forward_calls or self.forward_calls[-1].module != module:
            return  # A pre-hook before ours has failed, so the call has not begun.
        call = self.forward_calls.pop()
        if not call.units:
            return
        outputs = [each for each in _tensors_in(output, set()) if id(each) not in self.by_param]
        if torch.is_grad_enabled():
            self._hook_nodes(call, outputs + self._tensor_attributes(module))
        # An output that is a view of the weights needs memory of its own.
        storages = {_compat.identity_of(s.storage) for unit in call.units for s in unit.storages}
        for tensor in outputs:
            if _compat.storage_id(tensor) in storages:
                tensor.data = tensor.data.clone()
        for unit in call.units:
            unit.release([])

    def _tensor_attributes(self, module: int | None) -> list[Tensor]:
        """Returns the tensors that a unit's modules keep as attributes, such as a second loss."""
        modules = (each() for each in self._submodules.get(module, ()))
        values = (value for each in modules if each is not None for value in vars(each).values())
        return [v for v in values if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)]

    def _hook_nodes(self, call: Call, results: list[Tensor]) -> None:
        for tensor in results:
            # If a view is changed in place, only the node of its base stays in the graph.
            for each in (tensor, _compat.base_of(tensor)):
                node = None if each is None or id(each) in self.by_param else each.grad_fn
                if node is not None and (number := _compat.node_number(node)) >= call.first_node:
                    node.register_prehook(functools.partial(self._before_node, call, number))

    def gather_and_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on released parameters, which are being used outside their units.

        Outside a forward pass only an operation that autograd records may gather them. Any other,
        such as printing, is likely to run on one rank alone.
        """
        tensors = list(_tensors_in((args, kwargs), set()))
        params = [tensor for tensor in tensors if id(tensor) in self.by_param]
        units = [u for u in dict.fromkeys(self.by_param[id(p)] for p in params) if u.holds == 0]
        is_own_call = not self.forward_calls
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_data = getattr(func, "__self__", None) is _compat.data_property
        is_alias = is_data or getattr(func, "__name__", "") in ("detach", "__set__")
        if not units or (is_own_call and (is_alias or not (is_recorded or self.always_gathers))):
            names = (info.name for unit in units for info in unit.infos if info.param is params[0])
            raise OrderError(
                f'"{next(names, "this parameter")}" is sharded. Outside a forward pass, use '
                "shardwise.torch.gathered(model) or full_state_dict(model), on every rank."
            )
        if is_own_call:
            self.begin_call(None)
        result = None
        try:
            for unit in units:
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
        accumulates = _compat.is_accumulating()
        call.task, call.receivers = task, list(self.backward.receivers) if accumulates else []
        self.backward.involves_engines |= accumulates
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
