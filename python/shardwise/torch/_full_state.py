"""Reads and writes the whole weights and gradients of a sharded model."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import ArgumentError
from ._objects import broadcast_object
from ._shard.gather_scope import gather_scope
from ._shard.grad_state import Phase
from ._sharding import Sharding, sharding_of
from ._state_dicts import (
    live_state,
    stand_ins,
    takes_keep_vars,
    under_present_names,
    without_values,
)
from ._tensors import copy_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collects a sharded model's weights and buffers on rank 0's CPU. Every rank must call it.

    Under mixed precision the weights are the fp32 masters. Rank 0 needs host memory for the whole
    model, which `save` does not.

    Example:
        >>> model, _ = shardwise.torch.shard(model, stage=3)
        >>> if state := shardwise.torch.full_state_dict(model):
        ...     torch.save(state, "model.pt")

    Args:
        model: A model that `shard` has returned.

    Returns:
        On rank 0, a copy of what the plain model's `state_dict()` would be. On the other ranks it
        is an empty dictionary.
    """
    sharding = sharding_of(model)
    sharding.prepare()
    wholes = {id(i.param): owner.fetch_weights(i) for i, owner in sharding.engine_state_of.items()}
    is_root = sharding.comm.rank == 0

    def whole(tensor: Tensor) -> Tensor:
        if not is_root:
            return without_values(tensor)
        values = wholes.get(id(tensor))
        dtype = sharding.buffers.dtypes.get(id(tensor), tensor.dtype)
        return copy_of(tensor, "cpu", dtype) if values is None else values

    # All ranks call `state_dict`, since its hooks may be collective.
    if takes_keep_vars(sharding.model):
        state = sharding.model.state_dict(keep_vars=True)
        if is_root:
            state.update({k: whole(v) for k, v in state.items() if isinstance(v, Tensor)})
    else:
        with stand_ins(sharding.model, whole):
            state = sharding.model.state_dict()
    return state if is_root else OrderedDict()


def _check_fit(
    sharding: Sharding, own: dict[str, Any], shapes: dict[str, Any], strict: bool
) -> None:
    """Raises unless a state with these names and shapes fits the model's `own` state dict."""
    faults = []
    if strict:  # One name of a tied parameter is enough.
        given = set(shapes).union(*(i.names for i in sharding.infos if shapes.keys() & i.names))
        faults += [f"{key} is missing" for key in own if key not in given]
        faults += [f"{key} is not in the model" for key in shapes if key not in own]
    params = {id(info.param) for info in sharding.infos}
    for key, value in own.items():
        if isinstance(value, Tensor) and key in shapes and shapes[key] != tuple(value.shape):
            adapts = value.numel() <= 1 or sharding.buffers.is_resizable(key, value)
            if id(value) in params or not adapts:
                shape = tuple(value.shape)
                faults.append(f"{key} has shape {shapes[key]}, but the model's has {shape}")
    if not strict and shapes.keys().isdisjoint(own):
        found = f'"{next(iter(shapes))}"' if shapes else "nothing"
        faults.append(f'no name matches: it has {found} where the model has "{next(iter(own))}"')
    if faults:
        raise ArgumentError(f"the state does not fit: {'; '.join(faults)}")


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any] | None, strict: bool = True
) -> None:
    """Sets a sharded model's weights and buffers from a plain state dict. Every rank must call it.

    Args:
        model: A model that `shard` has returned.
        state: A state dict of the plain model. Only rank 0's is read, so the other ranks may pass
            None. One name of a tied parameter is enough.
        strict: Whether a name that only the state or only the model has is an error. The default
            is True.

    Raises:
        shardwise.ArgumentError: The names or shapes do not fit. The model is then unchanged.
    """
    sharding = sharding_of(model)
    sharding.prepare()
    own = live_state(sharding.model)
    given = state or {}
    if sharding.comm.rank == 0 and given.keys() - own.keys():
        given = under_present_names(sharding.model, given)
    shapes = {key: tuple(v.shape) if isinstance(v, Tensor) else None for key, v in given.items()}
    others = sharding.buffers.persistent_state(sharding.model)
    rest = {key: given[key] for key in others if key in given}
    shapes, rest = broadcast_object(sharding.comm, (shapes, rest))
    _check_fit(sharding, own, shapes, strict)
    with sharding.loading():
        for info, engine_state in sharding.engine_state_of.items():
            if name := next((name for name in info.names if name in shapes), None):
                engine_state.assign_weights(info, given.get(name))
        sharding.buffers.restore(sharding.model, rest)


@contextlib.contextmanager
def gathered(
    model: nn.Module, module: nn.Module | None = None, *, writable: bool = False
) -> Iterator[None]:
    """Opens a scope in which parameters are whole, at any stage. Every rank must enter it.

    Use it to read many weights at stage 3 with one gather, or to write values that only rank 0
    knows. Without `writable`, a write stays if all ranks make the same one.

    Example:
        >>> model, _ = shardwise.torch.shard(model, stage=3)
        >>> with shardwise.torch.gathered(model, model.head, writable=True), torch.no_grad():
        ...     if rank == 0:
        ...         model.head.weight[0] = 0.0

    Args:
        model: A model that `shard` has returned.
        module: The module whose parameters are needed. By default it is the whole model.
        writable: Whether rank 0's values become those of all ranks when the scope ends, so that
            rank 0 alone may write. The default is False.
    """
    sharding = sharding_of(model)
    if sharding.units:
        with gather_scope(sharding.units, sharding.model if module is None else module, writable):
            yield
    else:
        yield
    if writable:
        for engine_state in sharding.engine_states:
            if not sharding.units:
                engine_state.adopt_weights()
            engine_state.adopt_precision()


def full_grad(model: nn.Module, param: Tensor) -> Tensor | None:
    """Collects a parameter's whole averaged gradient on rank 0's CPU. Every rank must call it.

    Call it after the backward pass. To read a gradient on one rank alone, use ``param.grad``.

    Args:
        model: A model that `shard` has returned.
        param: One of the model's trained parameters.

    Returns:
        The gradient in fp32 on rank 0, and None on the other ranks.

    Raises:
        shardwise.ArgumentError: The model does not train this parameter.
    """
    for info, engine_state in sharding_of(model).engine_state_of.items():
        if info.param is param and info.is_trained:
            grads = engine_state.grads
            grads.detect_clearing()
            if grads.phase is not Phase.EMPTY or not grads.has_sums:
                grads.norm()
            return grads.value(info).cpu() if grads.comm.rank == 0 else None
    raise ArgumentError("this is not a parameter that an optimizer of the model trains")
