"""The strategies for the package `lightning`. Importing this module registers their names."""

import lightning.pytorch as pl
from lightning.fabric.strategies import STRATEGY_REGISTRY, ddp
from lightning.pytorch.strategies.launchers import multiprocessing as launching

from . import fabric, launcher, trainer


class _Launcher(launcher.Launcher, launching._MultiProcessingLauncher):
    snapshot_class = launching._GlobalStateSnapshot


class ShardwiseStrategy(trainer.TrainerStrategy, pl.strategies.DDPStrategy):
    """The strategy for `lightning.pytorch.Trainer`."""

    _package, _launcher_class = pl, _Launcher


class FabricStrategy(fabric.FabricStrategy, ddp.DDPStrategy):
    """The strategy for `lightning.fabric.Fabric`."""


ShardwiseStrategy.register_strategies(pl.strategies.StrategyRegistry)
FabricStrategy.register_strategies(STRATEGY_REGISTRY)
