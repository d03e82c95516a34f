"""Python objects as bytes, for checkpoints and for other ranks."""

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import errors
from .._core import Communicator
from .._secret import Signer
from ._tensors import copy_into, export, stream_of

T = TypeVar("T")


def to_bytes(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _numpy_makers() -> list[Any]:
    """Returns what unpickles NumPy's numbers and arrays, under the names of NumPy 1 and 2."""
    with contextlib.suppress(ImportError):
        import numpy

        kinds = {type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDUS"}
        functions = [each.__reduce__()[0] for each in (numpy.float64(), numpy.zeros(1))]
        renamed = [
            (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
            for function in functions
            for core in ("core", "_core")
        ]
        return [numpy.dtype, numpy.ndarray, *kinds, *renamed]
    return []


def from_bytes(data: bytes, *, trusted: bool = False) -> Any:
    """Reverses `to_bytes`. Unless the data is trusted, as a file never is, it must be plain."""
    known = torch.serialization.get_safe_globals()
    makers = _numpy_makers() if b"numpy" in data else []
    with torch.serialization.safe_globals([each for each in makers if each not in known]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not trusted)


def _broadcast_bytes(comm: Communicator, own: bytes, root: int) -> bytes:
    device = torch.device(comm.device)
    size = torch.tensor(len(own), device=device)
    comm.broadcast(export(size), root=root, stream=stream_of(device))
    comm.wait()
    data = bytearray(own or int(size))
    on_host = torch.frombuffer(data, dtype=torch.uint8)
    moving = on_host.to(device)
    comm.broadcast(export(moving), root=root, stream=stream_of(device))
    comm.wait()
    copy_into(on_host, moving)
    return bytes(data)


def broadcast_object(comm: Communicator, value: Any, root: int = 0) -> Any:
    """Returns the root's object on every rank. Across machines all but plain data needs a token."""
    signer, is_root = Signer(comm), comm.rank == root
    data = _broadcast_bytes(comm, signer.sign(to_bytes(value)) if is_root else b"", root)
    if signer.is_trusted:
        return value if is_root else from_bytes(signer.verified(data), trusted=True)
    try:
        return from_bytes(signer.unverified(data))
    except pickle.UnpicklingError:
        signer.require_trust("an object that is not plain data must go to the other ranks")
        raise


def all_or_none(comm: Communicator, action: Callable[[], T]) -> T:
    """Runs `action`. If it raises on any rank, this raises on all."""
    failure: errors.Error | None = None
    try:
        result = action()
    except OSError as error:
        failure = errors.FileError(str(error))
    except errors.FatalError:
        raise
    except errors.Error as error:
        failure = error
    device = torch.device(comm.device)
    first = torch.tensor(comm.size if failure is None else comm.rank, device=device)
    comm.all_reduce(export(first), op="min", stream=stream_of(device))
    comm.wait()
    if (rank := int(first)) == comm.size:
        return result
    kind, message = broadcast_object(comm, (type(failure).__name__, str(failure)), rank)
    kinds = {each.__name__: each for each in errors.Error.__subclasses__()}
    raise failure or kinds.get(kind, errors.Error)(f"on rank {rank}, {message}")
