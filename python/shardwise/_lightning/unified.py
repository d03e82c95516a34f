"""The strategies for the package `lightning`. Importing this module registers their names."""

import lightning.pytorch as pl
from lightning.fabric.strategies import STRATEGY_REGISTRY, ddp
from lightning.pytorch.strategies.launchers import multiprocessing as launching

from . import fabric, launcher, trainer


class _Launcher(launcher.Launcher, launching._MultiProcessingLauncher):
    snapshot_class = launching._GlobalStateSnapshot


class ShardwiseStrategy(trainer.TrainerStrategy, pl.strategies.DDPStrategy):
    """The strategy that shards a LightningModule under ``lightning.pytorch.Trainer``.

    It takes the place of ``DDPStrategy``. Clipping, accumulation, precision, schedulers and manual
    optimization are set as usual. The module is sharded during ``fit``, and at stage 3 also during
    ``validate`` and ``test``. Between those calls and in ``predict`` it is plain and whole on every
    rank.

    Example:
        >>> strategy = shardwise.lightning.ShardwiseStrategy(stage=3, units=Block)
        >>> trainer = lightning.Trainer(strategy=strategy, devices=2)
    """

    _package, _launcher_class = pl, _Launcher


class FabricStrategy(fabric.FabricStrategy, ddp.DDPStrategy):
    """The strategy with which ``lightning.fabric.Fabric.setup`` shards a model and its optimizers.

    An optimizer must train only one module. At stage 3, ``fabric.init_module(empty_init=True)``
    builds a module on the meta device. Give that module to ``setup_module``, and make its optimizer
    afterwards.

    Example:
        >>> fabric = lightning.Fabric(strategy=shardwise.lightning.FabricStrategy(stage=3))
        >>> fabric.launch()
        >>> model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    """


ShardwiseStrategy.register_strategies(pl.strategies.StrategyRegistry)
FabricStrategy.register_strategies(STRATEGY_REGISTRY)
