"""Lets pickles that released versions wrote load, though the names in them have moved.

A pickle names each class and function by its module. The pickle of a sharded model names our hooks,
which do nothing in the copy because the copy is not sharded. So when a hook or a class that can be
pickled is moved or renamed, its old name goes here.
"""

import contextlib
import sys
import types

from ._optim.optimizer import ShardedGradScaler


def _ignore(*_: object) -> None:
    pass


_MOVED: dict[str, dict[str, object]] = {
    "_optimizer": {"ShardedGradScaler": ShardedGradScaler},
    "_shard": {"_cast_inputs": _ignore, "_do_nothing": _ignore, "_no_sync": contextlib.nullcontext},
    "_units": {"_before": _ignore, "_after": _ignore},
}


def register() -> None:
    """Puts the old names where `pickle` looks for them."""
    for module, members in _MOVED.items():
        name = f"{__package__}.{module}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
