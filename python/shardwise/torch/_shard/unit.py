"""A unit at stage 3: parameters that are gathered together, and the memory that they then have.

Autograd saves views of the weights in the forward pass, and those would not follow a new
`param.data`. So a unit's parameters stay views of one storage for good, and it is the storage that
gets memory when the unit is gathered and loses it afterwards. There are two ways to do that:

- With an `Allocator`, as on a GPU, the engine has the storage resized and gathers into it.
- Without one, the engine gathers into its own pool, and the storage is pointed at that memory.

While it has no weights the storage is marked, so that any access to it raises an error.

What the program has written to weights lies in whole copies until the next step. Those are laid
over the gathered weights for the time of a hold, and a write during a hold makes such a copy. The
engine gets its memory back as it was.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import MismatchError
from .. import _compat
from .._tensors import copy_into, copy_of, export, rebind
from .allocator import RELEASED, resize_unit
from .engine_state import EngineState
from .exports import copy_on_export
from .grad_state import GradState
from .params import ParamInfo, write_marks
from .released import data_aliases, held_class


class UnitStorage:
    """The storage of those parameters of a unit that are in one engine."""

    def __init__(self, owner: EngineState, unit: int, released: Callable[[type], type]) -> None:
        """`released` gives the class that a parameter of some class has while it is released."""
        _compat.require_access_errors()
        self.owner = owner
        self.number = owner.unit_numbers[unit]
        self.infos = [info for info in owner.infos if info.unit == unit]
        self.nbytes = owner.engine.locate(self.infos[0].index)[1]
        self._classes = [(i.param, type(i.param), released(type(i.param))) for i in self.infos]
        memory = self.new_memory()
        self.storage = memory.untyped_storage()
        copy_on_export(self.storage)
        # In `gathered`: the memory that the unit was gathered into, in place of the storage.
        self._gathered_into: Tensor | None = None
        # Whether `fill_storage`, and not the engine, has given the storage its memory.
        self._is_copy = False
        # The gathered weights that whole copies have been laid over.
        self._covered: dict[ParamInfo, Tensor] = {}
        # With compression, the parameters that passes write to. They get their exact values, since
        # a write that is computed from 8 bits would undo every step that is smaller than a code.
        self._exact: set[ParamInfo] = set()
        self.views = self.views_of(memory)
        for info, view in self.views.items():
            rebind(info.param, view)
        if owner.allocator:
            owner.allocator.unit_storages[self.number] = self.storage
            resize_unit(self.storage, 0)
        self.unbind()

    def new_memory(self) -> Tensor:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.owner.device)

    def views_of(self, memory: Tensor) -> dict[ParamInfo, Tensor]:
        """Returns each parameter's place in `memory`, which has the engine's layout of the unit."""
        views = {}
        for info in self.infos:
            dtype, shape = self.owner.dtypes[info], info.param.shape
            first = self.owner.engine.locate(info.index)[0]
            last = first + shape.numel() * dtype.itemsize
            views[info] = memory[first:last].view(dtype).view(shape)
        return views

    def bind(self, memory: Any, *, is_callers: bool) -> None:
        """Makes the parameters usable, once the engine has gathered the unit into `memory`.

        With `is_callers`, `memory` is a tensor that the engine was told to gather into.
        """
        if not self.owner.allocator:
            _compat.allow_access(self.storage)
            if memory is not None:
                _compat.swap_in_memory(self.storage, torch.from_dlpack(memory))
        elif is_callers:
            self._gathered_into = memory
        else:
            _compat.allow_access(self.storage)
        for param, original, _ in self._classes:
            param.__class__ = held_class(original)
        if is_callers and self.owner.compresses:  # A scope has the exact weights.
            for info, view in self.views_of(memory).items():
                copy_into(view, self.owner.read(info, "weights"))
        if self.owner.wholes:
            self._lay_copies_over(self.views_of(memory) if is_callers else None)
        if not is_callers:
            self._lay_exact_values_over()

    def _lay_exact_values_over(self) -> None:
        for info in self._exact - self._covered.keys():
            view = self.views[info]
            self._covered[info] = copy_of(view, view.device, view.dtype)
            copy_into(view, self.owner.read(info, "weights"))

    def _lay_copies_over(self, elsewhere: dict[ParamInfo, Tensor] | None) -> None:
        for info, view in (elsewhere or self.views).items():
            if (whole := self.owner.wholes.peek(info)) is not None:
                if elsewhere is None:
                    self._covered[info] = copy_of(view, view.device, view.dtype)
                copy_into(view, whole)

    def take_write(self, info: ParamInfo) -> None:
        """Moves what has been written to a held parameter, or assigned, to a whole copy."""
        view, values = self.views[info], _compat.data_property.__get__(info.param)
        info.param.data = view
        is_assigned = _compat.storage_id(values) != _compat.identity_of(self.storage)
        whole = None if is_assigned else self.owner.wholes.peek(info)
        is_from_engine = info not in self._covered
        if is_from_engine:
            self._covered[info] = self.owner.read(info, "weights/pass")
        self.owner.check_form(info, values)
        if is_from_engine and self.owner.compresses:  # What it has left alone stays exact.
            self._exact.add(info)
            exact = self.owner.read(info, "weights")
            copy_into(values, torch.where(values == self._covered[info], exact, values))
        if whole is not None:
            copy_into(whole, values)
        else:
            self.owner.wholes.put(
                info, values if is_assigned else copy_of(values, view.device, view.dtype)
            )

    def unbind(self) -> None:
        """Makes the parameters released, before the engine takes the memory back."""
        while self._covered:
            info, gathered = self._covered.popitem()
            copy_into(self.views[info], gathered)
        if self._is_copy:
            resize_unit(self.storage, 0)
        elif not self.owner.allocator:
            _compat.swap_out_memory(self.storage)
        self._is_copy, self._gathered_into = False, None
        _compat.forbid_access(self.storage, RELEASED)
        for param, _, released in self._classes:
            param.__class__ = released

    def restore_classes(self) -> None:
        for param, original, _ in self._classes:
            param.__class__ = original

    def fill_storage(self) -> None:
        """In `gathered`, gives the storage the weights too, for a graph from before the scope."""
        elsewhere, self._gathered_into = self._gathered_into, None
        if elsewhere is None:
            return
        self._is_copy = self.storage.nbytes() == 0
        _compat.allow_access(self.storage)
        if self._is_copy:
            self.storage.resize_(self.nbytes).copy_(elsewhere.untyped_storage())


class Unit:
    """A unit's storages, one for each engine. It is gathered for as long as anything holds it.

    The `receivers` of a hold are the engines that take the unit's gradients during it. A hold for
    a forward pass has none.
    """

    def __init__(self, name: str, storages: list[UnitStorage]) -> None:
        self.name = name
        self.storages = storages
        self.infos = [info for storage in storages for info in storage.infos]
        self.is_trained = any(info.is_trained for info in self.infos)
        self.holds = 0
        # How many of the holds have each engine among their receivers.
        self.backward_holds = {storage.owner.grads: 0 for storage in storages}
        self._marks: list[tuple[int, int]] = []

    def acquire(
        self, receivers: list[GradState], into: Mapping[UnitStorage, Tensor] | None = None
    ) -> None:
        """Adds a hold. With `into` the weights are gathered into those tensors."""
        for storage in self.storages:
            owner = storage.owner
            is_backward = owner.grads in receivers
            target = export(into[storage]) if into else None
            try:
                with _compat.profiled(f"gather {self.name}"):
                    memory = owner.engine.acquire(
                        storage.number, backward=is_backward, into=target, stream=owner.stream
                    )
            except MismatchError as error:
                raise MismatchError(
                    f"{error}\nThis rank was gathering unit {storage.number}, {self.name}. To "
                    "keep each branch inside one unit, see the `units` of shard()."
                ) from None
            self.backward_holds[owner.grads] += is_backward
            if self.holds == 0:
                storage.bind(into[storage] if into else memory, is_callers=into is not None)
        if self.holds == 0 and into is None:
            self.reset_write_marks()
        self.holds += 1

    def reset_write_marks(self) -> None:
        """Keeps `release` from taking the writes so far."""
        self._marks = write_marks(self.infos)

    def _written(self) -> set[ParamInfo]:
        written = set()
        if (now := write_marks(self.infos)) != self._marks:
            rows = zip(self.infos, now, self._marks, strict=True)
            written = {info for info, mark, before in rows if mark != before}
        if data_aliases:
            own = {id(info.param): info for info in self.infos}
            written |= {own[p] for p, alias in data_aliases if p in own and _has_moved(alias)}
            data_aliases[:] = [each for each in data_aliases if each[0] not in own]
        return written

    def release(self, receivers: list[GradState], *, was_rebound: bool = False) -> None:
        """Ends a hold. With `was_rebound` the parameters become views of the storages again."""
        self.holds -= 1
        written = self._written() if self.holds == 0 else set()
        try:
            for storage in self.storages if written or was_rebound else ():
                for info, view in storage.views.items():
                    if was_rebound:
                        info.param.data = view
                    elif info in written:
                        storage.take_write(info)
        finally:
            for storage in self.storages:
                self._give_back(storage, is_backward=storage.owner.grads in receivers)

    def _give_back(self, storage: UnitStorage, *, is_backward: bool) -> None:
        owner = storage.owner
        if self.holds == 0:
            storage.unbind()
        if is_backward:
            owner.grads.batcher.flush()
            self.backward_holds[owner.grads] -= 1
        with _compat.profiled(f"{'reduce' if is_backward else 'release'} {self.name}"):
            owner.engine.release(storage.number, backward=is_backward, stream=owner.stream)


def _has_moved(alias: Tensor) -> bool:
    return not alias.is_inference() and _compat.version_of(alias) > 0
