"""Loads a checkpoint. All of it is checked and read once before anything in the model changes."""

import functools
import os
import warnings
from typing import Any, Unpack

from torch import Tensor, nn

from .._core import Checkpoint
from ..errors import ArgumentError
from . import _checkpoint_tensors
from ._checkpoint import Optimizers, blob_name, describe, prepared, wait_for_save
from ._huggingface.files import HubOptions
from ._objects import all_or_none, from_bytes
from ._optim.driver import OptimizerDriver
from ._published_load import is_published, load_published
from ._shard.params import ParamInfo
from ._sharding import Sharding
from ._tensors import is_strided


class _Contents:
    """What the package reads itself: blobs, buffers, and frozen parameters that were widened."""

    def __init__(self, sharding: Sharding, path: str, strict: bool) -> None:
        self._checkpoint = Checkpoint(path)
        self._params = {param.name: param for param in self._checkpoint.params}
        self.saved: dict[str, Any] = self._blob("torch", None) or {}
        # Names that no engine is to load.
        self.taken: set[str] = set()
        self.left_out: list[str] = []
        self.buffers: dict[str, object] = dict(self.saved.get("rest", {}))
        self.frozen: dict[ParamInfo, Tensor | None] = {}
        self._read_buffers(sharding)
        self._read_widened(sharding)
        if strict and self.left_out:
            raise ArgumentError(f"{path} does not fit: {'; '.join(self.left_out)}")

        rank = sharding.comm.rank % max(1, self._checkpoint.ranks)
        own = self._blob("torch.extra", rank)
        self.extra = self.saved.get("extra") if own is None else own

    def rule_blob(self, number: int, name: str, rank: int | None) -> bytes | None:
        """Reads one of the blobs that the optimizer of that number has saved."""
        return self._checkpoint.blob(blob_name(name, number), rank)

    def _blob(self, name: str, rank: int | None) -> Any:
        data = self._checkpoint.blob(name, rank)
        return None if data is None else from_bytes(data)

    def _read_buffers(self, sharding: Sharding) -> None:
        elastic = self.saved.get("elastic", ())
        is_ordinary = self._checkpoint.ranks == 0
        present = sharding.buffers.persistent_state(sharding.model)
        for name, buffer in present.items():
            if name in self.buffers or not is_strided(buffer):
                continue
            self.taken.add(name)
            if name not in self._params:
                self.left_out.append(f'"{name}" is missing')
                continue
            saved = self._params[name]
            shape = _checkpoint_tensors.shape_of(saved, buffer.dtype)
            is_resizable = name in elastic or sharding.buffers.is_resizable(name, buffer)
            is_placeholder = is_ordinary and buffer.numel() <= 1
            if shape is None or not (shape == buffer.shape or is_resizable or is_placeholder):
                self.left_out.append(f'"{name}" has another shape or type')
            else:
                self.buffers[name] = _checkpoint_tensors.read(self._checkpoint, saved, buffer.dtype)
        # A module may have had None in the place of such a buffer.
        for name in elastic:
            if name not in present and sharding.buffers.has_empty_slot(sharding.model, name):
                self.taken.add(name)
                self.buffers[name] = _checkpoint_tensors.read_as_saved(
                    self._checkpoint, self._params[name]
                )

    def _read_widened(self, sharding: Sharding) -> None:
        for info in sharding.infos:
            name = next((name for name in info.names if name in self._params), None)
            if name is None or not _checkpoint_tensors.is_widened(self._params[name], info.dtype):
                continue
            saved = self._params[name]
            if _checkpoint_tensors.shape_of(saved, info.dtype) == info.param.shape:
                self.taken.update(info.names)
                is_root = sharding.comm.rank == 0
                read = functools.partial(
                    _checkpoint_tensors.read, self._checkpoint, saved, info.dtype
                )
                self.frozen[info] = read() if is_root else None


def _check_optimizers(path: object, drivers: list[OptimizerDriver], saved: dict[str, Any]) -> None:
    count = len(saved.get("optimizers", ())) or 1
    if drivers and count != len(drivers):
        raise ArgumentError(f"{path} has the state of {count} optimizers, not {len(drivers)}")
    for driver, theirs in zip(drivers, saved.get("optimizers", ()), strict=False):
        ours = describe(driver)
        kinds = [(each["kind"], each["rule"], len(each["groups"])) for each in (ours, theirs)]
        if kinds[0] != kinds[1]:
            raise ArgumentError(
                f"{path} has the state of {theirs['kind']} with {len(theirs['groups'])} groups, "
                f"which does not fit this {ours['kind']} with {len(ours['groups'])}, or its "
                "partition. If training has added groups, add them first. Pass no optimizer to "
                "load only the weights."
            )


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    **hub_options: Unpack[HubOptions],
) -> Any:
    """Loads a checkpoint, or ordinary weights, into a sharded model. Every rank must call it.

    The checkpoint may come from any number of ranks and any stage, and each rank reads only its own
    shards. All data is read and checked before anything in the model changes. Buffers get the
    shapes that they were saved with, and pending gradients are dropped. If the training that saved
    the checkpoint had added groups or layers, add them before this call.

    Example:
        >>> model, optimizer = shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))
        >>> if path := shardwise.latest_checkpoint("saves"):
        ...     extra = shardwise.torch.load(path, model, optimizer)

    Args:
        path: A folder that `save` has written, or safetensors weights: a file, an index, or a
            folder with either. For a model of Transformers it may also be any folder or name on
            the Hub that ``from_pretrained`` takes. It counts as a name on the Hub only if it is a
            string, comes without an optimizer, and does not start with a folder that exists.
        model: A model that `shard` has returned.
        optimizer: The model's optimizer, or the list of all that it has. With None, the default,
            only the weights and buffers are loaded.
        strict: If True, the default, a tensor that is missing, left over or of another shape is an
            error. If False it is left out with a warning, and the error comes only if nothing
            fits. In a Transformers model's published weights, tensors that are left over are
            always only a warning.
        **hub_options: For a model of Transformers, the keywords of ``from_pretrained`` that choose
            the weights: ``revision``, ``subfolder``, ``variant``, ``key_mapping``, ``token``,
            ``cache_dir`` and ``local_files_only``.

    Returns:
        The `extra` that this rank passed to `save`, or None for ordinary weights. If N ranks saved
        the checkpoint, rank r gets the `extra` of rank r % N.

    Raises:
        shardwise.FileError: The checkpoint is missing or damaged.
        shardwise.ArgumentError: It does not fit the model or the optimizers.
    """
    sharding = prepared(model, optimizer)
    wait_for_save(model)
    root = os.fspath(path)
    if unknown := hub_options.keys() - HubOptions.__optional_keys__:
        raise TypeError(f"load() has no option {min(unknown)!r}")
    if is_published(sharding, path, may_download=optimizer is None):
        return load_published(sharding, root, hub_options, strict=strict)
    if hub_options:
        raise ArgumentError(f"{min(hub_options)} is only for the weights of a Transformers model")
    return load_checkpoint(sharding, root, with_optimizers=optimizer is not None, strict=strict)


def load_checkpoint(
    sharding: Sharding,
    path: str,
    *,
    with_optimizers: bool,
    strict: bool = True,
    is_verified: bool = False,
) -> Any:
    """Loads into a prepared sharding, and returns this rank's `extra`. Collective.

    Args:
        is_verified: The data is known to be whole, and the load is strict, so it is read only once.
    """
    comm = sharding.comm
    drivers = sharding.drivers if with_optimizers else []
    contents = all_or_none(comm, lambda: _Contents(sharding, path, strict))
    _check_optimizers(path, drivers, contents.saved)
    readers = [(d.rule, functools.partial(contents.rule_blob, i)) for i, d in enumerate(drivers)]
    finishers = all_or_none(comm, lambda: [rule.prepare_load(read) for rule, read in readers])
    first, *others = sharding.engine_states
    load_engines = functools.partial(
        first.engine.load,
        path,
        strict=strict,
        weights_only=not drivers,
        skip=sorted(contents.taken),
        other_engines=[other.engine for other in others],
        stream=first.stream,
    )
    unfit = "" if is_verified else load_engines(dry_run=True)
    if left_out := [text for text in (*contents.left_out, unfit) if text]:
        warnings.warn(f"left out of {path}: {'; '.join(left_out)}", stacklevel=3)

    with sharding.loading():
        load_engines(verify_first=False)
        sharding.forget_gradients()
        for info, values in contents.frozen.items():
            sharding.engine_state_of[info].assign_weights(info, values)
        sharding.buffers.restore(sharding.model, contents.buffers)
    for driver, finish in zip(drivers, finishers, strict=True):
        finish()
        driver.note_state_changed()
    for driver, theirs in zip(drivers, contents.saved.get("optimizers", ()), strict=False):
        driver.rule.common = theirs.get("common", {})
        driver.load_settings(theirs["groups"])
    return contents.extra


def shared_extra(path: str) -> Any:
    """Returns rank 0's `extra`, without loading anything."""
    with Checkpoint(path) as checkpoint:
        data = checkpoint.blob("torch")
    return from_bytes(data)["extra"] if data else None
