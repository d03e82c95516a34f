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
    """Shards a model and its optimizer over the ranks. Every rank must call it.

    All ranks start from rank 0's weights. The model is changed in place: it keeps its class and its
    parameters' names, and gains a `no_sync()` like DDP's. Move and cast the model before this call,
    and do not wrap it in DDP or FSDP too. Autocast, activation checkpointing, tied weights and
    unused parameters need no option.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> model, optimizer = shardwise.torch.shard(model, optimizer, stage=3, units=Block)
        >>> for x, y in loader:
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()

    Args:
        model: The model. The parameters that it trains must be dense, and fp32, bf16 or fp16. It
            may be on the meta device, on all ranks or on all but rank 0.
        optimizer: The model's optimizer, or a list of optimizers with different parameters. Any
            optimizer works except LBFGS and SparseAdam, and state that it already has is kept.
            With None, the default, the model takes no memory for training until you make an
            optimizer for it. That optimizer becomes a `ShardedOptimizer` at the first backward
            pass, or when it is first used.
        stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
            too. The default is the stage of `preset`, or else 2. See `docs/stages.md`.
        max_grad_norm: Each step clips the norm of the averaged gradients to this limit, each
            optimizer's gradients by themselves. By default nothing is clipped.

    Keyword Args:
        preset: A name for a stage and its settings: "ddp", "zero1", "zero2" (the default),
            "zero3", "zero3_speed" or "zero3_min_memory". It gives the defaults of `stage`,
            `reshard_after_forward`, `prefetch`, `move_params_to_cpu` and `move_grads_to_cpu`.
        process_group: The ranks that train together, as a process group of any backend or a
            `shardwise.Communicator`. The default is PyTorch's default group, or if there is none,
            all ranks that the launcher has started. The group's timeout holds if you have set one,
            and otherwise ``SHARDWISE_TIMEOUT`` does.
        shard_ranks: Turns on hybrid sharding: each run of this many consecutive ranks shares the
            shards and holds one replica. By default all ranks share the shards.
        compute_device: The device that the model is moved to. The default is the device of its
            parameters, or the CPU if all are on the meta device.
        units: At stage 3, the modules that are gathered for each of their calls, and again for
            their backward passes. Give a module class, a list of classes and modules, or a
            function that takes a module and returns whether it is a unit. The class of the
            model's block is the usual choice. By default the units are the outermost modules that
            have from `min_num_params` parameters up to a third of the model. The model itself is
            the *root* unit, and has the parameters that are in no other.
        min_num_params: At stage 3 without `units`, the fewest parameters that a unit has. The
            default is 2**20.
        reshard_after_forward: At stage 3, whether a unit's whole weights are freed after each use.
            If False they stay until the step, which takes more memory and saves a gather. It may
            be a function that takes a unit's module and decides for that unit. The default is
            True, except in the preset "zero3_speed".
        disable_reshard_on_root: At stage 3, whether the root unit stays gathered until the step,
            whatever `reshard_after_forward` says. The default is True.
        prefetch: At stage 3, whether the next unit is gathered while this one computes. The
            default is True, except in the preset "zero3_min_memory".
        param_init_fn: For a model on the meta device, a function that takes a module and sets all
            of that module's own parameters and buffers in place. By default each module gets its
            ``reset_parameters``, and a model of Transformers gets its own initialization. At stage
            3 only one unit is in memory at a time. Nothing is initialized if rank 0's model has
            values.
        mixed_precision: Whether the parameters are cast to `compute_dtype`, while each rank keeps
            its shard of the fp32 master weights, also for frozen parameters. Layers with running
            statistics keep their type. A float input is rounded only where it meets a weight or a
            16-bit matrix product. `model.state_dict()` then has the fp32 values. The default is
            False.
        compute_dtype: The type of the parameters under mixed precision, by default
            `torch.bfloat16`. Passing it turns mixed precision on. With `torch.float16`, scale the
            loss with a `ShardedGradScaler`.
        buffer_dtype: The type that float buffers are cast to, except running statistics. By
            default each buffer keeps its type.
        reduce_dtype: The type in which gradients travel between ranks: `torch.float32`,
            `torch.bfloat16` or `torch.float16`. They are summed in fp32 in any case. The default
            is the type of the parameters.
        reduce_fp16: Whether `reduce_dtype` defaults to `torch.float16`. The default is False.
        state_bits: 8 keeps the optimizer state in 8 bits. That works for PyTorch's own AdamW, Adam
            and SGD, when they run fused (see `partition`). The default is 32. See
            `docs/fewer-bits.md`.
        compress: "int8" or "int4" encodes the gradients and weights that cross between machines.
            It changes nothing on one machine. By default nothing is encoded.
        move_params_to_cpu: Whether the master weights and the optimizer state of a model on a GPU
            are offloaded to pinned host memory, where the CPU updates them. The default is False,
            except in the preset "zero3_min_memory".
        move_grads_to_cpu: Whether the reduced gradients are offloaded too. The default is False,
            except in the preset "zero3_min_memory".
        max_grad_value: Each step clamps every element of the averaged gradients to this magnitude,
            after it has clipped their norm. By default nothing is clamped.
        norm_type: The order of the norm that `max_grad_norm` limits, which is measured without an
            extra pass over the gradients. It is above 0, and may be ``inf``. The default is 2.
        weighted: Whether the gradients are divided by a count of samples or tokens, and not by the
            number of ranks. Sum the loss, and give the count to `ShardedOptimizer.add_weight`. The
            first read of a gradient in a step then adds up the ranks' counts, so all ranks must
            make that read. Each step must be followed by `zero_grad`. The default is False.
        max_skips: A step with an inf or NaN gradient is skipped on all ranks, and this many skips
            in a row raise `shardwise.DivergedError`. A skip that lowers the loss scale does not
            count. The default is 20.
        min_loss_scale: An overflow raises `shardwise.DivergedError` once the loss scale has fallen
            to this. The default is 1, or 1/256 of the first scale if that is less.
        bucket_cap_mb: Up to stage 2, the most MiB of gradients that are reduced together. The
            default is 25 on GPUs. On CPUs it is 4, or 2 if the ranks are on several machines.
        grad_order: Up to stage 2, the index of every parameter, in the order in which the backward
            pass gives their gradients. Buckets are formed in this order. Take it from
            `optimizer.engine.grad_order()` after a step of an earlier run. The default is from the
            last parameter to the first.
        broadcast_buffers: Whether all ranks take rank 0's buffers before the first forward pass
            after each backward pass that reduces, as under DDP. The default is True.
        partition: How an optimizer that does not run fused is divided among the ranks. AdamW, Adam
            and SGD run fused, unless they are subclassed or use ``amsgrad``, ``maximize`` or
            ``differentiable``. Any other runs its own `step` on fp32 copies of the parameters.

            - "elements" gives it flat shards. This is the default for an optimizer whose trial
              steps on tiny tensors use only elementwise operations. Real steps are watched too.
            - "tensors" gives it whole tensors, each on one rank. This is the default for Muon and
              Adafactor. Pass it for others that treat each tensor by itself, such as LAMB.
            - "none" gives it all tensors on rank 0. This is the default for the rest. It is always
              right, but the state is not sharded.
        strict: For debugging: whether a backward pass that gives some trained parameter no
            gradient raises an error that names it. The default is False.
        poison: For debugging: whether freed weights and reduced gradient buffers are filled with
            NaN, so that a stale use shows. The default is False.

    Returns:
        The model itself, and the `ShardedOptimizer` to use in place of the old optimizer. The
        second value is a list if `optimizer` is a list, and None if it is None.

    Raises:
        shardwise.ArgumentError: An option is invalid, or the model or the optimizer cannot be
            sharded.
        shardwise.OrderError: The model or the optimizer is sharded already.
        shardwise.MismatchError: The ranks' models or options differ.
    """
    plain = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    sharding = Sharding(model, plain, stage, max_grad_norm, options, Regrouper)
    sharded = [ShardedOptimizer(driver) for driver in sharding.drivers]
    if isinstance(optimizer, Optimizer):
        return model, sharded[0]
    return model, None if optimizer is None else sharded


def unshard(model: M) -> M:
    """Makes a sharded model plain again, whole and on the CPU. Every rank must call it.

    Every rank gets all the weights, in the types that they had before `shard`. The model's
    optimizers no longer step afterwards, but still give their state.

    Args:
        model: A model that `shard` has returned. It is changed in place.

    Returns:
        The model itself.
    """
    sharding_of(model).remove()
    return model
