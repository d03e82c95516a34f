"""Stage 3: the scope of `shardwise.torch.gathered`, in which parameters are whole and plain.

The units are gathered into fresh memory of PyTorch's, so that the engines' pools do not grow and a
view that the program keeps stays valid. At the end, what was written there goes to the shards.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ...errors import OrderError
from .._tensors import bytes_of, export
from .params import ParamInfo
from .unit import Unit, UnitStorage
from .unit_hooks import UnitHooks
from .wholes import have_same_bits

Wholes = dict[UnitStorage, dict[ParamInfo, Tensor]]
# Who has written to a unit. The maximum over the ranks tells whether rank 0 is among them.
_ANOTHER_RANK, _RANK_0 = 1, 2


@contextlib.contextmanager
def gather_scope(hooks: UnitHooks, module: nn.Module, writable: bool) -> Iterator[None]:
    """Gathers the units that have a parameter of `module`. Collective."""
    hooks.unpin()
    wanted = {hooks.by_param.get(id(param)) for param in module.parameters()}
    units = [unit for unit in hooks.by_module.values() if unit in wanted and unit.holds == 0]
    if writable:
        _check_writable(hooks)
    wholes: Wholes = {}
    for unit in units:
        into = {storage: storage.new_memory() for storage in unit.storages}
        unit.acquire([], into)
        for storage, memory in into.items():
            wholes[storage] = storage.views_of(memory)
            for info, view in wholes[storage].items():
                own = torch.from_dlpack(export(bytes_of(view)))  # It has a storage of its own.
                info.param.data = own.view(view.dtype).view(view.shape) if len(own) else view
            storage.restore_classes()
        unit.reset_write_marks()
    hooks.scopes += 1
    try:
        yield
    finally:
        hooks.scopes -= 1
        for views in wholes.values():
            for info, view in views.items():  # The program may have assigned other data.
                views[info], info.param.data = info.param.data, view
        with contextlib.ExitStack() as releases:
            for unit in units:
                unit.reset_write_marks()
                releases.callback(unit.release, [], was_rebound=True)
    written = units if writable or not units else _find_written(hooks, units, wholes)
    for unit in written:
        _check_writable(hooks)
        for storage in unit.storages:
            _write(storage, wholes[storage])


def _write(storage: UnitStorage, values: dict[ParamInfo, Tensor]) -> None:
    for info, whole in values.items():
        if whole.shape != storage.views[info].shape:
            raise OrderError(f'"{info.name}" has been given another shape, which is fixed')
    storage.owner.write_unit(storage.infos[0].unit, values)
    storage.owner.note_weights(storage.infos)


def _check_writable(hooks: UnitHooks) -> None:
    if hooks.forward_calls or any(unit.holds for unit in hooks.by_module.values()):
        raise OrderError(
            "weights cannot be written to in gathered() while others are gathered, as they are "
            "in a forward pass and in another gathered()"
        )


def _unwritten(storage: UnitStorage, info: ParamInfo) -> Tensor:
    """Returns a held parameter's exact values, as they were when the scope began."""
    if storage.owner.compresses and info not in storage.owner.wholes:
        return storage.owner.read(info, "weights")
    return storage.views[info]


def _is_written(unit: Unit, wholes: Wholes) -> bool:
    """Only a comparison shows a write through `param.data`, so the unit is gathered once more."""
    unit.acquire([])
    is_same = all(
        have_same_bits(_unwritten(storage, info), wholes[storage][info])
        for storage in unit.storages
        for info in storage.infos
    )
    unit.release([])
    return not is_same


def _find_written(hooks: UnitHooks, units: list[Unit], wholes: Wholes) -> list[Unit]:
    """Returns the units that any rank has written to. Collective."""
    first = hooks.engine_states[0]
    this_rank = _RANK_0 if first.comm.rank == 0 else _ANOTHER_RANK
    marks = [this_rank if _is_written(unit, wholes) else 0 for unit in units]
    for engine_state in hooks.engine_states:
        engine_state.engine.wait()  # No two communicators may run on a GPU at the same time.
    reduced = torch.tensor(marks, dtype=torch.uint8, device=first.device)
    first.comm.all_reduce(export(reduced), op="max", stream=first.stream)
    first.comm.wait()
    writers = dict(zip(units, reduced.tolist(), strict=True))
    if lost := [unit.name for unit in units if writers[unit] == _ANOTHER_RANK]:
        raise OrderError(
            f"the weights of {lost[0]} were written to in gathered(), but not on rank 0, whose "
            "values are the ones that stay. Write them there too."
        )
    return [unit for unit in units if writers[unit]]
