"""Gives an engine its temporary buffers from PyTorch's allocator."""

import torch
from torch import UntypedStorage

from .. import _compat
from .._tensors import current_stream

RELEASED = (
    "Shardwise has released these weights. A view of them has outlived its forward pass, or a "
    "backward pass has reached them other than through the outputs of their unit."
)


def is_needed(device: torch.device, stage: int) -> bool:
    """Whether an engine should use an `Allocator` in place of its own pools.

    On a GPU, PyTorch's cache and the pools would each keep free memory from the other. On the CPU
    the pools are faster, since fresh memory costs page faults. But stage 3 must point a storage at
    them, which PyTorch cannot do before 2.12.
    """
    return device.type == "cuda" or (stage == 3 and not _compat.CAN_SWAP_MEMORY)


class Allocator:
    """Implements `shardwise.protocols.Allocator`, on the current stream.

    The engine holds it where the collector cannot see, so it must not refer to the model.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # At stage 3, the storage of each unit's parameters. The unit is gathered straight into it.
        self.unit_storages: dict[int, UntypedStorage] = {}
        self._allocated: dict[int, tuple[UntypedStorage, torch.cuda.Stream | None]] = {}

    def allocate(self, size: int, unit: int | None) -> int:
        if unit is None:
            storage = UntypedStorage(size, device=self._device)
            address = storage.data_ptr()
        else:
            storage = self.unit_storages[unit]
            address = resize_unit(storage, size)
        self._allocated[address] = storage, current_stream(self._device)
        return address

    def release(self, address: int, unit: int | None) -> None:
        storage, origin = self._allocated.pop(address)
        stream = current_stream(self._device)
        if stream is not None and stream != origin:  # It returns to the cache of `origin`.
            _compat.allow_access(storage)
            tensor = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
            tensor.record_stream(stream)
        if unit is not None:
            resize_unit(storage, 0)

    def trim(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def resize_unit(storage: UntypedStorage, size: int) -> int:
    """Resizes a unit's storage and returns its address. It has no weights, so any use raises."""
    _compat.allow_access(storage)
    try:
        storage.resize_(size)
        return storage.data_ptr()
    finally:
        _compat.forbid_access(storage, RELEASED)
