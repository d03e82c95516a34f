"""Keeps a model from being both sharded and wrapped in DDP or FSDP."""

import functools
from collections.abc import Iterator

from torch import nn

from ...errors import ArgumentError

# They are known by name, since FSDP's module is slow to import.
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel"}


def _wrappers_among(classes: tuple[type, ...]) -> Iterator[str]:
    return (kind.__name__ for kind in classes if kind.__name__ in _WRAPPERS)


def refuse_wrapped(model: nn.Module) -> None:
    for module in model.modules():
        for wrapper in _wrappers_among(type(module).__mro__):
            raise ArgumentError(
                f"the model is wrapped in {wrapper}, whose work shard() does. Pass the plain model."
            )


def _refuse_wrapping(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    for wrapper in _wrappers_among(type(parent).__mro__):
        sharded = [
            m for m in (() if child is None else child.modules()) if vars(m).get("_shardwise")
        ]
        if any(param.requires_grad for module in sharded for param in module.parameters()):
            raise ArgumentError(
                f"the model has been through shard(), which does the work of {wrapper}. Use the "
                "model as it is, without that wrapper."
            )


@functools.cache
def refuse_later_wrapping() -> None:
    """From now on a wrapper raises as it is given a sharded model that can be trained."""
    nn.modules.module.register_module_module_registration_hook(_refuse_wrapping)
