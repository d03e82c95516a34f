"""A model's parameters: their names, optimizers and units."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import ArgumentError
from .._tensors import TRAINABLE, is_strided

UnitRule = Callable[[nn.Module], bool] | Sequence[type[nn.Module] | nn.Module] | type[nn.Module]


@dataclass(eq=False)
class ParamInfo:
    """One tensor, which has several names if it is tied."""

    param: nn.Parameter
    # As it was given, before any cast for mixed precision.
    dtype: torch.dtype
    names: list[str] = field(default_factory=list)
    # Which optimizer trains it, if any, and in which of its groups.
    optimizer: int | None = None
    group: int = 0
    # Which of the chosen modules gathers it at stage 3.
    unit: int = 0
    # Mixed precision leaves it alone.
    keeps_dtype: bool = False
    # In its engine, one for each name.
    indices: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_trained(self) -> bool:
        return self.optimizer is not None


def has_statistics(module: nn.Module) -> bool:
    """Running means stall in 16 bits, and BatchNorm wants its weights in their type."""
    return bool(getattr(module, "track_running_stats", False))


def list_params(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[ParamInfo]:
    """Frozen parameters that are sparse or quantized are left out, and count as buffers."""
    infos: dict[int, ParamInfo] = {}
    for name, param in model.named_parameters():
        _check_kind(name, param)
        infos[id(param)] = ParamInfo(param, param.dtype)
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in infos:
            infos[id(value)].names.append(key)
    for name, param in model.named_parameters():
        infos[id(param)].names = infos[id(param)].names or [name]

    for name, module in model.named_modules():
        for param in module.parameters(recurse=False) if has_statistics(module) else ():
            infos[id(param)].keeps_dtype = True
        if optimizers and isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
            raise ArgumentError(f'"{name}" has a max_norm, so each rank would rewrite other rows')

    for number, optimizer in enumerate(optimizers):
        for group, settings in enumerate(optimizer.param_groups):
            for param in settings["params"]:
                info = infos.get(id(param))
                if info is None:
                    raise ArgumentError(
                        f"group {group} of the optimizer has a tensor of shape "
                        f"{tuple(param.shape)} "
                        "that is not a parameter of the model"
                    )
                if info.is_trained:
                    raise ArgumentError(f'"{info.name}" is in two optimizers, or twice in one')
                if param.requires_grad:
                    info.optimizer, info.group = number, group

    for info in infos.values():
        if optimizers and info.param.requires_grad and not info.is_trained:
            raise ArgumentError(
                f'"{info.name}" requires a gradient but is in no optimizer. Freeze it with '
                "requires_grad_(False), or pass all of the model's optimizers in a list."
            )
        if info.is_trained and (info.dtype not in TRAINABLE or info.param.is_sparse):
            raise ArgumentError(
                f'"{info.name}" is {info.dtype}, but only dense float32, bfloat16 and float16 '
                "parameters can be trained"
            )
    taken = [e for e in infos.values() if is_strided(e.param)]
    if not taken:
        raise ArgumentError("the model has no parameters")
    _check_apart(taken)
    return taken


def _check_kind(name: str, param: nn.Parameter) -> None:
    if nn.parameter.is_lazy(param):
        raise ArgumentError(f'"{name}" has no shape yet: run the lazy module once first')
    if type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentError(f'"{name}" is a {type(param).__name__}, which cannot be sharded')


def _check_apart(infos: list[ParamInfo]) -> None:
    """Each parameter gets memory of its own, which would untie those that only share storage."""
    spans = []
    for info in infos:
        param = info.param
        if param.is_meta or param.numel() == 0:
            continue
        last = sum(
            (size - 1) * step for size, step in zip(param.shape, param.stride(), strict=True)
        )
        spans.append((param.data_ptr(), param.data_ptr() + last * param.element_size(), info))
    spans.sort(key=lambda span: span[0])
    for (_, end, one), (begin, _, other) in zip(spans, spans[1:], strict=False):
        if begin <= end and (one.is_trained or other.is_trained):
            raise ArgumentError(
                f'"{one.name}" and "{other.name}" are two parameters in the same memory. To tie '
                "them, assign the same Parameter to both; otherwise clone one."
            )


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _by_size(module: nn.Module, smallest: int, largest: float) -> Iterator[nn.Module]:
    """The outermost modules within these sizes, and the larger ones that cannot be divided."""
    for child in module.children():
        size = _size(child)
        if size == 0 or size < smallest:
            continue
        inner = list(_by_size(child, smallest, largest))
        if not is_callable(child) or (inner and size > largest):
            yield from inner
        else:
            yield child


def choose_units(model: nn.Module, rule: UnitRule | None, smallest: int) -> list[nn.Module]:
    """The model comes first, and has what no other unit does."""
    if rule is None:
        chosen = set(_by_size(model, smallest, _size(model) / 3))
    elif isinstance(rule, type | Sequence | nn.ModuleList):
        wanted = [rule] if isinstance(rule, type) else list(rule)
        kinds = tuple(each for each in wanted if isinstance(each, type))
        chosen = {m for m in model.modules() if isinstance(m, kinds) or any(m is w for w in wanted)}
        if any(not isinstance(each, type) and each not in chosen for each in wanted):
            raise ArgumentError("units has something that is not a class or a module of the model")
    else:
        chosen = {module for module in model.modules() if rule(module)}
    return [
        model,
        *(m for m in model.modules() if m in chosen and m is not model and is_callable(m)),
    ]


def assign_units(model: nn.Module, units: list[nn.Module], infos: list[ParamInfo]) -> None:
    """A parameter belongs to the innermost unit that encloses all of its uses."""
    numbers = {unit: number for number, unit in enumerate(units)}
    enclosing: dict[int, list[int]] = {}
    waiting: list[tuple[nn.Module, list[int]]] = [(model, [])]
    while waiting:
        module, path = waiting.pop()
        path = [*path, numbers[module]] if module in numbers else path
        for param in module.parameters(recurse=False):
            enclosing[id(param)] = [unit for unit in enclosing.get(id(param), path) if unit in path]
        waiting += [(child, path) for child in module.children()]
    for info in infos:
        info.unit = enclosing[id(info.param)][-1]
