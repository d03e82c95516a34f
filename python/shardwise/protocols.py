"""What Shardwise asks of the objects that it is given."""

from concurrent.futures import Future
from typing import Any, Protocol

__all__ = ["Allocator", "Array", "Store", "Transport"]


class Allocator(Protocol):
    """A framework's allocator of device memory, for an engine's temporary buffers.

    With it neither the engine nor the framework holds free memory that the other lacks. It is
    called during the engine's calls, must order its memory with their stream, and must not call the
    engine. What `allocate` raises is raised by the engine's call.
    """

    def allocate(self, size: int, unit: int | None) -> int:
        """Allocates memory on the engine's device.

        Args:
            size: The number of bytes.
            unit: At stage 3, the unit whose weights will be gathered there. Otherwise it is None.

        Returns:
            The memory's address, which is a multiple of 16.
        """

    def release(self, address: int, unit: int | None) -> None:
        """Takes memory back. Work that is queued on the stream from now on may reuse it.

        Args:
            address: What `allocate` has returned.
            unit: The unit that `allocate` was given.
        """

    def trim(self) -> None:
        """Returns cached memory to the device, before the engine allocates some by itself."""


class Array(Protocol):
    """Any contiguous DLPack array: NumPy's, PyTorch's, CuPy's and so on.

    Those that Shardwise returns are views of its memory, for that library's `from_dlpack`.
    """

    def __dlpack__(self) -> Any: ...


class Store(Protocol):
    """A framework's key-value store, through which the ranks find each other.

    What its methods raise is raised by the constructor of the communicator.
    """

    def set(self, key: str, value: bytes) -> None:
        """Stores a value that all ranks can get, in place of any that the key has.

        Args:
            key: The value's name.
            value: The bytes to store.
        """

    def get(self, key: str) -> bytes | None:
        """Looks up a key, without waiting for it.

        Args:
            key: The value's name.

        Returns:
            The value, or None if no rank has set it.
        """


class Transport(Protocol):
    """A framework's own messages, which then carry the host's collectives between machines.

    Messages are bytes, and those with the same two ranks and tag match in order. Any thread may
    call these methods, which must not wait for the other rank. If that rank is gone, they or their
    futures raise `ConnectionError` or `PeerError`.
    """

    def send(self, data: Array, to: int, tag: int) -> Future[Any]:
        """Starts to send a message.

        Args:
            data: The message, as an array of uint8 on the host.
            to: The rank that receives it.
            tag: The number that the matching `receive` has.

        Returns:
            A future that is done once `data` is no longer needed.
        """

    def receive(self, data: Array, source: int, tag: int) -> Future[Any]:
        """Starts to receive a message.

        Args:
            data: The array of uint8 on the host to fill, which has the message's size.
            source: The rank that sends it.
            tag: The number that the matching `send` has.

        Returns:
            A future that is done once `data` holds the message.
        """
