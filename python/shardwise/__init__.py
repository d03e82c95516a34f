"""Sharded data-parallel training on any DLPack array. For PyTorch, see `shardwise.torch`."""

import importlib
from types import ModuleType

from . import _core
from ._core import (
    Checkpoint,
    Communicator,
    Context,
    Engine,
    Lengths,
    MemoryReport,
    Optimizer,
    Param,
    PhaseReport,
    Request,
    Sampler,
    Scaler,
    StepReport,
    Stream,
    TensorList,
    adam,
    adamw,
    assign_buckets,
    external,
    find_resumable,
    gather_results,
    heartbeat,
    info,
    latest_checkpoint,
    presets,
    sgd,
    should_stop,
    update,
)
from ._rpc import Rpc, RpcFuture, RpcRequest
from ._spawn import spawn
from .errors import (
    ArgumentError,
    DeadlineError,
    DivergedError,
    Error,
    FatalError,
    FileError,
    MismatchError,
    OrderError,
    OutOfMemoryError,
    PeerError,
    PlatformError,
    UnavailableError,
    WorkerError,
)

__version__ = _core.version()
__all__ = [
    "ArgumentError",
    "Checkpoint",
    "Communicator",
    "Context",
    "DeadlineError",
    "DivergedError",
    "Engine",
    "Error",
    "FatalError",
    "FileError",
    "Lengths",
    "MemoryReport",
    "MismatchError",
    "Optimizer",
    "OrderError",
    "OutOfMemoryError",
    "Param",
    "PeerError",
    "PhaseReport",
    "PlatformError",
    "Request",
    "Rpc",
    "RpcFuture",
    "RpcRequest",
    "Sampler",
    "Scaler",
    "StepReport",
    "Stream",
    "TensorList",
    "UnavailableError",
    "WorkerError",
    "adam",
    "adamw",
    "assign_buckets",
    "external",
    "find_resumable",
    "gather_results",
    "heartbeat",
    "info",
    "latest_checkpoint",
    "presets",
    "sgd",
    "should_stop",
    "spawn",
    "update",
]

# The submodules that are imported at their first use, since most of them need a framework.
_ON_DEMAND = ("accelerate", "lightning", "protocols", "pytorch_lightning", "torch", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
