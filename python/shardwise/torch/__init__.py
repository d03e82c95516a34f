"""Sharded training for PyTorch: `shard`, checkpoints, snapshots and samplers.

Start with `shard`, which takes a model and its optimizer and leaves the training loop as it is.
A function that "every rank must call" is a collective: the ranks call it in the same order, and it
waits for the others. `docs/pytorch.md` is the guide to this module.

Importing it also registers "shardwise" as a backend of `torch.distributed`.
"""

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
