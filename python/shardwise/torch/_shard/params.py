"""Lists a model's parameters with their names and optimizers, and checks that they can shard."""

import itertools
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import ArgumentError
from .. import _compat
from .._state_dicts import live_state
from .._tensors import TRAINABLE, is_strided
from .released import is_deferred


@dataclass(eq=False)
class ParamInfo:
    """What we know of one parameter. A tied parameter is one tensor with several names."""

    param: nn.Parameter
    # The type that it was given in, before any cast for mixed precision.
    dtype: torch.dtype
    names: list[str] = field(default_factory=list)
    # Whether its gradients are averaged, which they are also if no optimizer has it.
    is_trained: bool = False
    # Which optimizer steps it, if any, and in which of its groups.
    optimizer: int | None = None
    group: int = 0
    # Which of the chosen modules gathers it at stage 3.
    unit: int = 0
    # Whether mixed precision leaves it alone.
    keeps_dtype: bool = False
    # Its indices in its engine, one for each name.
    indices: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def index(self) -> int:
        return self.indices[0]


# What holds each sharded parameter, by the parameter's `id`. A frozen one that a second model has
# too stays with the first, and the second uses it from there.
owners = weakref.WeakValueDictionary[int, Any]()


def write_marks(infos: list[ParamInfo]) -> list[tuple[int, int]]:
    """Returns each parameter's address and version. A write to it changes one of them."""
    return [(info.param.data_ptr(), _compat.version_of(info.param)) for info in infos]


def has_statistics(module: nn.Module) -> bool:
    """Whether a module keeps running statistics, as BatchNorm does.

    Those would stall in 16 bits, and the module needs its weights in their type.
    """
    return bool(getattr(module, "track_running_stats", False))


def list_params(
    model: nn.Module, optimizers: Sequence[Optimizer], earlier: Sequence[ParamInfo] = ()
) -> list[ParamInfo]:
    """Returns the parameters for the engines. Sparse or quantized ones count as buffers instead.

    Those that engines have had `earlier` keep their given type, and stay trained if they were.
    """
    known = {id(info.param): info for info in earlier}
    borrowed = {id(param) for param in model.parameters() if id(param) in owners} - known.keys()
    infos: dict[int, ParamInfo] = {}
    for name, param in model.named_parameters():
        _check_kind(name, param)
        if id(param) in borrowed and param.requires_grad:
            raise ArgumentError(
                f'"{name}" is in another sharded model too, which only a frozen parameter may be. '
                "Shard one module that has both models."
            )
        old = known.get(id(param), ParamInfo(param=param, dtype=param.dtype))
        is_trained = bool(optimizers) and (param.requires_grad or old.is_trained)
        infos[id(param)] = ParamInfo(param=param, dtype=old.dtype, is_trained=is_trained)
    for key, value in live_state(model).items():
        if id(value) in infos:
            infos[id(value)].names.append(key)
    for name, param in model.named_parameters():
        infos[id(param)].names = infos[id(param)].names or [name]

    for name, module in model.named_modules():
        for param in module.parameters(recurse=False):
            infos[id(param)].keeps_dtype |= has_statistics(module)
        if optimizers and isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
            raise ArgumentError(f'"{name}" has a max_norm, so each rank would rewrite other rows')
    if optimizers:
        _assign_optimizers(infos, optimizers, known.keys())
    taken = [info for info in infos.values() if is_strided(info.param)]
    taken = [info for info in taken if id(info.param) not in borrowed]
    if not taken:
        raise ArgumentError("the model has no parameters")
    _check_no_overlap([info for info in taken if id(info.param) not in known])
    return taken


def _assign_optimizers(
    infos: dict[int, ParamInfo], optimizers: Sequence[Optimizer], earlier: Container[int]
) -> None:
    for number, optimizer in enumerate(optimizers):
        for group, settings in enumerate(optimizer.param_groups):
            for param in settings["params"]:
                info = infos.get(id(param))
                if info is None and id(param) in earlier:
                    continue  # Its layer has been taken out of the model.
                if info is None:
                    raise ArgumentError(
                        f"group {group} of the optimizer has a tensor of shape "
                        f"{tuple(param.shape)} that is not a parameter of the model"
                    )
                if info.optimizer is not None:
                    raise ArgumentError(f'"{info.name}" is in two optimizers, or twice in one')
                if info.is_trained:
                    info.optimizer, info.group = number, group
    for info in infos.values():
        if info.is_trained and (info.dtype not in TRAINABLE or info.param.is_sparse):
            raise ArgumentError(
                f'"{info.name}" is {info.dtype}, but only dense float32, bfloat16 and float16 '
                "parameters can be trained"
            )


def _check_kind(name: str, param: nn.Parameter) -> None:
    if nn.parameter.is_lazy(param):
        raise ArgumentError(f'"{name}" has no shape yet: run the lazy module once first')
    if type(param).__name__ == "DTensor":
        raise ArgumentError(
            f'"{name}" is a DTensor, so FSDP or tensor parallelism has sharded the model already. '
            "Use only one of them and Shardwise."
        )
    if type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentError(f'"{name}" is a {type(param).__name__}, which cannot be sharded')


def _check_no_overlap(infos: list[ParamInfo]) -> None:
    """Refuses parameters that share memory, since the engine gives each its own and unties them."""
    spans = []
    for info in infos:
        param = info.param
        if not param.is_meta and not is_deferred(param) and param.numel() > 0:
            last = sum((n - 1) * step for n, step in zip(param.shape, param.stride(), strict=True))
            spans.append((param.data_ptr(), param.data_ptr() + last * param.element_size(), info))
    spans.sort(key=lambda span: span[0])
    for (_, end, one), (begin, _, other) in itertools.pairwise(spans):
        if begin <= end and (one.is_trained or other.is_trained):
            raise ArgumentError(
                f'"{one.name}" and "{other.name}" are two parameters in the same memory. To tie '
                "them, assign the same Parameter to both; otherwise clone one."
            )
