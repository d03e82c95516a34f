"""Stage 3: chooses the modules that are units, and gives each parameter to one of them."""

from collections.abc import Callable, Iterator, Sequence

from torch import nn

from ...errors import ArgumentError
from .params import ParamInfo

UnitPolicy = Callable[[nn.Module], bool] | Sequence[type[nn.Module] | nn.Module] | type[nn.Module]


def has_forward(module: nn.Module) -> bool:
    """Whether a module can be called, which a container such as `ModuleList` cannot."""
    return type(module).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _by_size(module: nn.Module, smallest: int, largest: float) -> Iterator[nn.Module]:
    """Yields the outermost modules within these sizes, and larger ones that cannot be divided."""
    for child in module.children():
        size = _size(child)
        if size == 0 or size < smallest:
            continue
        inner = list(_by_size(child, smallest, largest))
        if not has_forward(child) or (inner and size > largest):
            yield from inner
        else:
            yield child


def choose_units(model: nn.Module, policy: UnitPolicy | None, smallest: int) -> list[nn.Module]:
    """Returns the units' modules. The model comes first, and has what no other unit does."""
    if policy is None:
        chosen = set(_by_size(model, smallest, _size(model) / 3))
    elif isinstance(policy, type | Sequence | nn.ModuleList):
        wanted = [policy] if isinstance(policy, type) else list(policy)
        kinds = tuple(each for each in wanted if isinstance(each, type))
        chosen = {m for m in model.modules() if isinstance(m, kinds) or any(m is w for w in wanted)}
        if any(not isinstance(each, type) and each not in chosen for each in wanted):
            raise ArgumentError("units has something that is not a class or a module of the model")
    else:
        chosen = {module for module in model.modules() if policy(module)}
    return [m for m in model.modules() if m is model or (m in chosen and has_forward(m))]


def assign_units(units: list[nn.Module], infos: list[ParamInfo]) -> None:
    """Gives each parameter to the innermost unit that encloses all the modules that have it."""
    numbers = {unit: number for number, unit in enumerate(units)}
    # By each parameter's `id`: the units that enclose all of its modules so far, outermost first.
    enclosing: dict[int, list[int]] = {}
    waiting: list[tuple[nn.Module, list[int]]] = [(units[0], [])]
    while waiting:
        module, path = waiting.pop()
        path = [*path, numbers[module]] if module in numbers else path
        for param in module.parameters(recurse=False):
            enclosing[id(param)] = [unit for unit in enclosing.get(id(param), path) if unit in path]
        waiting += [(child, path) for child in module.children()]
    for info in infos:
        info.unit = enclosing[id(info.param)][-1]
