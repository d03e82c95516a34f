"""This rank's shards of an engine's reduced gradients, as tensors."""

import functools

import torch
from torch import Tensor

from ..._core import Context, Engine, TensorList
from .. import _compat
from .._tensors import export
from .params import ParamInfo


class GradShards:
    def __init__(self, engine: Engine, trained: list[ParamInfo], tensor: str) -> None:
        shards = {info: engine.shard(info.index, tensor) for info in trained}
        self.of = {info: torch.from_dlpack(array) for info, (array, _) in shards.items()}
        # The position of each shard's first element.
        self.first = {info: first for info, (_, first) in shards.items()}
        # The shards' device, which is the CPU if they are offloaded.
        self.device = self.of[trained[0]].device

    def norms(self, order: float) -> Tensor:
        """Returns each shard's norm in fp64. No shard is copied, and the host does not wait."""
        if self.device.type == "cuda":
            return torch.stack(_compat.foreach_norm(self._without_empty, order)).double()
        # PyTorch's own norm on the CPU loses digits on a large tensor.
        norms = torch.empty(len(self.of), dtype=torch.float64, device="cpu")
        for shard, norm in zip(self._lists, norms, strict=True):
            shard.norm(export(norm), p=order)
        return norms

    @functools.cached_property
    def _without_empty(self) -> list[Tensor]:
        """The shards, with a zero for each empty one, which would have no infinity norm."""
        zero = torch.zeros(1, dtype=torch.float32, device=self.device)
        return [shard if shard.numel() > 0 else zero for shard in self.of.values()]

    @functools.cached_property
    def _lists(self) -> list[TensorList]:
        context = Context()
        return [TensorList(context, [export(shard)]) for shard in self.of.values()]
