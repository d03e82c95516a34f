"""Loads a checkpoint. All of it is checked and read once before anything in the model changes."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._core import Checkpoint, Param
from ..errors import ArgumentError
from . import _checkpoint_sets as sets
from . import _saved_tensors
from ._checkpoint import Optimizers, describe, prepared, wait_for_save
from ._inventory import Entry
from ._objects import all_or_none, from_bytes, share
from ._optimizer import Stepper
from ._part import Part
from ._shard import Sharding
from ._tensors import is_plain


class _Contents:
    """What the package reads itself: blobs, buffers, and frozen parameters that were widened."""

    def __init__(self, sharding: Sharding, folders: list[str], strict: bool) -> None:
        self.checkpoints = [Checkpoint(folder) for folder in folders]
        self._where: dict[str, tuple[Checkpoint, Param]] = {
            param.name: (each, param) for each in self.checkpoints for param in each.params
        }
        self.saved: dict[str, Any] = self._blob("torch", None) or {}
        # Names that no engine is to load.
        self.taken: set[str] = set()
        self.left_out: list[str] = []
        self.buffers: dict[str, object] = dict(self.saved.get("rest", {}))
        self.frozen: dict[Entry, Tensor | None] = {}
        self._read_buffers(sharding)
        self._read_widened(sharding)
        if strict and len(folders) * len(sharding.parts) > 1:
            self._compare_names(sharding)
        if strict and self.left_out:
            raise ArgumentError(f"{folders[0]} does not fit: {'; '.join(self.left_out)}")

        rank = sharding.comm.rank % max(1, self.checkpoints[0].ranks)
        own = self._blob("torch.extra", rank)
        self.extra = self.saved.get("extra") if own is None else own

    def _blob(self, name: str, rank: int | None) -> Any:
        data = self.checkpoints[0].blob(name, rank)
        return None if data is None else from_bytes(data)

    def _read_buffers(self, sharding: Sharding) -> None:
        elastic = self.saved.get("elastic", ())
        is_ordinary = self.checkpoints[0].ranks == 0
        present = sharding.buffers.lasting(sharding.model)
        for name, buffer in present.items():
            if name in self.buffers or not is_plain(buffer):
                continue
            self.taken.add(name)
            if name not in self._where:
                self.left_out.append(f'"{name}" is missing')
                continue
            checkpoint, saved = self._where[name]
            shape = _saved_tensors.shape_of(saved, buffer.dtype)
            is_elastic = name in elastic or sharding.buffers.is_elastic(name, buffer)
            is_placeholder = is_ordinary and buffer.numel() <= 1
            if shape is None or not (shape == buffer.shape or is_elastic or is_placeholder):
                self.left_out.append(f'"{name}" has another shape or type')
            else:
                self.buffers[name] = _saved_tensors.read(checkpoint, saved, buffer.dtype)
        # A module may have had None in the place of such a buffer.
        for name in elastic:
            if name not in present and sharding.buffers.has_place(sharding.model, name):
                self.taken.add(name)
                self.buffers[name] = _saved_tensors.read_as_saved(*self._where[name])

    def _read_widened(self, sharding: Sharding) -> None:
        for entry in sharding.entries:
            name = next((name for name in entry.names if name in self._where), None)
            if name is None or not _saved_tensors.is_widened(self._where[name][1], entry.dtype):
                continue
            checkpoint, saved = self._where[name]
            if _saved_tensors.shape_of(saved, entry.dtype) == entry.param.shape:
                self.taken.update(entry.names)
                is_root = sharding.comm.rank == 0
                read = functools.partial(_saved_tensors.read, checkpoint, saved, entry.dtype)
                self.frozen[entry] = read() if is_root else None

    def _compare_names(self, sharding: Sharding) -> None:
        """With several checkpoints or engines, each engine is shown only its own part."""
        for entry in sharding.entries:
            if self._where.keys().isdisjoint(entry.names):
                self.left_out.append(f'"{entry.name}" is missing')
        ours = self.taken.union(*(entry.names for entry in sharding.entries))
        self.left_out += [f'"{name}" is not in the model' for name in self._where.keys() - ours]

    def names_in(self, number: int) -> set[str]:
        return {param.name for param in self.checkpoints[number].params}


def _check_optimizers(path: object, steppers: list[Stepper], saved: dict[str, Any]) -> None:
    for stepper, theirs in zip(steppers, saved.get("optimizers", ()), strict=False):
        ours = describe(stepper)
        kinds = [(each["kind"], each["rule"], len(each["groups"])) for each in (ours, theirs)]
        if kinds[0] != kinds[1]:
            raise ArgumentError(
                f"{path} has the state of {theirs['kind']} with {len(theirs['groups'])} groups, "
                f"which does not fit this {ours['kind']} with {len(ours['groups'])}, or its "
                "partition. Pass no optimizer to load only the weights."
            )


def _engine_loads(
    parts: list[Part], folders: list[str], contents: _Contents, *, with_state: bool, strict: bool
) -> list[tuple[Part, Callable[..., str]]]:
    """Each engine with a checkpoint that has something for it, and the call that loads that."""
    loads: list[tuple[Part, Callable[..., str]]] = []
    for number, part in enumerate(parts):
        ours = {name for entry in part.entries for name in entry.names}
        for index in [number] if with_state else range(len(folders)):
            skipped = set(contents.taken)
            if not with_state and len(parts) * len(folders) > 1:
                theirs = contents.names_in(index)
                shared = {n for e in part.entries if theirs & set(e.names) for n in e.names}
                if not shared:
                    continue
                skipped |= (ours | theirs) - shared
            call = functools.partial(
                part.engine.load,
                folders[index],
                strict=strict,
                weights_only=not with_state,
                skip=sorted(skipped),
                stream=part.stream,
            )
            loads.append((part, call))
    return loads


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> Any:
    """Loads a checkpoint, or safetensors weights. Collective.

    Args:
        optimizer: Without it, only the weights are loaded.
        strict: If false, what does not fit is left out, with a warning.

    Returns:
        The `extra` that this rank saved. Of a checkpoint that N ranks saved, rank r gets that of
        rank r % N.
    """
    sharding = prepared(model, optimizer)
    wait_for_save(model)
    comm, parts, root = sharding.comm, sharding.parts, os.fspath(path)
    names = all_or_none(comm, lambda: sets.members(Path(root)) if comm.rank == 0 else None)
    folders = [os.path.join(root, name) for name in share(comm, names) or ()] or [root]
    steppers = sharding.steppers if optimizer is not None else []
    if steppers and len(folders) != len(parts):
        raise ArgumentError(f"{path} has the state of {len(folders)} optimizers, not {len(parts)}")

    contents = all_or_none(comm, lambda: _Contents(sharding, folders, strict))
    _check_optimizers(path, steppers, contents.saved)
    pairs = list(zip(steppers, contents.checkpoints, strict=False))
    finishers = all_or_none(comm, lambda: [s.rule.prepare_load(each) for s, each in pairs])
    loads = _engine_loads(parts, folders, contents, with_state=bool(steppers), strict=strict)
    if not loads:
        raise ArgumentError(f"no name in {path} is one of the model's")
    left_out = contents.left_out + [text for _, call in loads if (text := call(dry_run=True))]
    if left_out:
        warnings.warn(f"left out of {path}: {'; '.join(left_out)}", stacklevel=2)

    with sharding.loading():
        for part, call in loads:
            call(verify_first=False)
            part.end_step()
            part.clear(zeroed=set())
        for entry, values in contents.frozen.items():
            sharding.part_of[entry].assign_weights(entry, values)
        sharding.buffers.restore(sharding.model, contents.buffers)
    for stepper, finish in zip(steppers, finishers, strict=True):
        finish()
        stepper.note_change()
    for stepper, theirs in zip(steppers, contents.saved.get("optimizers", ()), strict=False):
        stepper.rule.set_common_state(theirs.get("common", {}))
        stepper.load_settings(theirs["groups"])
    return contents.extra
