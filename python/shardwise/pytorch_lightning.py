"""The strategies for the package `pytorch_lightning`. Importing this module registers them."""

import pytorch_lightning as pl
from lightning_fabric.strategies import STRATEGY_REGISTRY, ddp
from pytorch_lightning.strategies.launchers import multiprocessing as launching

from ._lightning import fabric, launcher, trainer

__all__ = ["FabricStrategy", "ShardwiseStrategy"]


class _Launcher(launcher.Launcher, launching._MultiProcessingLauncher):
    snapshot_class = launching._GlobalStateSnapshot


class ShardwiseStrategy(trainer.TrainerStrategy, pl.strategies.DDPStrategy):
    """The strategy for `pytorch_lightning.Trainer`."""

    _package, _launcher_class = pl, _Launcher


class FabricStrategy(fabric.FabricStrategy, ddp.DDPStrategy):
    """The strategy for `lightning_fabric.Fabric`."""


ShardwiseStrategy.register_strategies(pl.strategies.StrategyRegistry)
FabricStrategy.register_strategies(STRATEGY_REGISTRY)
