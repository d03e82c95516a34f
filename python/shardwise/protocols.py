"""What Shardwise asks of the objects that it is given."""

from concurrent.futures import Future
from typing import Any, Protocol

__all__ = ["Allocator", "Array", "Store", "Transport"]


class Allocator(Protocol):
    """A framework's allocator of device memory, for an engine's temporary buffers.

    It is called during the engine's calls, and must order its memory with their stream. What
    `allocate` raises is raised by that call. `sw_allocator` in engine.h has the details.
    """

    def allocate(self, size: int, unit: int | None) -> int:
        """Returns the address of `size` bytes. `unit` is set if they are for its weights."""

    def release(self, address: int, unit: int | None) -> None: ...

    def trim(self) -> None:
        """Returns cached memory to the device."""


class Array(Protocol):
    """Any contiguous DLPack array: NumPy's, PyTorch's, CuPy's and so on.

    Those that Shardwise returns are views of its memory, for that library's `from_dlpack`.
    """

    def __dlpack__(self) -> Any: ...


class Store(Protocol):
    """A framework's key-value store, through which the ranks find each other.

    What its methods raise is raised by the constructor of the communicator.
    """

    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None:
        """Returns None, without waiting, if the key is not set."""


class Transport(Protocol):
    """A framework's own messages, which then carry the host's collectives between machines.

    Messages are bytes, and those with the same two ranks and tag match in order. Any thread may
    call these methods, which must not wait for the other rank. If that rank is gone, they or their
    futures raise `ConnectionError` or `PeerError`.
    """

    def send(self, data: Array, to: int, tag: int) -> Future[Any]: ...

    def receive(self, data: Array, source: int, tag: int) -> Future[Any]: ...
