"""The strategy for Lightning Fabric."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ArgumentError
from ..torch import Options, ShardedOptimizer, load, save
from ..torch._frameworks import find_sharding, is_on_meta, shard_in_place, unscale_in_update
from ..torch._optim import late
from .common import Settings, pack, unpack

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy as _Base
else:
    _Base = object

Filters = dict[str, Callable[[str, Any], bool]]


class _SyncControl:
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[Any]:
        return module.no_sync() if enabled else contextlib.nullcontext()


def _sharded_parts(state: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the key of each sharded module, with the keys of its optimizers in their order."""
    keys = {each._driver: key for key, each in state.items() if isinstance(each, ShardedOptimizer)}
    return {
        key: [keys[driver] for driver in sharding.drivers if driver in keys]
        for key, each in state.items()
        if isinstance(each, nn.Module) and (sharding := find_sharding(each))
    }


def _without(state: dict[str, Any], parts: dict[str, list[str]]) -> dict[str, Any]:
    taken = set(parts).union(*parts.values())
    return {key: value for key, value in state.items() if key not in taken}


class FabricStrategy(Settings, _Base):
    """Has `fabric.setup` shard a model and its optimizers, with `shardwise.torch.shard`."""

    def setup_environment(self) -> None:
        super().setup_environment()
        self._backward_sync_control = _SyncControl()  # type: ignore[assignment]
        unscale_in_update(getattr(self.precision, "scaler", None))

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """At stage 3, `empty_init` builds the module on the meta device."""
        if not (empty_init and self.stage == 3):
            return super().module_init_context(empty_init)
        stack = contextlib.ExitStack()
        stack.enter_context(torch.device("meta"))
        stack.enter_context(self.precision.module_init_context())
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        """Leaves a module where it is until it is sharded, if the device need not hold it all."""
        if self.stage < 3 and not is_on_meta(module):
            super().module_to_device(module)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        options: Options = {"compute_device": self.root_device, **self._options}
        shard_in_place(module, optimizers, self.stage, self._max_grad_norm, options)
        return module, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        late.adopt_older(optimizer)
        if not isinstance(optimizer, ShardedOptimizer):
            raise ArgumentError(
                "this optimizer does not train exactly one module that has been set up. Call "
                "setup_module first, with one module that has all of its parameters."
            )
        return optimizer

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        assert isinstance(optimizer, ShardedOptimizer)
        self.precision.unscale_gradients(optimizer)
        norm = optimizer.clip_grad_norm_(max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "the gradients' norm is non-finite. To skip such steps, pass "
                "error_if_nonfinite=False."
            )
        return norm

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the whole state. As under DDP, one rank may ask alone."""
        return optimizer.state_dict()

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Filters | None = None,
    ) -> None:
        parts = _sharded_parts(state)
        if not (self._saves_shards and parts):
            wanted = state if self.is_global_zero else _without(state, parts)
            return super().save_checkpoint(path, wanted, storage_options, filter)
        rest = _without(state, parts)
        for key in (filter or {}).keys() - rest.keys():
            raise ArgumentError(f'a sharded checkpoint cannot filter "{key}"')
        rest = self._convert_stateful_objects_in_state(rest, filter or {})
        extra = pack({"rest": rest, "modules": list(parts)}) if self.is_global_zero else None
        folder = self.broadcast(path)
        # The first module's checkpoint is the folder itself, which thus appears last.
        for number, key in reversed(list(enumerate(parts))):
            save(_folder_of(folder, number), state[key], extra=None if number else extra)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not os.path.isdir(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module):
            load(Path(path), state, strict=strict)
            return {}
        contents = unpack(path, weights_only)
        rest, saved, wanted = contents["rest"], contents["modules"], state or {}
        parts = {key: each for key, each in _sharded_parts(wanted).items() if key in saved}
        others = _without(wanted, parts)
        if strict and (absent := others.keys() - rest.keys()):
            raise KeyError(
                f"{path} has no {sorted(absent)}. Of a sharded checkpoint, a module and its "
                "optimizers load together, and after setup()."
            )
        for key, optimizer_keys in parts.items():
            optimizers = [wanted[each] for each in optimizer_keys] or None
            load(_folder_of(path, saved.index(key)), wanted[key], optimizers, strict=strict)
        for key in others.keys() & rest.keys():
            if hasattr(wanted[key], "load_state_dict"):
                wanted[key].load_state_dict(rest.pop(key))
            else:
                wanted[key] = rest.pop(key)
        return dict(rest)


def _folder_of(path: Any, number: int) -> Path:
    """Returns where the sharded module of that number is saved."""
    return Path(path, f"module_{number}") if number else Path(path)
