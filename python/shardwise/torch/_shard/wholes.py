"""Whole copies of sharded tensors, which one rank makes for itself when the program touches them.

The program gets plain tensors, and may keep them and write to them at any time, through any view.
So a copy stays for as long as the program has a view of it, or it differs from the shards. Its
owner takes the changes at the next call that all ranks make, and refreshes it when the shards
change.
"""

from collections.abc import Callable, Container, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .. import _compat
from .._tensors import bytes_of, copy_into, dense

K = TypeVar("K", bound=Hashable)
_HOST = torch.device("cpu")


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    alike = one.dtype == other.dtype and one.shape == other.shape
    return alike and torch.equal(bytes_of(one).to(other.device), bytes_of(other))


class _Copy:
    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.values = values
        # Where the program expects it. It lies on the CPU while the program has no view of it.
        self.device = device
        # Whether it is known to have differed from the shards.
        self.has_changed = False
        # Whether the program may have its address, which no count of references shows.
        self.is_pinned = False

    @property
    def is_in_use(self) -> bool:
        return self.is_pinned or _compat.count_users(self.values.untyped_storage()) > 1


class Wholes(Generic[K]):
    def __init__(self, read: Callable[[K], Tensor]) -> None:
        """`read` makes a new tensor from the shards. It must not keep the owner of this alive."""
        self._read_shards = read
        self._copies: dict[K, _Copy] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._copies

    def __bool__(self) -> bool:
        return bool(self._copies)

    def _read(self, key: K) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self._read_shards(key)

    def get(self, key: K, *, on_host: bool = False, pins: bool = False) -> Tensor:
        """Returns a view of the copy, and makes that if there is none."""
        if key not in self._copies:
            self.tidy()
            values = self._read(key)
            self._copies[key] = _Copy(values, values.device)
        copy = self._copies[key]
        copy.is_pinned |= pins
        with torch.inference_mode(False):
            if not on_host or not copy.is_in_use:
                copy.values = copy.values.to(_HOST if on_host else copy.device)
            return copy.values.data

    def peek(self, key: K) -> Tensor | None:
        """Returns the copy on whatever device it is, for a moment's use."""
        return self._copies[key].values if key in self._copies else None

    def put(self, key: K, values: Tensor) -> None:
        """Makes `values` themselves the copy. Views of an earlier one keep what they have."""
        with torch.inference_mode(False):
            values = values.clone() if values.is_inference() else dense(values.data)
        self._copies[key] = _Copy(values, values.device)
        self._copies[key].has_changed = True

    def forget(self, key: K) -> None:
        self._copies.pop(key, None)

    def forget_unless_in_use(self, key: K) -> None:
        """For a copy that is known to be unchanged."""
        if key in self._copies and not self._copies[key].is_in_use:
            del self._copies[key]

    def move_to(self, other: "Wholes[K]", new_keys: dict[K, K]) -> None:
        for key in new_keys.keys() & self._copies.keys():
            other._copies[new_keys[key]] = self._copies.pop(key)

    def is_changed(self, key: K) -> bool:
        """Whether there is a copy that differs from the shards."""
        copy = self._copies.get(key)
        if copy is not None:
            copy.has_changed = not have_same_bits(copy.values, self._read(key))
        return copy is not None and copy.has_changed

    def changed(self) -> dict[K, Tensor]:
        return {key: copy.values for key, copy in self._copies.items() if self.is_changed(key)}

    def tidy(self) -> None:
        """Frees the copies that are no longer needed, and moves the unused rest to the CPU."""
        for key, copy in list(self._copies.items()):
            if copy.has_changed and copy.values.device == _HOST or copy.is_in_use:
                continue
            if copy.has_changed or self.is_changed(key):
                with torch.inference_mode(False):
                    copy.values = copy.values.to(_HOST)
            else:
                del self._copies[key]

    def refresh(self, keys: Container[K] | None = None) -> None:
        """Follows a change of the shards, of which all earlier changes to the copies were part."""
        for key, copy in list(self._copies.items()):
            if keys is not None and key not in keys:
                continue
            copy.has_changed = copy.is_pinned = False
            if copy.is_in_use:
                copy_into(copy.values, self._read(key))
            else:
                del self._copies[key]
