"""`shard` and `unshard`."""

from collections.abc import Sequence
from typing import TypeVar, Unpack, overload

from torch import nn
from torch.optim import Optimizer

from ._optim.optimizer import ShardedOptimizer
from ._options import Options
from ._regrouper import Regrouper
from ._sharding import Sharding, sharding_of

M = TypeVar("M", bound=nn.Module)


@overload
def shard(
    model: M,
    optimizer: Optimizer,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, ShardedOptimizer]: ...


@overload
def shard(
    model: M,
    optimizer: Sequence[Optimizer],
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, list[ShardedOptimizer]]: ...


@overload
def shard(
    model: M,
    optimizer: None = None,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, None]: ...


def shard(
    model: M,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, ShardedOptimizer | list[ShardedOptimizer] | None]:
    """Shards a model and its optimizer over the ranks, from rank 0's weights. Collective.

    Args:
        model: It is changed in place, and gains a `no_sync()` like DDP's.
        optimizer: One optimizer, or a list of them. With None the model takes no memory for
            training, until an optimizer that is made later trains it.
        stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
            too. The default is the preset's stage, or else 2.
        max_grad_norm: Each step clips the norm of an optimizer's gradients to this.
        **options: See `Options`.

    Returns:
        The same model, and the optimizer to use in place of the old one, or a list for a list.
    """
    plain = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    sharding = Sharding(model, plain, stage, max_grad_norm, options, Regrouper)
    sharded = [ShardedOptimizer(driver) for driver in sharding.drivers]
    if isinstance(optimizer, Optimizer):
        return model, sharded[0]
    return model, None if optimizer is None else sharded


def unshard(model: M) -> M:
    """Makes a model plain again, whole and on the CPU of every rank. Collective.

    Args:
        model: A model that `shard` has returned. Its optimizers no longer step afterwards, but
            still give their state.
    """
    sharding_of(model).remove()
    return model
