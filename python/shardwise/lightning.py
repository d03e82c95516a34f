"""Lightning's strategies. Importing this module registers their names, for Trainer and Fabric.

That holds under `lightning` and under `pytorch_lightning`. The classes are for the former, if it is
installed, and `shardwise.pytorch_lightning` has those for the latter.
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
