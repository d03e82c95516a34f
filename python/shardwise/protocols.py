"""What Shardwise asks of the objects that it is given."""

from concurrent.futures import Future
from typing import Any, Protocol

__all__ = ["Array", "Store", "Transport"]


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
    call these methods, which must not wait for the other rank.
    """

    def send(self, data: Array, to: int, tag: int) -> Future[Any]: ...

    def receive(self, data: Array, source: int, tag: int) -> Future[Any]: ...
