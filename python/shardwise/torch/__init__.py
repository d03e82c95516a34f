"""Shardwise for PyTorch: `shard`, checkpoints, samplers and the backend "shardwise"."""

import _shardwise_autoload

from . import _old_pickles
from ._checkpoint import save, wait_for_save
from ._checkpoint_load import load
from ._full_state import full_grad, full_state_dict, gathered, load_full_state_dict
from ._optim.optimizer import ShardedGradScaler, ShardedOptimizer
from ._options import Options
from ._samplers import (
    DistributedSampler,
    DistributedSamplerWrapper,
    RecordingBatchSampler,
    UnrepeatedDistributedSampler,
    UnrepeatedDistributedSamplerWrapper,
)
from ._shard_and_unshard import shard, unshard
from ._snapshots import resume, should_stop, snapshot
from ._uneven import uneven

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
    "resume",
    "save",
    "shard",
    "should_stop",
    "snapshot",
    "uneven",
    "unshard",
    "wait_for_save",
]

_old_pickles.register()
_shardwise_autoload.register()
