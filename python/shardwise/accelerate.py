"""An `Accelerator` for Hugging Face Accelerate that shards models and their optimizers.

`docs/accelerate.md` is the guide to this module.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.optim import Optimizer

from .errors import ArgumentError
from .torch import Options, ShardedOptimizer, _compat, load, save
from .torch._frameworks import (
    find_sharding,
    is_on_meta,
    optimizer_of,
    shard_in_place,
    unscale_in_update,
)
from .torch._huggingface.compat import PreparedObjects
from .torch._optim import late
from .torch._options import check_options, stage_of

__all__ = ["Accelerator"]

# Accelerate's keyword of that name stands for autocast. `compute_dtype` turns ours on.
_OUR_OPTIONS = Options.__optional_keys__ - {"mixed_precision"}
_RIVALS = ("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins", "megatron_lm_plugin")


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _ids_in(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def _trained_together(
    models: list[nn.Module], optimizers: list[Optimizer]
) -> list[list[nn.Module]]:
    """Groups the models that share a parameter or an optimizer."""
    groups = [[model] for model in models]
    for ids in (*map(_ids_in, models), *map(late.ids_in, optimizers)):
        joined = [group for group in groups if any(ids & _ids_in(model) for model in group)]
        for group in joined[1:]:
            joined[0] += group
            groups.remove(group)
    return groups


def _last_optimizer_file(folder: str | Path, count: int) -> Path:
    """Returns the file of the last of so many optimizers, which only Accelerate's own class writes.

    We remove it as we save. So if it is there, any sharded checkpoint beside it is an older one.
    """
    return Path(folder, "optimizer.bin" if count == 1 else f"optimizer_{count - 1}.bin")


def _refuse_rival(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} conflicts with Shardwise, which shards the model itself: remove it"
    )


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's ``Accelerator``, which shards with `shardwise.torch.shard` in place of DDP.

    Every rank must make one. The training loop stays as it is. From stage 2 on, ``accumulate``
    reduces the gradients after each batch, since a rank would otherwise hold whole gradients. If
    you pass a ``gradient_accumulation_plugin``, its ``sync_each_batch`` decides.

    Example:
        >>> accelerator = shardwise.accelerate.Accelerator(stage=3)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> for x, y in loader:
        ...     accelerator.backward(loss_fn(model(x), y))
        ...     optimizer.step()
        ...     optimizer.zero_grad()

    Args:
        *args: The positional arguments of Accelerate's class.
        stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
            too. The default is the stage of the option ``preset``, or else 2.
        max_grad_norm: Each step clips the norm of an optimizer's gradients to this limit. By
            default nothing is clipped.
        **kwargs: The keywords of Accelerate's class, and the keyword options of
            `shardwise.torch.shard`. ``mixed_precision`` is Accelerate's, and stands for autocast.
            For 16-bit weights pass ``compute_dtype`` too.

    Raises:
        shardwise.ArgumentError: An option is invalid, or there are settings for FSDP, DeepSpeed,
            Megatron or tensor parallelism.
    """

    def __init__(
        self,
        *args: Any,
        stage: int | None = None,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        options: Any = {name: kwargs.pop(name) for name in _OUR_OPTIONS & kwargs.keys()}
        for name in _RIVALS:
            if kwargs.get(name) is not None:
                raise _refuse_rival(name)
        if not torch.accelerator.is_available():  # Or each rank would take itself for the only one.
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)
        has_plugin = kwargs.get("gradient_accumulation_plugin") is not None
        self._start_sharding(stage, max_grad_norm, options, keeps_sync_setting=has_plugin)

    def _start_sharding(
        self,
        stage: int | None,
        max_grad_norm: float | None,
        options: Options,
        *,
        keeps_sync_setting: bool,
    ) -> None:
        check_options(options, max_grad_norm)
        self._check_setup()
        self._stage, self._max_grad_norm = stage_of(stage, options), max_grad_norm
        self._options: Options = {"compute_device": self.device, **options}
        if self.ddp_handler and not self.ddp_handler.broadcast_buffers:
            self._options.setdefault("broadcast_buffers", False)
        # A module for each set of models that are trained together. It owns their sharding.
        self._teams: list[nn.ModuleList] = []
        if self._stage >= 2 and not keeps_sync_setting:  # Under no_sync gradients would be whole.
            self.gradient_state.plugin_kwargs["sync_each_batch"] = True
        unscale_in_update(self.scaler)

    def _check_setup(self) -> None:
        kind = self.distributed_type
        if kind in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise _refuse_rival(f"the setting for {kind.value.lower()}")
        if self.parallelism_config and self.parallelism_config.non_data_parallel_size > 1:
            raise _refuse_rival("parallelism_config")
        launched = int(os.environ.get("WORLD_SIZE", "1"))
        if launched > 1 and self.num_processes == 1:
            raise ArgumentError(
                f"the launcher has started {launched} ranks, but Accelerate takes each for the "
                "only one, so all would train on the same data. Without a GPU, set use_cpu=True in "
                "the training arguments, or cpu=True in the Accelerator."
            )

    # Preparing.

    def _root_of(self, model: nn.Module) -> nn.Module | None:
        """Returns the sharded module that has the model: that is itself, or else its team."""
        model = _compat.uncompiled_module(model)
        if find_sharding(model):
            return model
        return next((team for team in self._teams if any(each is model for each in team)), None)

    def _shard(self, models: Iterable[nn.Module], given: Iterable[Optimizer] = ()) -> None:
        """Shards those of the models that need it, each with its given or prepared optimizers."""
        prepared = PreparedObjects(self).optimizers
        optimizers = list(dict.fromkeys(map(_unwrapped, [*prepared, *given])))
        wanted = [_compat.uncompiled_module(each) for each in models if self._needs_sharding(each)]
        for group in _trained_together(list(dict.fromkeys(wanted)), optimizers):
            root = group[0] if len(group) == 1 else nn.ModuleList(group)
            ids = _ids_in(root)
            own = [each for each in optimizers if ids & late.ids_in(each)]
            shard_in_place(root, own, self._stage, self._max_grad_norm, self._options)
            if len(group) > 1:
                self._teams.append(root)  # type: ignore[arg-type]
                for model in group:
                    vars(model)["no_sync"] = root.no_sync
            for each in prepared:  # It has kept the plain optimizer's `step`.
                each.__setstate__(each.__getstate__())

    def _needs_sharding(self, model: nn.Module) -> bool:
        params = list(model.parameters())
        if not params or self._root_of(model) is not None:
            return False
        return self._stage == 3 or any(param.requires_grad or param.is_meta for param in params)

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """Prepares objects as Accelerate does, and shards the models. Every rank must call it.

        Each optimizer becomes a `shardwise.torch.ShardedOptimizer` in place. A model and its
        optimizer may come in separate calls, but a rank then holds its shards twice for a moment.
        A frozen model is sharded at stage 3, and is otherwise left whole.

        Args:
            *args: Models, optimizers, data loaders and schedulers. Models that share an optimizer
                must come in one call.
            device_placement: For each object, whether Accelerate moves it to the device. By default
                the accelerator's setting decides. A sharded model is always on its device.

        Returns:
            The prepared objects, in the same order.
        """
        models = [each for each in args if isinstance(each, nn.Module)]
        self._shard(models, [each for each in args if isinstance(each, Optimizer)])
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Prepares and shards one model. Every rank must call it.

        Args:
            model: The model. Optimizers that have been prepared already are sharded with it.
            device_placement: Whether a model that is left whole is moved to the device. By default
                the accelerator's setting decides.
            evaluation_mode: Whether the model is only for evaluation. Below stage 3 it is then left
                whole, unless it is on the meta device. The default is False.

        Returns:
            The prepared model.
        """
        if not evaluation_mode or self._stage == 3 or is_on_meta(model):
            self._shard([model])
        if self._root_of(model) is not None:
            device_placement = False
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """Prepares one optimizer, and shards it if its model is sharded. Every rank must call it.

        Args:
            optimizer: The optimizer.
            device_placement: Whether the state of an optimizer that is not sharded is moved to the
                device. By default the accelerator's setting decides.

        Returns:
            Accelerate's wrapper around the optimizer.
        """
        late.adopt_older(plain := _unwrapped(optimizer))
        if isinstance(plain, ShardedOptimizer):  # Placing it would gather its whole state.
            device_placement = False
        return super().prepare_optimizer(optimizer, device_placement)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Any:
        """Unscales the gradients and clips their norm, as Accelerate does. Every rank must call it.

        Args:
            parameters: The parameters whose gradients are clipped together. If they are all those
                of one optimizer, they are scaled inside its update, which saves a pass over them.
            max_norm: The limit on the norm.
            norm_type: The order of the norm, by default 2.

        Returns:
            The norm before clipping.
        """
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        optimizer = optimizer_of(params, map(_unwrapped, PreparedObjects(self).optimizers))
        if optimizer is None:
            return super().clip_grad_norm_(params, max_norm, norm_type)
        self.unscale_gradients()
        return optimizer.clip_grad_norm_(max_norm, norm_type)

    # Checkpoints.

    def _checkpoints_in(self, folder: str | Path) -> list[tuple[Path, nn.Module, list[Optimizer]]]:
        """Returns each sharded module's checkpoint, with the module and its optimizers."""
        prepared = PreparedObjects(self)
        by_driver = {getattr(o, "_driver", None): o for o in map(_unwrapped, prepared.optimizers)}
        checkpoints: list[tuple[Path, nn.Module, list[Optimizer]]] = []
        for root in dict.fromkeys(map(self._root_of, prepared.models)):
            if root is not None and (sharding := find_sharding(root)):
                path = Path(folder, f"sharded_model_{len(checkpoints)}")
                optimizers = [by_driver[each] for each in sharding.drivers if each in by_driver]
                checkpoints.append((path, root, optimizers))
        return checkpoints

    @contextlib.contextmanager
    def _keeping_prepared(self) -> Iterator[PreparedObjects]:
        """A scope in which models and optimizers may be hidden from Accelerate."""
        prepared = PreparedObjects(self)
        models, optimizers = list(prepared.models), list(prepared.optimizers)
        try:
            yield prepared
        finally:
            prepared.models[:], prepared.optimizers[:] = models, optimizers

    def _hide_sharded(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        models[:] = [model for model in models if self._root_of(model) is None]
        optimizers[:] = [o for o in optimizers if not isinstance(_unwrapped(o), ShardedOptimizer)]

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Saves the training state, with sharded checkpoints for models. Every rank must call it.

        Each sharded model and its optimizers go into a folder ``sharded_model_N``, beside
        Accelerate's files for the schedulers and the random state. If you have registered a hook
        for ``save_state``, it gets the whole weights on every rank, as under DDP.

        Args:
            output_dir: A folder that all ranks share. With None, the default, Accelerate's
                automatic naming chooses it.
            *args: The other positional arguments of Accelerate's method.
            **kwargs: Its other keywords.

        Returns:
            The folder that was written.
        """
        with self._keeping_prepared() as prepared:
            # The program's hooks expect the models and their whole weights.
            self._hide_sharded(
                [] if prepared.has_save_hooks else prepared.models, prepared.optimizers
            )
            folder = super().save_state(output_dir, *args, **kwargs)
        for path, root, optimizers in self._checkpoints_in(folder):
            save(path, root, optimizers or None)
        plain = [_unwrapped(each) for each in prepared.optimizers]
        if self.is_main_process and any(isinstance(each, ShardedOptimizer) for each in plain):
            _last_optimizer_file(folder, len(plain)).unlink(missing_ok=True)
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Loads a saved training state, on any number of ranks. Every rank must call it.

        Args:
            input_dir: A folder that `save_state` or Accelerate's own class has written. With None,
                the default, it is the latest under Accelerate's automatic naming.
            *args: The other positional arguments of Accelerate's method.
            **kwargs: Its other keywords.
        """

        def load_sharded(models: list[nn.Module], folder: str) -> None:
            checkpoints = self._checkpoints_in(folder)
            has_shards = any(path.exists() for path, _, _ in checkpoints)
            if has_shards and not _last_optimizer_file(folder, len(prepared.optimizers)).exists():
                for path, root, optimizers in checkpoints:
                    load(path, root, optimizers or None)
                self._hide_sharded(models, prepared.optimizers)

        # Only the hook learns which folder automatic naming has chosen.
        with self._keeping_prepared() as prepared, self.register_load_state_pre_hook(load_sharded):
            super().load_state(input_dir, *args, **kwargs)


def convert(
    accelerator: Any,
    stage: int | None,
    max_grad_norm: float | None,
    options: Options,
    *,
    keeps_sync_setting: bool,
) -> Accelerator:
    """Turns an accelerator that a framework has made into ours, in place."""
    kind = type(accelerator)
    accelerator.__class__ = type(kind.__name__, (Accelerator, kind), {})
    try:
        accelerator._start_sharding(
            stage, max_grad_norm, options, keeps_sync_setting=keeps_sync_setting
        )
    except BaseException:
        accelerator.__class__ = kind
        raise
    assert isinstance(accelerator, Accelerator)
    return accelerator
