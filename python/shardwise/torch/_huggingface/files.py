"""Finds and reads the weight files of a model on the Hugging Face Hub or in a folder."""

import os
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..._core import Checkpoint
from ...errors import FileError
from .._checkpoint_tensors import read_as_saved
from . import compat

# In the order in which `from_pretrained` looks for them. A variant goes into the braces.
_NAMES = (
    *("model{}.safetensors", "model.safetensors.index{}.json"),
    *("pytorch_model{}.bin", "pytorch_model.bin.index{}.json"),
)


class HubOptions(TypedDict, total=False):
    """The keywords of `from_pretrained` that choose the weights. They mean what they do there."""

    revision: str
    subfolder: str
    variant: str | None
    key_mapping: dict[str, str] | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool


@dataclass(frozen=True)
class Source:
    """Where a model's published weights are."""

    # A name on the Hub, a folder or a file.
    name: str
    options: HubOptions = field(repr=False)


def _find(source: Source) -> tuple[str, list[str]]:
    """Returns the file or the index that has the weights, and all weight files."""
    if os.path.isfile(source.name):
        path, folder, options = source.name, os.path.dirname(source.name) or ".", {}
    else:
        folder, options = source.name, dict[str, Any](source.options)
        options.pop("key_mapping", None)
        variant = options.pop("variant", None)
        names = [name.format(f".{variant}" if variant else "") for name in _NAMES]
        path = next(filter(None, (compat.find_file(folder, name, options) for name in names)), "")
        if not path:
            raise FileError(f"{source.name} has no {', '.join(names[:-1])} or {names[-1]}")
    return path, compat.shard_files(folder, path, options) if path.endswith(".json") else [path]


def _version_of(path: str) -> tuple[int, int] | None:
    """Returns what changes when a file is written or removed."""
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


class WeightFiles:
    """The stored tensors of a source, by name. Nothing is read until it is asked for."""

    def __init__(self, source: Source) -> None:
        try:
            self.path, files = _find(source)
            self._versions = {file: _version_of(file) for file in files}
            # Only from safetensors can an engine read just its shards.
            self.is_safetensors = not any(file.endswith((".bin", ".pt", ".pth")) for file in files)
            pickled = [] if self.is_safetensors else map(compat.map_pickled_weights, files)
            self._mapped = {name: tensor for each in pickled for name, tensor in each.items()}
        except FileError:
            raise
        except Exception as error:  # Each library on the way has its own.
            raise FileError(f"cannot open the weights of {source.name}: {error}") from error
        self._opened = Checkpoint(self.path) if self.is_safetensors else None
        self._params = {each.name: each for each in self._opened.params} if self._opened else {}
        self.names = [*self._params, *self._mapped]

    def describe(self, name: str) -> Tensor:
        """Returns a tensor of the stored shape on the meta device."""
        return torch.empty(tuple((self._params or self._mapped)[name].shape), device="meta")

    def require_unchanged(self) -> None:
        """Raises if a file is no longer the one that was opened, which may have been long ago."""
        for file, version in self._versions.items():
            if _version_of(file) != version:
                raise FileError(f"{file} has changed since from_pretrained, and before it was read")

    def read(self, name: str) -> Tensor:
        self.require_unchanged()
        if self._opened is None:
            return self._mapped[name]
        return read_as_saved(self._opened, self._params[name])
