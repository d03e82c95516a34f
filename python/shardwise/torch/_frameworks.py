"""What the integrations with Accelerate, Trainer and Lightning share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _compat
from ._optim import late
from ._optim.optimizer import ShardedGradScaler, ShardedOptimizer
from ._options import Options
from ._regrouper import Regrouper
from ._sharding import Sharding

_FOR_TRAINING = ("weighted", "strict", "reduce_fp16", "reduce_dtype", "grad_order")


def find_sharding(model: nn.Module) -> Sharding | None:
    return vars(_compat.uncompiled_module(model)).get("_shardwise")


def is_on_meta(model: nn.Module) -> bool:
    return any(param.is_meta for param in model.parameters())


def for_inference(options: Options) -> Options:
    return {k: v for k, v in options.items() if k not in _FOR_TRAINING}  # type: ignore[return-value]


def shard_in_place(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    stage: int,
    max_grad_norm: float | None,
    options: Options,
) -> None:
    """As `shard`, but the optimizers themselves become the sharded ones.

    A framework and the program may both hold them already, and compare them by identity.
    """
    plain = [late.plain_copy(optimizer) for optimizer in optimizers]
    sharding = Sharding(model, plain, stage, max_grad_norm, options, Regrouper)
    for optimizer, driver in zip(optimizers, sharding.drivers, strict=True):
        late.become_sharded(optimizer, driver)


def optimizer_of(params: Iterable[Tensor], optimizers: Iterable[object]) -> ShardedOptimizer | None:
    """Returns the sharded optimizer that trains all of these parameters that are trained, only."""
    wanted = {id(param) for param in params if param.requires_grad}
    for each in optimizers:
        if isinstance(each, ShardedOptimizer):
            if {id(info.param) for info in each._driver.grads.trained} == wanted:
                return each
    return None


def unscale_in_update(scaler: object) -> None:
    """Turns PyTorch's own `GradScaler` into a `ShardedGradScaler`, and leaves any other alone."""
    if type(scaler) is torch.amp.GradScaler:
        scaler.__class__ = ShardedGradScaler
