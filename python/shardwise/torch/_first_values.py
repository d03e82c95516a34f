"""Decides where each of a model's tensors gets its values from, when the model is sharded.

Rank 0's model counts. What it has values for goes to the other ranks, which may have built theirs
on the meta device. What it has on the meta device is read from published weights, if
`shardwise.transformers.from_pretrained` has made the model, and is otherwise initialized.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import Communicator
from ..errors import ArgumentError
from ._huggingface import compat, deferred
from ._huggingface.initializers import initializers
from ._huggingface.published import PublishedWeights
from ._objects import all_or_none, broadcast_object
from ._shard import meta
from ._shard.engine_state import EngineState
from ._shard.params import ParamInfo


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    params = model.named_parameters(remove_duplicate=False)
    return dict([*params, *model.named_buffers(remove_duplicate=False)])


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
        self._model, self._comm = model, comm
        tensors = _named_tensors(model)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        ties = {n: first_names[id(t)] for n, t in tensors.items() if first_names[id(t)] != n}
        on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
        on_meta, ties = broadcast_object(comm, (on_meta, ties))
        # Whether the model's parameters have changed.
        self.has_tied = False
        for name, first in ties.items():
            own, shared = tensors.get(name), tensors.get(first)
            if own is not None and shared is not None and own.is_meta and own is not shared:
                _tie(model, name, shared, optimizers)
                tensors[name], self.has_tied = shared, True
        # The `id` of each tensor that rank 0 has no values for.
        self._absent = {id(tensors[name]) for name in on_meta if name in tensors}
        self._lacks_any = bool(on_meta)
        self._published: list[PublishedWeights] = []
        self._initializers: list[meta.Initializer] = []
        # Whether some of those were meant to be loaded, from a source that we do not know.
        self.awaits_load = False

    def plan(self, infos: list[ParamInfo], init: Callable[[nn.Module], object] | None) -> None:
        """Raises unless every tensor will get values. Collective, and it changes nothing."""
        if not self._lacks_any:
            return
        model = self._model
        self._published = all_or_none(self._comm, self._match_sources)
        unset = self._absent.difference(*(each.loaded for each in self._published))
        if init:
            self._initializers = meta.by_function(model, unset, init, infos)
            return
        self._initializers = meta.by_reset_parameters(model, unset, initializers(model, unset))
        self.awaits_load = any(
            compat.has_been_loaded(module)
            and deferred.source_of(module) is None
            and all(id(param) in unset for param in module.parameters())
            for module in model.modules()
        )

    def _match_sources(self) -> list[PublishedWeights]:
        matched = []
        for module in self._model.modules():
            if source := deferred.source_of(module):
                matched.append(PublishedWeights(module, source, only=self._absent))
                if faults := matched[-1].faults:
                    raise ArgumentError(
                        f"{source.name} no longer fits the model, which has been changed on the "
                        f"meta device. {'; '.join(faults)}"
                    )
        return matched

    def give(
        self,
        engine_state_of: dict[ParamInfo, EngineState],
        device: torch.device,
        bind: Callable[[ParamInfo], None],
    ) -> None:
        """Fills the engines, and calls `bind` to free each parameter's own memory. Collective."""

        def commit(info: ParamInfo) -> None:
            engine_state_of[info].assign_weights(info, info.param)
            bind(info)

        infos = list(engine_state_of)
        for info in infos:
            if id(info.param) not in self._absent:
                commit(info)
        meta.initialize(self._initializers, infos, device, commit)
        for published in self._published:
            published.load(list(dict.fromkeys(engine_state_of.values())))
            for info in infos:
                if id(info.param) in published.loaded:
                    bind(info)
        for module in self._model.modules():
            deferred.stop_waiting(module)
