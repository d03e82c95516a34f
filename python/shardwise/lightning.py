"""A Lightning strategy. Importing this module registers its names."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, Unpack

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.strategies.launchers import multiprocessing as launching
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from . import _core
from ._spawn import spawn
from .errors import OrderError
from .torch import (
    Options,
    ShardedGradScaler,
    ShardedOptimizer,
    full_state_dict,
    load_full_state_dict,
    shard,
    unshard,
)
from .torch._compat import parameter_table, set_parameter_table
from .torch._options import check_options, stage_of
from .torch._sharding import Sharding

__all__ = ["ShardwiseStrategy"]


def _clip_in_the_update(optimizer: Optimizer, clip_val: float) -> None:
    assert isinstance(optimizer, ShardedOptimizer)
    optimizer.clip_grad_norm_(clip_val)


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def _is_on_meta(module: nn.Module) -> bool:
    return any(param.is_meta for param in module.parameters())


def _checkpointers(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


class _Launcher(launching._MultiProcessingLauncher):
    """Starts the ranks with `shardwise.spawn`.

    Lightning's own launcher hangs on a result that does not fit a pipe, and fails in a notebook.
    """

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self,
        function: Callable[..., Any],
        *args: Any,
        trainer: pl.Trainer | None = None,
        **kwargs: Any,
    ) -> Any:
        strategy: Any = self._strategy
        is_fit = trainer is not None and trainer.state.fn == TrainerFn.FITTING
        if is_fit and self._already_fit:
            raise RuntimeError(
                "a spawned Trainer can fit only once, since its progress stays in the workers. "
                "Make another, and pass it a ckpt_path."
            )
        cluster, machines = strategy.cluster_environment, strategy.num_nodes
        output = spawn(
            self._work,
            strategy.num_processes,
            (trainer, (function, args, kwargs), launching._GlobalStateSnapshot.capture()),
            start_method="fork" if self._start_method == "fork" else "spawn",
            machines=machines,
            machine=cluster.node_rank(),
            master=f"{cluster.main_address}:{cluster.main_port}" if machines > 1 else None,
        )
        if trainer is None:
            return output
        self._already_fit |= is_fit
        if output.weights_path is not None and _is_on_meta(trainer.lightning_module):
            trainer.lightning_module.to_empty(device="cpu")
        self._recover_results_in_main_process(output, trainer)
        for callback, state in zip(_checkpointers(trainer), output.extra["states"], strict=False):
            callback.dirpath = state["dirpath"]
            callback.load_state_dict(state)
        return output.trainer_results

    def _work(self, rank: int, trainer: pl.Trainer | None, call: Any, states: Any) -> Any:
        strategy: Any = self._strategy
        local_rank = rank % strategy.num_processes
        results: queue.Queue[Any] = queue.Queue()
        function, args, kwargs = call
        self._wrapping_function(local_rank, trainer, function, args, kwargs, results, states)
        return results.get() if local_rank == 0 else None

    def get_extra_results(self, trainer: pl.Trainer) -> dict[str, Any]:
        states = [callback.state_dict() for callback in _checkpointers(trainer)]
        return {**super().get_extra_results(trainer), "states": states}


class ShardwiseStrategy(DDPStrategy):
    """Trains a LightningModule with `shardwise.torch.shard`.

    Checkpoints are Lightning's ordinary files. Between the Trainer's calls the module is plain and
    whole, and so it is in `predict`, where ranks have different numbers of batches.

    Args:
        stage: The ZeRO stage, as for `shard`.
        max_grad_norm: Each step clips the norm of an optimizer's gradients to this.
        start_method: "popen" runs the script again for each rank, and the others use `spawn`.
        process_group_backend: The backend of torch.distributed, for Lightning's own collectives.
        timeout: How long a collective waits for the other ranks.
        **options: The other options of `shard`.
    """

    strategy_name = "shardwise"

    def __init__(
        self,
        stage: int | None = None,
        *,
        max_grad_norm: float | None = None,
        start_method: Literal["popen", "spawn", "fork"] = "popen",
        process_group_backend: str = "shardwise",
        timeout: timedelta = timedelta(minutes=30),
        **options: Unpack[Options],
    ) -> None:
        check_options(options, max_grad_norm)
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self.stage = stage_of(stage, options)
        self._max_grad_norm = max_grad_norm
        self._options = options
        self._was_on_meta = False
        self._has_failed = False

    @property
    def _sharding(self) -> Sharding | None:
        module = self.lightning_module
        return None if module is None else vars(module).get("_shardwise")

    def _configure_launcher(self) -> None:
        if self._start_method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = _Launcher(self, self._start_method)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        assert self.lightning_module is not None
        return self._was_on_meta or _is_on_meta(self.lightning_module)

    def setup(self, trainer: pl.Trainer) -> None:
        module = self.lightning_module
        assert self.accelerator is not None and module is not None
        if self._sharding is not None:
            raise OrderError(
                "the module is still sharded, as after a failure at stage 3. Make another, and "
                "resume from a checkpoint."
            )
        self.accelerator.setup(trainer)
        is_fit = trainer.state.fn == TrainerFn.FITTING
        self._was_on_meta, self._has_failed = _is_on_meta(module), False
        if is_fit and self._layer_sync:
            self.model = self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)

        options: Options = {"compute_device": self.root_device, **self._options}
        if is_fit:
            self.setup_optimizers(trainer)
            plain = [_unwrapped(optimizer) for optimizer in self.optimizers]
            _, sharded = shard(module, plain, self.stage, self._max_grad_norm, **options)
            self.optimizers = list(sharded)
            self._adapt(self.precision_plugin)
        elif self._was_on_meta or (self.stage == 3 and trainer.state.fn != TrainerFn.PREDICTING):
            for_training = ("weighted", "strict", "reduce_fp16", "reduce_dtype", "grad_order")
            kept: Any = {key: value for key, value in options.items() if key not in for_training}
            shard(module, None, self.stage, **kept)
            if trainer.state.fn == TrainerFn.PREDICTING:
                unshard(module)
        self.model_to_device()
        if self._sharding is None:
            _sync_module_states(module)
        self.setup_precision_plugin()

    @staticmethod
    def _adapt(plugin: Precision) -> None:
        """Makes a precision plug-in clip and unscale inside the update.

        It is changed in place, since the Trainer replaces any plug-in that is not Lightning's own.
        """
        if type(plugin).clip_grad_by_norm is Precision.clip_grad_by_norm:
            vars(plugin)["clip_grad_by_norm"] = _clip_in_the_update
        if isinstance(plugin, MixedPrecision) and type(plugin.scaler) is torch.amp.GradScaler:
            plugin.scaler.__class__ = ShardedGradScaler

    def model_to_device(self) -> None:
        """Moves all that the engines do not hold, such as metrics, to the device."""
        module = self.lightning_module
        assert module is not None
        sharded = module.modules() if self._sharding else ()
        hidden = {each: parameter_table(each) for each in sharded}
        try:
            for each in hidden:
                set_parameter_table(each, {})
            module.to(self.root_device)
        finally:
            for each, parameters in hidden.items():
                set_parameter_table(each, parameters)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduces as DDP's strategy does, but does not round a mean of integers down."""
        is_mean = str(reduce_op).lower().endswith(("mean", "avg"))
        if is_mean and isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
            tensor = tensor if tensor.is_complex() else tensor.float()
        return super().reduce(tensor, group, reduce_op)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Loads the states without moving them to the device, since the engines place them."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._sharding is not None:
            self._sharding.buffer_sync.before_forward(trains=True)
        return super().training_step(*self._cast(args), **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().validation_step(*self._cast(args), **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().test_step(*self._cast(args), **kwargs)

    def on_validation_start(self) -> None:
        if self._sharding is not None:
            self._sharding.buffer_sync.before_forward(trains=False)

    def _cast(self, args: Any) -> Any:
        return self._sharding.cast(args) if self._sharding else args

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with vars(self.lightning_module).get("no_sync", contextlib.nullcontext)():
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._sharding is None:
            return super().lightning_module_state_dict()
        # Hooks that edit a checkpoint run on all ranks, so the others get its keys too.
        sharding = self._sharding
        whole, own = full_state_dict(sharding.model), sharding.model.state_dict(keep_vars=True)
        for key, value in own.items():
            if isinstance(value, nn.Parameter) and sharding.units:
                own[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return whole or own

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._sharding is None:
            super().load_model_state_dict(checkpoint, strict)
        else:
            load_full_state_dict(self._sharding.model, checkpoint["state_dict"], strict)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True

    def teardown(self) -> None:
        if self._sharding is not None and self._has_failed:
            if self._sharding.stage < 3:  # The other ranks may not come to a collective.
                self._sharding.abandon()
            return
        if self._sharding is not None:
            unshard(self._sharding.model)
        self._was_on_meta = False
        super().teardown()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        presets = {f"_{name}": (name, text) for name, text in _core.presets().items()}
        for middle, (preset, text) in {"": (None, "ZeRO stage 2"), **presets}.items():
            for end, start_method in ("", "popen"), ("_spawn", "spawn"), ("_fork", "fork"):
                strategy_registry.register(
                    f"shardwise{middle}{end}",
                    cls,
                    description=f"Shardwise: {text}",
                    override=True,
                    preset=preset,
                    start_method=start_method,
                )


ShardwiseStrategy.register_strategies(StrategyRegistry)
