"""Stage 3: gathers each unit for the calls of its module, and again for their backward passes.

Autograd runs its nodes from the latest to the earliest. So a call needs its weights from the first
node of its outputs on, and no longer once a node from before the call has its turn.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import MismatchError, OrderError
from .. import _compat
from .._tensors import bytes_of, export
from .backward import BackwardHooks
from .engine_state import EngineState
from .params import ParamInfo
from .unit_storage import UnitStorage, released_class


def tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """However they are nested, in containers or in objects such as dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif (
        id(value) not in seen
        and not isinstance(value, str | nn.Module | type)
        and not callable(value)
    ):
        seen.add(id(value))
        inside: list[Any] = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, Mapping):
            inside += value.values()
        elif isinstance(value, tuple | list | set):
            inside += value
        elif dataclasses.is_dataclass(value):
            inside += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for each in inside:
            yield from tensors_in(each, seen)


class Unit:
    def __init__(self, name: str, pieces: list[UnitStorage]) -> None:
        self.name = name
        self.pieces = pieces
        self.infos = [info for piece in pieces for info in piece.infos]
        self.holds = 0
        # How many of those take the gradients of each part.
        self.backward_holds = dict.fromkeys((piece.engine_state for piece in pieces), 0)
        self._seen: list[tuple[int, int]] = []

    def acquire(
        self, taking: list[EngineState], into: Mapping[UnitStorage, Tensor] | None = None
    ) -> None:
        for piece in self.pieces:
            engine_state = piece.engine_state
            try:
                memory = engine_state.engine.acquire(
                    piece.number,
                    backward=engine_state in taking,
                    into=export(into[piece]) if into else None,
                    stream=engine_state.stream,
                )
            except MismatchError as error:
                raise MismatchError(
                    f"{error}\nThis rank was gathering unit {piece.number}, {self.name}. At stage "
                    "3 all ranks must call the same units, so keep each branch inside one: see the "
                    "`units` of shard()."
                ) from None
            self.backward_holds[engine_state] += engine_state in taking
            if self.holds == 0:
                piece.bind(into[piece] if into else memory, is_callers=into is not None)
        if self.holds == 0 and into is None:
            self.note_versions()
        self.holds += 1

    def _look(self) -> list[tuple[int, int]]:
        return [(_compat.version_of(info.param), info.param.data_ptr()) for info in self.infos]

    def note_versions(self) -> None:
        self._seen = self._look()

    def release(self, taking: list[EngineState], *, is_elsewhere: bool = False) -> None:
        """With `is_elsewhere` the parameters have been given other memory than their storage."""
        self.holds -= 1
        written = []
        if self.holds == 0 and (now := self._look()) != self._seen:
            rows = zip(self.infos, now, self._seen, strict=True)
            written = [info.name for info, one, other in rows if one != other]
        if written or is_elsewhere:
            for piece in self.pieces:
                for info, view in piece.views.items():
                    info.param.data = view
        for piece in self.pieces:
            engine_state = piece.engine_state
            if self.holds == 0:
                piece.unbind()
            if engine_state in taking:
                engine_state.grad_batcher.flush()
            self.backward_holds[engine_state] -= engine_state in taking
            engine_state.engine.release(
                piece.number, backward=engine_state in taking, stream=engine_state.stream
            )
        if written:
            raise OrderError(
                f'"{written[0]}" was written to while it was gathered, and that is lost at stage '
                "3. Write to it in shardwise.torch.gathered(model), outside any forward pass."
            )


@dataclasses.dataclass(eq=False)
class Call:
    """A call of a module, or one operation on released parameters."""

    # The `id` of the module.
    module: int | None
    first_node: int
    # How many scopes of `gathered` it was made in.
    scopes: int
    units: list[Unit] = dataclasses.field(default_factory=list)
    # While its backward pass runs: the graph task, and the parts whose gradients it takes.
    task: int | None = None
    taking: list[EngineState] = dataclasses.field(default_factory=list)


@_compat.uncompiled_function
def _before(units: "Units | None", module: nn.Module, _: object) -> None:
    if units:
        units.begin(id(module))


@_compat.uncompiled_function
def _after(units: "Units | None", module: nn.Module, _: object, output: object) -> None:
    if units:
        units.end(id(module), output)


def _borrow_from(units: "weakref.ref[Units]", *operation: Any) -> Any:
    alive = units()
    if alive is None:
        raise OrderError("this parameter was sharded, and its model is gone")
    return alive.borrow(*operation)


class Units:
    """Its modules keep it alive by their hooks, so it knows them only by their `id`."""

    def __init__(
        self, model: nn.Module, modules: list[nn.Module], engine_states: list[EngineState]
    ) -> None:
        self.backward: BackwardHooks
        # Whether any operation may gather a parameter, and not only one that autograd records.
        self.lends = False
        names = {
            module: f'"{name}"' if name else "the root" for name, module in model.named_modules()
        }
        borrow = functools.partial(_borrow_from, weakref.ref(self))
        released = functools.cache(lambda kind: released_class(kind, borrow))
        self.all = {
            id(module): Unit(
                names[module],
                [
                    UnitStorage(p, number, released)
                    for p in engine_states
                    if number in p.unit_numbers
                ],
            )
            for number, module in enumerate(modules)
            if any(number in engine_state.unit_numbers for engine_state in engine_states)
        }
        self._of = {id(info.param): unit for unit in self.all.values() for info in unit.infos}
        self._engine_states = {
            info: engine_state for engine_state in engine_states for info in engine_state.infos
        }
        self._inside: dict[int | None, list[weakref.ref[nn.Module]]] = {
            id(module): [weakref.ref(each) for each in module.modules()] for module in modules
        }
        self._comm = engine_states[0].comm
        self._scopes = 0
        self._calls: list[Call] = []
        self._open: list[Call] = []
        self._pinned: list[Unit] = []
        self._hooks: list[Any] = []
        self._watch(model, set(modules[1:]), is_outside=True)

    def _watch(self, module: nn.Module, inner: set[nn.Module], *, is_outside: bool) -> None:
        """Modules outside the inner units are watched too, since programs call them directly."""
        if module in inner or (is_outside and any(id(p) in self._of for p in module.parameters())):
            self._hooks += [
                module.register_forward_pre_hook(functools.partial(_before, self), prepend=True),
                module.register_forward_hook(functools.partial(_after, self), always_call=True),
            ]
        for child in module.children():
            self._watch(child, inner, is_outside=is_outside and module not in inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model is not sharded.

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for unit in self.all.values():
            for piece in unit.pieces:
                piece.restore_classes()

    # Forward.

    def begin(self, module: int | None) -> None:
        call = Call(module, _compat.next_node_number(), self._scopes)
        self._calls.append(call)
        if module in self.all:
            self._hold(call, self.all[module])

    def _hold(self, call: Call, unit: Unit) -> None:
        unit.acquire([])
        call.units.append(unit)

    def end(self, module: int | None, output: object) -> None:
        if not self._calls or self._calls[-1].module != module:
            return  # A hook before ours has failed.
        call = self._calls.pop()
        if not call.units:
            return
        storages = {
            _compat.identity_of(piece.storage) for unit in call.units for piece in unit.pieces
        }
        outputs = [t for t in tensors_in(output, set()) if id(t) not in self._of]
        for tensor in outputs + self._attributes(module) if torch.is_grad_enabled() else ():
            # If a view is changed in place, only the node of its base stays in the graph.
            for each in (tensor, _compat.base_of(tensor)):
                node = None if each is None or id(each) in self._of else each.grad_fn
                if node is not None and (number := _compat.node_number(node)) >= call.first_node:
                    node.register_prehook(functools.partial(self._reach, call, number))
        for tensor in outputs:
            if (
                _compat.has_storage(tensor)
                and _compat.identity_of(tensor.untyped_storage()) in storages
            ):
                tensor.data = tensor.data.clone()
        for unit in call.units:
            unit.release([])

    def _attributes(self, module: int | None) -> list[Tensor]:
        """A module may keep a result there, such as an auxiliary loss."""
        modules = (each() for each in self._inside.get(module, ()))
        values = (value for each in modules if each is not None for value in vars(each).values())
        return [v for v in values if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)]

    def borrow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a parameter that is used outside its unit."""
        tensors = list(tensors_in((args, kwargs), set()))
        params = [tensor for tensor in tensors if id(tensor) in self._of]
        units = dict.fromkeys(self._of[id(p)] for p in params if self._of[id(p)].holds == 0)
        name = getattr(func, "__name__", "")
        is_alone = not self._calls
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_alias = (
            name in ("detach", "__set__")
            or getattr(func, "__self__", None) is _compat.data_property
        )
        if not units or (is_alone and (is_alias or not (is_recorded or self.lends))):
            info = next((e for unit in units for e in unit.infos if e.param is params[0]), None)
            raise OrderError(
                f'"{info.name if info else "this parameter"}" is sharded. Outside a forward '
                "pass, use shardwise.torch.gathered(model) or full_state_dict(model), on every "
                "rank."
            )
        if is_alone:
            self.begin(None)
        result = None
        try:
            for unit in units:
                self._hold(self._calls[-1], unit)
            result = func(*args, **kwargs)
            return result
        finally:
            if is_alone:
                self.end(None, result)

    # Backward.

    def _reach(self, call: Call, node: int, _: object) -> None:
        self.backward.enter()
        task = _compat.current_graph_task()
        self._close([each for each in self._open if each.task == task and each.first_node > node])
        if call.task is not None:
            return
        accumulates = _compat.is_accumulating()
        call.task, call.taking = task, list(self.backward.taking) if accumulates else []
        self.backward.is_real |= accumulates
        self._open.append(call)
        for unit in call.units:
            unit.acquire(call.taking)
            if call.scopes < self._scopes:
                for piece in unit.pieces:
                    piece.copy_to_storage()
            if torch.is_grad_enabled():  # The graph that it creates has no hooks of ours.
                unit.acquire([])
                self._pinned.append(unit)

    def _close(self, calls: list[Call]) -> None:
        for call in calls:
            self._open.remove(call)
            call.task = None
            for unit in call.units:
                unit.release(call.taking)

    def close(self, task: int | None = None) -> None:
        self._close([call for call in reversed(self._open) if task in (None, call.task)])
        if task is None and self.backward.is_real and not torch.is_grad_enabled():
            self.unpin()

    def unpin(self) -> None:
        while self._pinned:
            self._pinned.pop().release([])

    def release_all(self) -> None:
        """Between passes. Ctrl-C leaves calls open, since PyTorch runs no hook for it."""
        if self._scopes:
            raise OrderError("this cannot be done inside shardwise.torch.gathered()")
        while self._calls:
            self.end(self._calls[-1].module, None)
        self.unpin()

    def takes_gradient(self, info: ParamInfo) -> bool:
        return self._of[id(info.param)].backward_holds[self._engine_states[info]] > 0

    @contextlib.contextmanager
    def held_for_gradients(self, info: ParamInfo) -> Iterator[None]:
        unit, taking = self._of[id(info.param)], [self._engine_states[info]]
        unit.acquire(taking)
        try:
            yield
        finally:
            unit.release(taking)

    @contextlib.contextmanager
    def gathered(self, module: nn.Module, writable: bool) -> Iterator[None]:
        """In memory of PyTorch's, so that the pools do not grow and views stay valid."""
        self.unpin()
        wanted = {self._of.get(id(param)) for param in module.parameters()}
        units = [unit for unit in self.all.values() if unit in wanted and unit.holds == 0]
        if writable:
            self._check_writable()
        wholes: dict[UnitStorage, dict[ParamInfo, Tensor]] = {}
        for unit in units:
            into = {
                p: torch.empty(p.bytes, dtype=torch.uint8, device=p.engine_state.device)
                for p in unit.pieces
            }
            unit.acquire([], into)
            for piece, memory in into.items():
                wholes[piece] = piece.cut(memory)
                for info, view in wholes[piece].items():
                    own = torch.from_dlpack(export(bytes_of(view)))  # With a storage of its own.
                    info.param.data = own.view(view.dtype).view(view.shape) if len(own) else view
                piece.restore_classes()
            unit.note_versions()
        self._scopes += 1
        try:
            yield
        finally:
            self._scopes -= 1
            for views in wholes.values():
                for info, view in views.items():  # The program may have assigned other data.
                    views[info], info.param.data = info.param.data, view
            with contextlib.ExitStack() as releases:
                for unit in units:
                    unit.note_versions()
                    releases.callback(unit.release, [], is_elsewhere=True)
        for unit in units if writable else self._find_written(units, wholes):
            self._check_writable()
            for piece in unit.pieces:
                piece.write(wholes[piece])

    def _check_writable(self) -> None:
        if self._calls or any(unit.holds for unit in self.all.values()):
            raise OrderError(
                "weights cannot be written to in gathered() while others are gathered, as they are "
                "in a forward pass and in another gathered()"
            )

    def _find_written(
        self, units: list[Unit], wholes: dict[UnitStorage, dict[ParamInfo, Tensor]]
    ) -> list[Unit]:
        """On any rank. Only a comparison shows a write through `data`, so each is gathered anew."""
        if not units:
            return []
        flags = []
        for unit in units:
            unit.acquire([])
            pairs = [(p.views[e], wholes[p][e]) for p in unit.pieces for e in p.infos]
            flags.append(not all(_are_same(old, new) for old, new in pairs))
            unit.release([])
        engine_state = units[0].pieces[0].engine_state
        for each in dict.fromkeys(self._engine_states.values()):
            each.engine.wait()  # No two communicators may run on a GPU at the same time.
        # 2 if rank 0 has written, and 1 if only others have.
        mark = 2 if self._comm.rank == 0 else 1
        written = torch.tensor(
            [mark * f for f in flags], dtype=torch.uint8, device=engine_state.device
        )
        self._comm.all_reduce(export(written), op="max", stream=engine_state.stream)
        self._comm.wait()
        marks = dict(zip(units, written.tolist(), strict=True))
        if lost := [unit.name for unit in units if marks[unit] == 1]:
            raise OrderError(
                f"the weights of {lost[0]} were written to in gathered(), but not on rank 0, whose "
                "values are the ones that stay. Write them there too."
            )
        return [unit for unit in units if marks[unit]]


def _are_same(old: Tensor, new: Tensor) -> bool:
    return new.device == old.device and torch.equal(bytes_of(old), bytes_of(new))
