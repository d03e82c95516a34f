"""Gives the tensors of a Transformers model on the meta device the values of its constructor.

Such a model has one function that initializes any of its modules, and that may also set tensors
further down. A rehearsal on the meta device shows which, so that only those need memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._shard.meta import Initializer, tensors_of
from .._state_dicts import stand_ins, without_values
from . import adapters, compat


class _Watcher(TorchFunctionMode):
    """Notes the `id` of every tensor that a function is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, _compat.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _touched_by(function: Callable[[], None], module: nn.Module) -> set[int]:
    """Returns the `id` of each tensor of `module` that `function` uses. It changes none."""
    doubles = {id(tensor): without_values(tensor) for tensor in tensors_of(module)}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with stand_ins(module, lambda tensor: doubles[id(tensor)]), _Watcher() as watcher:
            try:
                function()
            except (RuntimeError, NotImplementedError):  # It needs values, so assume the most.
                return set(doubles)
    return {key for key, double in doubles.items() if id(double) in watcher.seen}


def _run_on(function: Callable[[], None], module: nn.Module, targets: list[Tensor]) -> None:
    """Runs `function` while all of the module's tensors but the `targets` are out of its reach."""
    for tensor in targets:
        compat.forget_loading(tensor)
    ids = set(map(id, targets))
    with stand_ins(module, lambda tensor: tensor if id(tensor) in ids else without_values(tensor)):
        function()


def _limited(
    function: Callable[[], None], module: nn.Module, own: list[Tensor], unset: set[int]
) -> Initializer | None:
    candidates = [tensor for tensor in tensors_of(module) if id(tensor) in unset]
    if not candidates:
        return None
    reached = _touched_by(function, module).union(map(id, own))
    targets = [tensor for tensor in candidates if id(tensor) in reached]
    run = functools.partial(_run_on, function, module, targets)
    return Initializer(module=module, run=run, targets=targets) if targets else None


def _walk(
    module: nn.Module, owner: nn.Module | None, configs: dict[str, Any], unset: set[int]
) -> Iterator[tuple[nn.Module, Initializer | None]]:
    """`owner` is the innermost Transformers model around `module`, and `configs` are PEFT's."""
    owner = module if compat.is_transformers_model(module) else owner
    configs = module.peft_config if compat.is_peft_model(module) else configs  # type: ignore[assignment]
    configs = vars(module).get("peft_config", configs)
    if compat.is_peft_model(module) and hasattr(module, "prompt_encoder"):
        if any(
            id(tensor) in unset for tensor in tensors_of(module.get_submodule("prompt_encoder"))
        ):
            raise adapters.refuse_on_meta("prompt encoder")
    parts = list(adapters.parts_of(module)) if compat.is_adapted_layer(module) else []
    yield from ((part, None) for part in parts)
    for child in module.children():
        if child not in parts:
            yield from _walk(child, owner, configs, unset)
    if parts:
        own = [tensor for part in parts for tensor in tensors_of(part) if id(tensor) in unset]
        function = adapters.initializer(module, configs) if own else None
        yield module, function and _limited(function, module, own, set(map(id, own)))
    elif owner is not None:
        function = functools.partial(compat.initialize, owner, module)
        yield module, _limited(function, module, tensors_of(module, recurse=False), unset)


def _tied_slots(model: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Returns each table of parameters, and each key in it, that Transformers ties to another."""
    slots = []
    for owner in filter(compat.is_transformers_model, model.modules()):
        modules = dict(owner.named_modules(remove_duplicate=False))
        for name, source in compat.tied_names(owner).items():
            path, _, key = name.rpartition(".")
            shared = getattr(
                modules.get(source.rpartition(".")[0]), source.rpartition(".")[2], None
            )
            inside = modules[path].modules() if path in modules and shared is not None else ()
            slots += [
                (t, key) for t in map(_compat.parameter_table, inside) if t.get(key) is shared
            ]
    return slots


@contextlib.contextmanager
def _untied(slots: list[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """A scope as in a constructor, which ties last: only a tied weight's source is initialized."""
    shared = [table[key] for table, key in slots]
    try:
        for (table, key), tensor in zip(slots, shared, strict=True):
            table[key] = without_values(tensor)
        yield
    finally:
        for (table, key), tensor in zip(slots, shared, strict=True):
            table[key] = tensor


def initializers(model: nn.Module, unset: set[int]) -> dict[nn.Module, Initializer | None]:
    """Returns what sets the `unset` tensors, by `id`, for Transformers' and PEFT's modules."""
    slots = _tied_slots(model)
    with _untied(slots):
        found = dict(_walk(model, None, {}, unset))
    for each in filter(None, found.values()):
        each.run = _untied(slots)(each.run)
    return found
