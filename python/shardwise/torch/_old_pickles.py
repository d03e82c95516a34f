"""Lets pickles that earlier versions wrote load, though the names in them have moved.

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
    "_buffer_sync": {"_before_model": _ignore, "_before_part": _ignore},
    "_inputs": {"_mark_inputs": _ignore, "_round_inputs": _ignore, "_unmark_output": _ignore},
    "_masters": {"_after_state_dict": _ignore, "_before_load": _ignore},
    "_optimizer": {"ShardedGradScaler": ShardedGradScaler},
    "_outsiders": {"_before_forward": _ignore},
    "_shard": {"_cast_inputs": _ignore, "_do_nothing": _ignore, "_no_sync": contextlib.nullcontext},
    "_units": {"_before": _ignore, "_after": _ignore},
}


def register() -> None:
    """Puts the old names where `pickle` looks for them."""
    for module, members in _MOVED.items():
        name = f"{__package__}.{module}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
