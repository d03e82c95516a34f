"""A Transformers model that waits on the meta device, until `shard` gives it its weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _compat
from .files import Source

_SOURCE = "_shardwise_source"


def _cast_only(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return convert(tensor)
    return tensor.to(
        convert(torch.empty([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")).dtype
    )


def _stay_on_meta(
    model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    _compat.convert_tensors(model, functools.partial(_cast_only, convert), recurse)
    return model


def defer(model: nn.Module, source: Source | None) -> None:
    """Notes where the model's weights are, if anywhere, and has it ignore moves until `shard`.

    Trainer, Accelerate and Fabric all move a model before we can shard it, which would fail.
    """
    vars(model)[_SOURCE] = source
    vars(model)[_compat.CONVERT_TENSORS] = functools.partial(_stay_on_meta, model)


def source_of(module: nn.Module) -> Source | None:
    return vars(module).get(_SOURCE)


def stop_waiting(module: nn.Module) -> None:
    if _SOURCE in vars(module):
        del vars(module)[_SOURCE], vars(module)[_compat.CONVERT_TENSORS]
