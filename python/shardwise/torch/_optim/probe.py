"""Finds out whether an optimizer treats each element by itself, so that it can run on shards.

A copy of the optimizer takes a few steps on tiny parameters while every operation is watched. It
passes if it uses only pointwise operations, never asks for a shape, and keeps its state in scalars
and in fp32 tensors of the parameter's shape. Its real steps are watched too, in case it changes.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode

from .._compat import TorchDispatchMode, tree_leaves, without_torch_function

_KNOWN_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_ASKS_SHAPE = {
    "shape",
    "size",
    "ndim",
    "dim",
    "ndimension",
    "numel",
    "nelement",
    "stride",
    "__len__",
}
_EXPORTS = {"numpy", "tolist", "__array__", "data_ptr", "__dlpack__"}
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
        if name in _ASKS_SHAPE | _EXPORTS and _has_elements(args):
            self._found.append(name)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watch_operations(optimizer: optim.Optimizer) -> Iterator[list[str]]:
    """Collects the operations in its scope that would give another result on a flat shard."""
    found: list[str] = []
    with contextlib.ExitStack() as modes:
        if type(optimizer) not in _KNOWN_ELEMENTWISE:
            modes.enter_context(_Shapes(found))
            modes.enter_context(_Operations(found))
        yield found


def _tiny_copy(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Copies an optimizer without its hooks, onto parameters and gradients of two elements."""
    memo: dict[int, Any] = {}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in params:
        memo[id(param)] = nn.Parameter(torch.ones(2))
        memo[id(param)].grad = torch.ones(2)
        for key, value in optimizer.state.get(param, {}).items():
            if isinstance(value, Tensor) and value.shape == param.shape and key != "step":
                memo[id(value)] = torch.ones(2)
            elif isinstance(value, Tensor) and value.is_meta:
                memo[id(value)] = torch.zeros(value.shape)
    members = {k: type(v)() if k.endswith("_hooks") else v for k, v in vars(optimizer).items()}
    members.pop("step", None)  # A scheduler has bound it to the original.
    tiny = object.__new__(type(optimizer))
    vars(tiny).update(copy.deepcopy(members, memo))
    for group in tiny.param_groups:
        group.update({key: False for key in ("fused", "capturable") if key in group})
    return tiny


def probe(optimizer: optim.Optimizer) -> set[str] | None:
    """Returns the keys of the state that have a value for each element, or None if it fails."""
    try:
        tiny = _tiny_copy(optimizer)
        with torch.random.fork_rng(devices=[]), watch_operations(optimizer) as found:
            for _ in range(3):
                tiny.step()
    except Exception:
        return None  # It may well insist on matrices.
    keys = set()
    for state in tiny.state.values():
        entries = state if isinstance(state, dict) else {None: state}
        for key, value in entries.items():
            fits = isinstance(value, Tensor) and (value.shape, value.dtype) == ((2,), torch.float32)
            if fits and isinstance(key, str) and "/" not in key:
                keys.add(key)
            elif _has_elements(value):
                return None
    return None if found else keys
