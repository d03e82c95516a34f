"""Whole weights and gradients of a sharded model. All of it is collective."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import ArgumentError
from ._objects import broadcast_object
from ._sharding import sharding_of
from ._tensors import copy_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """On rank 0, the plain model's `state_dict`, copied to the CPU. Elsewhere it is empty."""
    sharding = sharding_of(model)
    sharding.prepare()
    wholes = {
        id(e.param): engine_state.fetch_weights(e)
        for e, engine_state in sharding.engine_state_of.items()
    }
    state = sharding.model.state_dict(keep_vars=True)  # Its hooks may be collective.
    if sharding.comm.rank != 0:
        return OrderedDict()
    for key, value in state.items():
        if id(value) in wholes:
            state[key] = wholes[id(value)]
        elif isinstance(value, Tensor):
            dtype = sharding.buffers.dtypes.get(id(value), value.dtype)
            state[key] = copy_of(value, "cpu", dtype)
    return state


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any] | None, strict: bool = True
) -> None:
    """The reverse. Only rank 0's `state` is read."""
    sharding = sharding_of(model)
    sharding.prepare()
    own = sharding.model.state_dict(keep_vars=True)
    given = state or {}
    shapes = {key: tuple(v.shape) if isinstance(v, Tensor) else None for key, v in given.items()}
    others = sharding.buffers.persistent_state(sharding.model)
    rest = {key: given[key] for key in others if key in given}
    shapes, rest = broadcast_object(sharding.comm, (shapes, rest))

    covered = {name for e in sharding.infos if shapes.keys() & e.names for name in e.names}
    faults = [
        f"{key} is missing" for key in own if strict and key not in shapes and key not in covered
    ]
    faults += [f"{key} is not in the model" for key in shapes if strict and key not in own]
    faults += [
        f"{key} has shape {shapes[key]}, but the model's has {tuple(value.shape)}"
        for key, value in own.items()
        if isinstance(value, Tensor)
        and key in shapes
        and shapes[key] != tuple(value.shape)
        and not (
            key in others and (value.numel() <= 1 or sharding.buffers.is_resizable(key, value))
        )
    ]
    if not strict and shapes.keys().isdisjoint(own):
        found = f'"{next(iter(shapes))}"' if shapes else "nothing"
        faults.append(f'no name matches: it has {found} where the model has "{next(iter(own))}"')
    if faults:
        raise ArgumentError(f"the state does not fit: {'; '.join(faults)}")
    for info, engine_state in sharding.engine_state_of.items():
        if name := next((name for name in info.names if name in shapes), None):
            engine_state.assign_weights(info, given.get(name))
    sharding.buffers.restore(sharding.model, rest)
    sharding.buffer_sync.forget()
    for engine_state in sharding.engine_states:
        engine_state.note_weights(engine_state.infos)
    if sharding.masters:  # From now on any rank may read the others' shards.
        sharding.comm.barrier(stream=sharding.engine_states[0].stream)
        sharding.comm.wait()


@contextlib.contextmanager
def gathered(
    model: nn.Module, module: nn.Module | None = None, *, writable: bool = False
) -> Iterator[None]:
    """In it the parameters of the model, or of one of its modules, are whole at every stage.

    What all ranks write to them stays. With `writable` it is enough that rank 0 writes, and its
    values become those of all ranks at the end.
    """
    sharding = sharding_of(model)
    if sharding.units:
        with sharding.units.gathered(sharding.model if module is None else module, writable):
            yield
        return
    yield
    for engine_state in sharding.engine_states if writable else ():
        engine_state.adopt_edits(surely=True)


def full_grad(model: nn.Module, param: Tensor) -> Tensor | None:
    """On rank 0, a parameter's averaged gradient in fp32. No more passes can add to it after."""
    for info, engine_state in sharding_of(model).engine_state_of.items():
        if info.param is param and info.is_trained:
            engine_state.notice_clearing()
            engine_state.open()
            return engine_state.fetch(info, "grad")
    raise ArgumentError("this is not a parameter that an optimizer of the model trains")
