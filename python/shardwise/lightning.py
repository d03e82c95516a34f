"""Strategies that shard under Lightning's Trainer and under Fabric.

Importing this module registers the names "shardwise" and "shardwise_PRESET", such as
"shardwise_zero3", each also with "_spawn" or "_fork" at its end. Pass a name as ``strategy``, or an
instance of a class below to set options. `docs/lightning.md` is the guide to this module.

The names work under the packages ``lightning`` and ``pytorch_lightning``. The classes are for the
former if it is installed, and `shardwise.pytorch_lightning` has those for the latter.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("lightning") or not find_spec("pytorch_lightning"):
    from ._lightning.unified import FabricStrategy, ShardwiseStrategy
else:
    from .pytorch_lightning import FabricStrategy, ShardwiseStrategy

if find_spec("pytorch_lightning"):
    from . import pytorch_lightning  # noqa: F401

__all__ = ["FabricStrategy", "ShardwiseStrategy"]
