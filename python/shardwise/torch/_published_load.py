"""The part of `load` that takes the published weights of a Transformers model."""

import contextlib
import os
import warnings

from .._core import Checkpoint
from ..errors import ArgumentError, FileError
from ._huggingface import adapters, compat
from ._huggingface.files import HubOptions, Source
from ._huggingface.published import PublishedWeights, listed
from ._objects import all_or_none, broadcast_object
from ._sharding import Sharding

_CHECKPOINT_FILES = ("shardwise-manifest.json", "optimizers.json")


def _is_hub_name(path: object) -> bool:
    """A path into a folder that exists is never one, so a mistyped checkpoint is not downloaded."""
    if not isinstance(path, str):
        return False
    parts = path.split("/")
    return len(parts) <= 2 and all(parts) and not os.path.exists(parts[0])


def _is_our_own(sharding: Sharding, path: str) -> bool:
    """Whether it is a checkpoint, or weights that have the names of PEFT's wrappers already."""
    if os.path.basename(path) in _CHECKPOINT_FILES:
        return True
    if any(os.path.lexists(os.path.join(path, name)) for name in _CHECKPOINT_FILES):
        return True
    own = {name for info in sharding.infos for name in info.names}
    wrapped = own - adapters.base_tensors(adapters.base_of(sharding.model)).keys()
    with contextlib.suppress(FileError), Checkpoint(path) as stored:
        return any(param.name in wrapped for param in stored.params)
    return False


def is_published(sharding: Sharding, path: str | os.PathLike[str], *, may_download: bool) -> bool:
    """Whether `path` is to be loaded by Transformers' rules. Collective, and rank 0 decides."""
    if not compat.is_transformers_model(adapters.base_of(sharding.model)):
        return False
    if os.path.exists(path):
        answer = not _is_our_own(sharding, os.fspath(path))
    else:
        answer = may_download and _is_hub_name(path)
    return bool(broadcast_object(sharding.comm, answer))


def load_published(sharding: Sharding, name: str, options: HubOptions, *, strict: bool) -> None:
    base, source = adapters.base_of(sharding.model), Source(name=name, options=options)
    published = all_or_none(sharding.comm, lambda: PublishedWeights(base, source))
    faults = listed("missing", published.missing) + listed("another shape", published.reshaped)
    left_out = "; ".join(faults + listed("not in the model", published.extra))
    if not published.loaded or (strict and faults):
        raise ArgumentError(f"{name} does not fit, so nothing is loaded. {left_out}")
    published.read_shards(sharding.engine_states, published.loaded, dry_run=True)
    if left_out:
        warnings.warn(f"left out of {name}: {left_out}", stacklevel=3)
    with sharding.loading():
        published.load(sharding.engine_states)
        sharding.forget_gradients()
