"""Shardwise for PyTorch: `shard`, checkpoints, samplers and the backend "shardwise"."""

import _shardwise_autoload

from ._checkpoint import save, wait_for_save
from ._loading import load
from ._optimizer import ShardedGradScaler, ShardedOptimizer
from ._options import Options
from ._samplers import (
    DistributedSampler,
    DistributedSamplerWrapper,
    RecordingBatchSampler,
    UnrepeatedDistributedSampler,
    UnrepeatedDistributedSamplerWrapper,
)
from ._shard import shard, unshard
from ._uneven import uneven
from ._weights import full_grad, full_state_dict, gathered, load_full_state_dict

__all__ = [
    "DistributedSampler",
    "DistributedSamplerWrapper",
    "Options",
    "RecordingBatchSampler",
    "ShardedGradScaler",
    "ShardedOptimizer",
    "UnrepeatedDistributedSampler",
    "UnrepeatedDistributedSamplerWrapper",
    "full_grad",
    "full_state_dict",
    "gathered",
    "load",
    "load_full_state_dict",
    "save",
    "shard",
    "uneven",
    "unshard",
    "wait_for_save",
]

_shardwise_autoload.register()
