"""The strategies of `shardwise.lightning`, for programs that import ``pytorch_lightning``.

Importing this module registers their names there.
"""

import pytorch_lightning as pl
from lightning_fabric.strategies import STRATEGY_REGISTRY, ddp
from pytorch_lightning.strategies.launchers import multiprocessing as launching

from ._lightning import fabric, launcher, trainer

__all__ = ["FabricStrategy", "ShardwiseStrategy"]


class _Launcher(launcher.Launcher, launching._MultiProcessingLauncher):
    snapshot_class = launching._GlobalStateSnapshot


class ShardwiseStrategy(trainer.TrainerStrategy, pl.strategies.DDPStrategy):
    """The strategy that shards under ``pytorch_lightning.Trainer``.

    It works as `shardwise.lightning.ShardwiseStrategy` does.
    """

    _package, _launcher_class = pl, _Launcher


class FabricStrategy(fabric.FabricStrategy, ddp.DDPStrategy):
    """The strategy that shards under ``lightning_fabric.Fabric``.

    It works as `shardwise.lightning.FabricStrategy` does.
    """


ShardwiseStrategy.register_strategies(pl.strategies.StrategyRegistry)
FabricStrategy.register_strategies(STRATEGY_REGISTRY)
