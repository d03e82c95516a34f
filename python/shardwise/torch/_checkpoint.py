"""Checkpoints of a model and its optimizers, which load on any number of ranks and at any stage.

With one optimizer it is the engine's checkpoint. With several, each has one in a folder inside, and
a file that is replaced last names those folders.
"""

import json
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .._core import Checkpoint
from ..errors import ArgumentError, Error, FileError, OrderError
from ._optimizer import ShardedOptimizer, Stepper, settings_in
from ._part import Phase
from ._shard import Sharding, sharding_of
from ._tensors import from_bytes, share, to_bytes
from ._weights import load_rest

Optimizers = ShardedOptimizer | Sequence[ShardedOptimizer] | None
_INDEX = "optimizers.json"
_PREFIX = "optimizer-"


def _sharding(model: nn.Module, optimizer: Optimizers) -> Sharding:
    sharding = sharding_of(model)
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    if optimizer is not None and [getattr(o, "_stepper", None) for o in given] != sharding.steppers:
        raise ArgumentError("optimizer must be what shard() returned for this model")
    sharding.prepare()
    return sharding


def _on_rank_0(sharding: Sharding, action: Callable[[], Any]) -> Any:
    """Its result, or its failure, on every rank."""
    outcome = None, None
    try:
        outcome = (action() if sharding.comm.rank == 0 else None), None
    except Exception as error:
        outcome = None, error if isinstance(error, Error) else FileError(str(error))  # type: ignore[assignment]
    result, failure = share(sharding.comm, outcome)
    if failure is not None:
        raise failure
    return result


def _packed(extra: object) -> bytes:
    """What could not be loaded later is refused now."""
    try:
        data = to_bytes(extra)
        from_bytes(data)
    except Exception as error:
        raise ArgumentError(
            "a checkpoint takes only what torch.load(weights_only=True) reads, such as "
            f"state_dicts: {error}"
        ) from error
    return data


def _describe(stepper: Stepper) -> dict[str, Any]:
    return {
        "kind": type(stepper.plain).__name__,
        "rule": type(stepper.rule).__name__,
        "groups": settings_in(stepper.plain.param_groups),
    }


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    keep_last: int | None = None,
    background: bool = False,
) -> None:
    """Saves to a folder that all ranks share. Collective, between steps.

    Whenever a save stops, the folder holds the whole of the old checkpoint or of the new one. The
    optimizers' state is always in it. `extra` is rank 0's plain data, which `load` returns.
    """
    sharding = _sharding(model, optimizer)
    if any(part.phase is not Phase.EMPTY for part in sharding.parts):
        raise OrderError("a checkpoint holds no gradients: call step() or zero_grad() first")
    rest = sharding.buffers.stage()
    steppers = [_describe(stepper) for stepper in sharding.steppers]
    common = {"torch": _packed({"extra": extra, "rest": rest, "optimizers": steppers})}

    def save_part(number: int, folder: Path) -> None:
        part = sharding.parts[number]
        blobs, own = sharding.steppers[number].rule.blobs() if steppers else ({}, {})
        part.engine.save(
            folder,
            blobs=blobs | common if number == 0 else blobs,
            rank_blobs=own,
            keep_last=keep_last,
            background=background,
            stream=part.stream,
        )

    root = Path(path)
    if len(sharding.parts) == 1:
        if _on_rank_0(sharding, (root / _INDEX).exists):  # A load would go on finding that one.
            raise ArgumentError(f"{path} has a checkpoint of several optimizers: save elsewhere")
        return save_part(0, root)
    if keep_last is not None or background:
        raise ArgumentError("keep_last and background are for a model with one optimizer")
    token = share(sharding.comm, uuid.uuid4().hex)
    folders = [f"{_PREFIX}{number}-{token}" for number in range(len(sharding.parts))]
    for number, folder in enumerate(folders):
        save_part(number, root / folder)
    _on_rank_0(sharding, lambda: _commit(root, folders))


def _commit(root: Path, folders: list[str]) -> None:
    draft = root / f"{_INDEX}.draft"
    with draft.open("w") as file:
        json.dump({"folders": folders}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(root / _INDEX)
    descriptor = os.open(root, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    for old in root.glob(f"{_PREFIX}[0-9]*-{'[0-9a-f]' * 32}"):
        if old.name not in folders:
            shutil.rmtree(old, ignore_errors=True)


def _folders(root: Path) -> list[Path]:
    if not (root / _INDEX).exists():
        return [root]
    return [root / Path(name).name for name in json.loads((root / _INDEX).read_text())["folders"]]


def wait_for_save(model: nn.Module) -> None:
    """Waits for a save in the background, and raises its failure."""
    sharding_of(model).parts[0].engine.wait_for_save()


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> Any:
    """Loads a checkpoint, or safetensors weights, and returns its `extra`. Collective.

    With no optimizer only the weights are loaded. Unless it is strict, what does not fit is left
    out, with a warning.
    """
    sharding = _sharding(model, optimizer)
    wait_for_save(model)
    folders = _on_rank_0(sharding, lambda: _folders(Path(path)))
    parts = sharding.parts
    is_matched = len(folders) == len(parts)
    if optimizer is not None and not is_matched:
        raise ArgumentError(f"{path} has the state of {len(folders)} optimizers, not {len(parts)}")
    checkpoints = [Checkpoint(folder) for folder in folders]
    saved = from_bytes(checkpoints[0].blob("torch") or to_bytes({}))

    steppers = sharding.steppers if optimizer is not None else []
    descriptions = saved.get("optimizers") or [None] * len(steppers)
    for stepper, theirs in zip(steppers, descriptions, strict=False):
        ours = _describe(stepper)
        if theirs and (theirs["kind"], theirs["rule"], len(theirs["groups"])) != (
            ours["kind"],
            ours["rule"],
            len(ours["groups"]),
        ):
            raise ArgumentError(
                f"{path} has the state of {theirs['kind']} with {len(theirs['groups'])} groups, "
                f"which does not fit this {ours['kind']} with {len(ours['groups'])}, or its "
                "partition. Pass no optimizer to load only the weights."
            )
    if len(folders) * len(parts) > 1 and strict:
        _check_names(sharding, checkpoints)
    finishers = [s.rule.prepare_load(c) for s, c in zip(steppers, checkpoints, strict=False)]

    sharding.buffers.stage()
    pairs = (
        zip(parts, folders, strict=True) if steppers else ((p, f) for p in parts for f in folders)
    )
    is_whole = bool(steppers) or len(folders) * len(parts) == 1
    try:
        for part, folder in pairs:
            left_out = part.engine.load(
                folder, strict=strict and is_whole, weights_only=not steppers, stream=part.stream
            )
            part.end_step()
            part.clear(zeroed=set())
            if left_out and is_whole:
                warnings.warn(f"left out of {folder}: {left_out}", stacklevel=2)
    finally:
        for part in parts:
            part.note_weights(part.entries)
    sharding.buffers.unstage()
    load_rest(sharding.model, saved.get("rest", {}))
    for stepper, theirs, finish in zip(steppers, descriptions, finishers, strict=False):
        finish()
        stepper.consolidated = None
        if theirs:
            stepper.load_settings(theirs["groups"])
    return saved.get("extra")


def _check_names(sharding: Sharding, checkpoints: list[Checkpoint]) -> None:
    """Each engine sees only its own part, so the whole is compared here, before any loads."""
    theirs = {param.name: param.shape for each in checkpoints for param in each.params}
    params = [param for part in sharding.parts for param in part.engine.params]
    ours = {param.name: param.shape for param in params}
    found = {param.tied_to or param.name for param in params if param.name in theirs}
    faults = [f"{p.name} is missing" for p in params if (p.tied_to or p.name) not in found]
    faults += [f"{name} is not in the model" for name in theirs if name not in ours]
    faults += [
        f"{name} has another shape" for name in ours if theirs.get(name, ours[name]) != ours[name]
    ]
    if faults:
        raise ArgumentError(f"the checkpoint does not fit: {'; '.join(faults)}")
