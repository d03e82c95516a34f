"""The strategy for Lightning's Trainer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import OrderError
from ..torch import (
    Options,
    ShardedOptimizer,
    full_state_dict,
    load,
    load_full_state_dict,
    save,
    shard,
    unshard,
)
from ..torch._compat import parameter_table, set_parameter_table
from ..torch._frameworks import for_inference, is_on_meta, unscale_in_update
from ..torch._sharding import Sharding
from .common import Settings, pack, unpack

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

# In a checkpoint that has been read from a folder, the key of that folder.
_FOLDER = "shardwise_folder"


def _clip_in_the_update(optimizer: Optimizer, clip_val: float) -> None:
    assert isinstance(optimizer, ShardedOptimizer)
    optimizer.clip_grad_norm_(clip_val)


class TrainerStrategy(Settings, _Base):
    """Trains a LightningModule with `shardwise.torch.shard`.

    The module is plain and whole between the Trainer's calls. It is whole in `predict` too, because
    there the ranks have different numbers of batches.
    """

    strategy_name = "shardwise"
    # A subclass sets these to `lightning.pytorch` or `pytorch_lightning`, and its `Launcher`.
    _package: Any
    _launcher_class: Any
    _was_on_meta = False
    _has_failed = False
    # A sharded checkpoint whose weights are to be loaded once the module is sharded.
    _waiting_weights: tuple[str, bool] | None = None

    @property
    def _sharding(self) -> Sharding | None:
        module = self.lightning_module
        return None if module is None else vars(module).get("_shardwise")

    def _configure_launcher(self) -> None:
        if self._start_method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = self._launcher_class(self, self._start_method)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        assert self.lightning_module is not None
        return self._was_on_meta or is_on_meta(self.lightning_module)

    def setup(self, trainer: "Trainer") -> None:
        module = self.lightning_module
        assert self.accelerator is not None and module is not None
        if self._sharding is not None:
            raise OrderError(
                "the module is still sharded, as after a failure at stage 3. Make another, and "
                "resume from a checkpoint."
            )
        self.accelerator.setup(trainer)
        is_fit, is_predict = trainer.state.fn == "fit", trainer.state.fn == "predict"
        self._was_on_meta, self._has_failed = is_on_meta(module), False
        if is_fit and self._layer_sync:
            self.model = self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)

        options: Options = {"compute_device": self.root_device, **self._options}
        if is_fit:
            self.setup_optimizers(trainer)
            _, sharded = shard(module, self.optimizers, self.stage, self._max_grad_norm, **options)
            self.optimizers = list(sharded)
            self._adapt(self.precision_plugin)
        elif self._was_on_meta or self._waiting_weights or (self.stage == 3 and not is_predict):
            shard(module, None, self.stage, **for_inference(options))
        self._load_waiting_weights()
        if is_predict and self._sharding is not None:
            unshard(module)
        self.model_to_device()
        if self._sharding is None:
            self._package.overrides.distributed._sync_module_states(module)
        self.setup_precision_plugin()

    def setup_optimizers(self, trainer: "Trainer") -> None:
        super().setup_optimizers(trainer)
        wrapper = self._package.core.optimizer.LightningOptimizer
        self.optimizers = [o.optimizer if isinstance(o, wrapper) else o for o in self.optimizers]

    def _adapt(self, plugin: Any) -> None:
        """Makes a precision plug-in clip and unscale inside the update.

        It is changed in place, since the Trainer replaces any plug-in that is not Lightning's own.
        """
        if type(plugin).clip_grad_by_norm is self._package.plugins.Precision.clip_grad_by_norm:
            vars(plugin)["clip_grad_by_norm"] = _clip_in_the_update
        unscale_in_update(getattr(plugin, "scaler", None))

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
        if self._saves_shards:
            return {}
        # Hooks that edit a checkpoint run on all ranks, so the others get its keys too.
        sharding = self._sharding
        whole, own = full_state_dict(sharding.model), sharding.model.state_dict(keep_vars=True)
        for key, value in own.items():
            if isinstance(value, nn.Parameter) and sharding.units:
                own[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return whole or own

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        is_in_shards = self._saves_shards and self._sharding is not None
        return {} if is_in_shards else super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self._saves_shards or self._sharding is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        extra = pack(checkpoint) if self.is_global_zero else None
        save(self.broadcast(filepath), self._sharding.model, extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if not os.path.isdir(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        return {**unpack(checkpoint_path, weights_only), _FOLDER: os.fspath(checkpoint_path)}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _FOLDER in checkpoint:
            self._waiting_weights = checkpoint[_FOLDER], strict
            self._load_waiting_weights()
        elif self._sharding is None:
            super().load_model_state_dict(checkpoint, strict)
        else:
            load_full_state_dict(self._sharding.model, checkpoint["state_dict"], strict)

    def _load_waiting_weights(self) -> None:
        if self._waiting_weights and self._sharding is not None:
            (folder, strict), self._waiting_weights = self._waiting_weights, None
            load(folder, self._sharding.model, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Loads the states without moving them to the device, since the engines place them."""
        if _FOLDER in checkpoint:
            module = self.lightning_module
            assert module is not None
            load(checkpoint[_FOLDER], module, self.optimizers, strict=module.strict_loading)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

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
