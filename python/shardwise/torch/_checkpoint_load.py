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
from . import _checkpoint_tensors
from ._checkpoint import Optimizers, describe, prepared, wait_for_save
from ._objects import all_or_none, broadcast_object, from_bytes
from ._optim.driver import OptimizerDriver
from ._shard.engine_state import EngineState
from ._shard.params import ParamInfo
from ._sharding import Sharding
from ._tensors import is_strided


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
        self.frozen: dict[ParamInfo, Tensor | None] = {}
        self._read_buffers(sharding)
        self._read_widened(sharding)
        if strict and len(folders) * len(sharding.engine_states) > 1:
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
        present = sharding.buffers.persistent_state(sharding.model)
        for name, buffer in present.items():
            if name in self.buffers or not is_strided(buffer):
                continue
            self.taken.add(name)
            if name not in self._where:
                self.left_out.append(f'"{name}" is missing')
                continue
            checkpoint, saved = self._where[name]
            shape = _checkpoint_tensors.shape_of(saved, buffer.dtype)
            is_resizable = name in elastic or sharding.buffers.is_resizable(name, buffer)
            is_placeholder = is_ordinary and buffer.numel() <= 1
            if shape is None or not (shape == buffer.shape or is_resizable or is_placeholder):
                self.left_out.append(f'"{name}" has another shape or type')
            else:
                self.buffers[name] = _checkpoint_tensors.read(checkpoint, saved, buffer.dtype)
        # A module may have had None in the place of such a buffer.
        for name in elastic:
            if name not in present and sharding.buffers.has_empty_slot(sharding.model, name):
                self.taken.add(name)
                self.buffers[name] = _checkpoint_tensors.read_as_saved(*self._where[name])

    def _read_widened(self, sharding: Sharding) -> None:
        for info in sharding.infos:
            name = next((name for name in info.names if name in self._where), None)
            if name is None or not _checkpoint_tensors.is_widened(self._where[name][1], info.dtype):
                continue
            checkpoint, saved = self._where[name]
            if _checkpoint_tensors.shape_of(saved, info.dtype) == info.param.shape:
                self.taken.update(info.names)
                is_root = sharding.comm.rank == 0
                read = functools.partial(_checkpoint_tensors.read, checkpoint, saved, info.dtype)
                self.frozen[info] = read() if is_root else None

    def _compare_names(self, sharding: Sharding) -> None:
        """With several checkpoints or engines, each engine is shown only its own part."""
        for info in sharding.infos:
            if self._where.keys().isdisjoint(info.names):
                self.left_out.append(f'"{info.name}" is missing')
        ours = self.taken.union(*(info.names for info in sharding.infos))
        self.left_out += [f'"{name}" is not in the model' for name in self._where.keys() - ours]

    def names_in(self, number: int) -> set[str]:
        return {param.name for param in self.checkpoints[number].params}


def _check_optimizers(path: object, drivers: list[OptimizerDriver], saved: dict[str, Any]) -> None:
    for driver, theirs in zip(drivers, saved.get("optimizers", ()), strict=False):
        ours = describe(driver)
        kinds = [(each["kind"], each["rule"], len(each["groups"])) for each in (ours, theirs)]
        if kinds[0] != kinds[1]:
            raise ArgumentError(
                f"{path} has the state of {theirs['kind']} with {len(theirs['groups'])} groups, "
                f"which does not fit this {ours['kind']} with {len(ours['groups'])}, or its "
                "partition. Pass no optimizer to load only the weights."
            )


def _engine_loads(
    engine_states: list[EngineState],
    folders: list[str],
    contents: _Contents,
    *,
    with_state: bool,
    strict: bool,
) -> list[tuple[EngineState, Callable[..., str]]]:
    """Each engine with a checkpoint that has something for it, and the call that loads that."""
    loads: list[tuple[EngineState, Callable[..., str]]] = []
    for number, engine_state in enumerate(engine_states):
        ours = {name for info in engine_state.infos for name in info.names}
        for index in [number] if with_state else range(len(folders)):
            skipped = set(contents.taken)
            if not with_state and len(engine_states) * len(folders) > 1:
                theirs = contents.names_in(index)
                shared = {n for e in engine_state.infos if theirs & set(e.names) for n in e.names}
                if not shared:
                    continue
                skipped |= (ours | theirs) - shared
            call = functools.partial(
                engine_state.engine.load,
                folders[index],
                strict=strict,
                weights_only=not with_state,
                skip=sorted(skipped),
                stream=engine_state.stream,
            )
            loads.append((engine_state, call))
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
    comm, engine_states, root = sharding.comm, sharding.engine_states, os.fspath(path)
    names = all_or_none(comm, lambda: sets.members(Path(root)) if comm.rank == 0 else None)
    folders = [os.path.join(root, name) for name in broadcast_object(comm, names) or ()] or [root]
    drivers = sharding.drivers if optimizer is not None else []
    if drivers and len(folders) != len(engine_states):
        raise ArgumentError(
            f"{path} has the state of {len(folders)} optimizers, not {len(engine_states)}"
        )

    contents = all_or_none(comm, lambda: _Contents(sharding, folders, strict))
    _check_optimizers(path, drivers, contents.saved)
    pairs = list(zip(drivers, contents.checkpoints, strict=False))
    finishers = all_or_none(comm, lambda: [s.rule.prepare_load(each) for s, each in pairs])
    loads = _engine_loads(engine_states, folders, contents, with_state=bool(drivers), strict=strict)
    if not loads:
        raise ArgumentError(f"no name in {path} is one of the model's")
    left_out = contents.left_out + [text for _, call in loads if (text := call(dry_run=True))]
    if left_out:
        warnings.warn(f"left out of {path}: {'; '.join(left_out)}", stacklevel=2)

    with sharding.loading():
        for engine_state, call in loads:
            call(verify_first=False)
            engine_state.grads.end_step()
            engine_state.grads.clear(zeroed=set())
        for info, values in contents.frozen.items():
            sharding.engine_state_of[info].assign_weights(info, values)
        sharding.buffers.restore(sharding.model, contents.buffers)
    for driver, finish in zip(drivers, finishers, strict=True):
        finish()
        driver.note_state_changed()
    for driver, theirs in zip(drivers, contents.saved.get("optimizers", ()), strict=False):
        driver.rule.set_common_state(theirs.get("common", {}))
        driver.load_settings(theirs["groups"])
    return contents.extra
