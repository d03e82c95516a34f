"""Decides where each of a model's tensors gets its values from, when the model is sharded.

Rank 0's model counts. What it has values for goes to the other ranks, which may have built theirs
on the meta device. What it has on the meta device is initialized. Of what it has deferred, each
rank reads its own shards from the published files.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import Communicator
from ._huggingface import compat, deferred
from ._huggingface.initializers import initializers
from ._objects import broadcast_object
from ._shard import meta
from ._shard.engine_state import EngineState
from ._shard.params import ParamInfo
from ._shard.released import is_deferred
from ._tensors import gather_rows


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    params = model.named_parameters(remove_duplicate=False)
    return dict([*params, *model.named_buffers(remove_duplicate=False)])


def _shared_origins(unread: list[Tensor | None], comm: Communicator) -> dict[int, deferred.Origin]:
    """Returns the origins of these parameters if all ranks know them, and else none. Collective."""
    origins = {id(p): origin for p in unread if p is not None and (origin := deferred.origin_of(p))}
    if not unread:
        return origins
    knows_all = all(id(param) in origins for param in unread)
    return (
        origins if gather_rows(comm, torch.tensor(int(knows_all), device=comm.device)).all() else {}
    )


def _tie(model: nn.Module, name: str, tensor: Tensor, optimizers: Sequence[Optimizer]) -> None:
    """Puts `tensor` in the place of the model's tensor of that name, which leaves its optimizer."""
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"] = [each for each in group["params"] if each is not getattr(module, key)]
    setattr(module, key, tensor)


class FirstValues:
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], comm: Communicator
    ) -> None:
        """Learns what rank 0 has, and ties tensors on the meta device as it does. Collective.

        Some ways to build a model on the meta device, such as Accelerate's, lose its ties.
        """
        self._model = model
        tensors = _named_tensors(model)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        ties = {n: first_names[id(t)] for n, t in tensors.items() if first_names[id(t)] != n}
        on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
        unread = [name for name, tensor in tensors.items() if is_deferred(tensor)]
        on_meta, unread, ties = broadcast_object(comm, (on_meta, unread, ties))
        # Whether the model's parameters have changed.
        self.has_tied = False
        for name, first in ties.items():
            own, shared = tensors.get(name), tensors.get(first)
            if own is not None and shared is not None and own.is_meta and own is not shared:
                _tie(model, name, shared, optimizers)
                tensors[name], self.has_tied = shared, True
        # The `id` of each tensor that rank 0 has on the meta device.
        self._unset = {id(tensors[name]) for name in on_meta if name in tensors}
        # Where those parameters are that each rank reads by itself, by their `id`.
        self._origins = _shared_origins([tensors.get(name) for name in unread], comm)
        self._initializers: list[meta.Initializer] = []
        # Whether tensors on the meta device were meant to be loaded, from a source that is unknown.
        self.awaits_load = False

    def plan(self, infos: list[ParamInfo], init: Callable[[nn.Module], object] | None) -> None:
        """Raises unless every tensor will get values. It changes nothing."""
        model, unset = self._model, self._unset
        if not unset:
            return
        if init:
            self._initializers = meta.by_function(model, unset, init, infos)
            return
        self._initializers = meta.by_reset_parameters(model, unset, initializers(model, unset))
        self.awaits_load = any(
            compat.has_been_loaded(module) and all(id(p) in unset for p in module.parameters())
            for module in model.modules()
        )

    def give(
        self,
        engine_state_of: dict[ParamInfo, EngineState],
        device: torch.device,
        bind: Callable[[ParamInfo], None],
    ) -> None:
        """Fills the engines, and calls `bind` to free each parameter's own memory. Collective."""

        def commit(info: ParamInfo) -> None:
            engine_state_of[info].assign_weights(info, info.param)
            deferred.forget(info.param)
            bind(info)

        infos = list(engine_state_of)
        for info in infos:
            if id(info.param) not in self._unset and id(info.param) not in self._origins:
                commit(info)
        meta.initialize(self._initializers, infos, device, commit)
        self._read_origins(list(dict.fromkeys(engine_state_of.values())))
        for info in infos:
            if id(info.param) in self._origins:
                deferred.forget(info.param)
                bind(info)
        meta.allow_moves(self._model)

    def _read_origins(self, engine_states: list[EngineState]) -> None:
        for weights in dict.fromkeys(origin.weights for origin in self._origins.values()):
            own = {
                key: each.names for key, each in self._origins.items() if each.weights is weights
            }
            weights.read_shards(engine_states, own)
            weights.convert_in_turns(engine_states, own)
