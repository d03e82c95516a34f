"""Finds out whether an optimizer treats each element by itself, so that it can run on shards."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode

from .._compat import TorchDispatchMode, tree_leaves, without_torch_function

ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_SHAPE = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "stride", "__len__"}
_ESCAPES = {"numpy", "tolist", "__array__", "data_ptr", "__dlpack__"}
_COPIES = {"zeros_like", "ones_like", "empty_like", "full_like", "clone", "detach", "alias", "copy"}
_COPIES |= {"_to_copy", "zero", "fill"}


def _has_elements(values: object) -> bool:
    return any(isinstance(each, Tensor) and each.ndim > 0 for each in tree_leaves(values))


def _is_pointwise(func: Any) -> bool:
    name = func.overloadpacket.__name__
    if torch.Tag.pointwise in func.tags or name.rstrip("_") in _COPIES:
        return True
    if not name.startswith("_foreach_") and not name.endswith("_"):
        return False
    plain = name.removeprefix("_foreach_").rstrip("_")
    packet = getattr(torch.ops.aten, plain, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_pointwise = any(torch.Tag.pointwise in each.tags for each in overloads)
    return plain in _COPIES or (is_pointwise and plain not in ("max", "min"))


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with without_torch_function():
            if _has_elements((args, result)) and not _is_pointwise(func):
                self._found.append(str(func))
        return result


class _Shapes(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _SHAPE | _ESCAPES and _has_elements(args):
            self._found.append(name)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching(is_needed: bool) -> Iterator[list[str]]:
    """Collects what is done in it that a flat shard would not give the same result for."""
    found: list[str] = []
    with contextlib.ExitStack() as modes:
        if is_needed:
            modes.enter_context(_Shapes(found))
            modes.enter_context(_Operations(found))
        yield found


@dataclass
class Verdict:
    is_elementwise: bool = False
    # The keys of its state that have a value for each element.
    keys: set[str] = field(default_factory=set)


def probe(optimizer: optim.Optimizer) -> Verdict:
    """Takes a few steps with a copy of the optimizer, on tiny parameters."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    memo: dict[int, Any] = {id(param): nn.Parameter(torch.ones(2)) for param in params}
    for param, state in optimizer.state.items():
        for key, value in state.items() if isinstance(param, Tensor) else ():
            if isinstance(value, Tensor) and value.shape == param.shape and key != "step":
                memo[id(value)] = torch.ones(2)
            elif isinstance(value, Tensor) and value.is_meta:
                memo[id(value)] = torch.zeros(value.shape)
    tiny = [memo[id(param)] for param in params]
    members = {
        k: type(v)() if k.endswith("_hooks") else v
        for k, v in vars(optimizer).items()
        if k != "step"
    }
    twin = object.__new__(type(optimizer))
    is_known = type(optimizer) in ELEMENTWISE
    try:
        vars(twin).update(copy.deepcopy(members, memo))
        for group in twin.param_groups:
            group.update({key: False for key in ("fused", "capturable") if key in group})
        for param in tiny:
            param.grad = torch.ones(2)
        with (
            torch.random.fork_rng(devices=[]),
            watching(not is_known) as found,
        ):
            for _ in range(3):
                twin.step()
    except Exception:
        return Verdict()  # It may well insist on matrices.

    verdict = Verdict(not found)
    for state in twin.state.values():
        for key, value in state.items() if isinstance(state, dict) else [(None, state)]:
            if (
                isinstance(value, Tensor)
                and value.shape == (2,)
                and value.dtype == torch.float32
                and isinstance(key, str)
                and "/" not in key
            ):
                verdict.keys.add(key)
            elif _has_elements(value):
                verdict.is_elementwise = False
    return verdict
