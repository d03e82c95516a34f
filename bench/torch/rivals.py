"""A training step with clipping and AdamW, under Shardwise and under each of its peers."""

import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from workloads import Workload

import shardwise.torch

LR, MAX_NORM = 1e-4, 1.0
# What to call for the forward pass, and what does the rest of the step with the loss.
Trainer = tuple[nn.Module, Callable[[Tensor], None]]


def _finish(optimizer: Optimizer, clip: Callable[[float], object], loss: Tensor) -> None:
    loss.backward()
    clip(MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()


def _with_usual_clipping(model: nn.Module, optimizer: Optimizer) -> Trainer:
    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), foreach=True)
    return model, partial(_finish, optimizer, clip)


def _shardwise(stage: int, model: nn.Module, workload: Workload) -> Trainer:
    model, optimizer = shardwise.torch.shard(
        model, AdamW(model.parameters(), LR), stage, mixed_precision=workload.is_mixed
    )
    return model, partial(_finish, optimizer, optimizer.clip_grad_norm_)


def _ddp(model: nn.Module, _: Workload) -> Trainer:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _with_usual_clipping(model, AdamW(model.parameters(), LR, fused=True))


def _ddp_zero(model: nn.Module, _: Workload) -> Trainer:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW, lr=LR, fused=True)
    return _with_usual_clipping(model, optimizer)


def _fairscale(model: nn.Module, _: Workload) -> Trainer:
    optimizer = OSS(model.parameters(), AdamW, lr=LR, fused=True)
    model = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)  # For one machine.
    return model, partial(_finish, optimizer, optimizer.clip_grad_norm)


def _fsdp2(model: nn.Module, workload: Workload) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if workload.is_mixed else None)
    blocks = [module for module in model.modules() if isinstance(module, workload.block())]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return _with_usual_clipping(model, AdamW(model.parameters(), LR, fused=True))


def import_deepspeed() -> None:
    """It takes seconds, so it is imported only for the runs that have it."""
    os.environ.update(DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")


def _deepspeed(stage: int, model: nn.Module, workload: Workload) -> Trainer:
    import deepspeed

    # Its default buckets have 500 million elements, which is more than the whole model. These are
    # the sizes that Transformers sets for it, from the model's width.
    square = model.config.hidden_size**2
    sizes = {
        "reduce_bucket_size": square,
        "stage3_prefetch_bucket_size": int(0.9 * square),
        "stage3_param_persistence_threshold": 10 * model.config.hidden_size,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": workload.is_mixed},
        "zero_optimization": {"stage": stage, **sizes},
    }
    optimizer = AdamW(model.parameters(), LR, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def finish(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return engine, finish


def _alone(model: nn.Module, workload: Workload) -> Trainer:
    """Forward and backward, as a floor."""
    optimizer = torch.optim.SGD(
        model.to(torch.bfloat16 if workload.is_mixed else None).parameters()
    )

    def finish(loss: Tensor) -> None:
        loss.backward()
        optimizer.zero_grad()

    return model, finish


RIVALS = {
    "stage2": partial(_shardwise, 2),
    "stage3": partial(_shardwise, 3),
    "ddp": _ddp,
    "ddp_zero": _ddp_zero,
    "fairscale": _fairscale,
    "fsdp2": _fsdp2,
    "deepspeed2": partial(_deepspeed, 2),
    "deepspeed3": partial(_deepspeed, 3),
    "alone": _alone,
}
# These have no 16-bit weights of their own.
_WITH_AUTOCAST = ("ddp", "ddp_zero", "fairscale")


def make_step(rival: str, workload: Workload) -> Callable[[], float]:
    """Returns a function that takes a step and gives its loss."""
    torch.manual_seed(0)
    model, finish = RIVALS[rival](workload.build(), workload)
    seeds = itertools.count(dist.get_rank(), dist.get_world_size())
    autocasts = workload.is_mixed and rival in _WITH_AUTOCAST

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16) if autocasts else contextlib.nullcontext():
            loss = workload.loss(model, torch.Generator().manual_seed(next(seeds)))
        finish(loss)
        return loss.item()

    return step
