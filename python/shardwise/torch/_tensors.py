"""Tensors as the library takes them."""

import io
from typing import Any

import torch
from torch import Tensor

from .._core import Communicator
from ..errors import ArgumentError
from . import _compat

TRAINABLE = (torch.float32, torch.bfloat16, torch.float16)
NATIVE = (*TRAINABLE, torch.float64, torch.int64, torch.int32, torch.uint8)
_MARK = 0xA5


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(dtype: torch.dtype) -> torch.dtype:
    """A type of the library that holds the values of a real one."""
    if dtype in NATIVE:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.uint8 if dtype == torch.bool else torch.int64


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def stream_of(device: torch.device) -> int | None:
    """The address of the current stream, on a GPU."""
    stream = current_stream(device)
    return None if stream is None else stream.cuda_stream


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if its memory is its values in order, or else such a copy."""
    if tensor.layout != torch.strided:
        return tensor.detach().to_dense().contiguous()
    if tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def export(tensor: Tensor) -> Any:
    """A dense tensor for one call. It is several times as fast as `Tensor.__dlpack__`."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ArgumentError(
            f"a {type(tensor).__name__} has no memory of its own: pass a plain tensor"
        )
    return torch.utils.dlpack.to_dlpack(tensor)


def store(target: Tensor, values: Tensor) -> None:
    """Copies, whatever autograd thinks of the target."""
    if values is target:
        return
    with torch.inference_mode():
        target.copy_(values.reshape(target.shape))


def to_bytes(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data: bytes, *, trusted: bool = False) -> Any:
    """Unless it is trusted, as a peer is and a file is not, it can hold only plain data."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not trusted)


def share(comm: Communicator, value: Any, root: int = 0) -> Any:
    """The root's object, on every rank."""
    device = torch.device(comm.device)
    data = bytearray(to_bytes(value) if comm.rank == root else b"")
    size = torch.tensor(len(data), device=device)
    comm.broadcast(export(size), root=root, stream=stream_of(device))
    comm.wait()
    data.extend(bytes(int(size) - len(data)))
    on_host = torch.frombuffer(data, dtype=torch.uint8)
    moving = on_host.to(device)
    comm.broadcast(export(moving), root=root, stream=stream_of(device))
    comm.wait()
    store(on_host, moving)
    return value if comm.rank == root else from_bytes(bytes(data), trusted=True)


def rebind(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor other memory, also from the meta device. It stays the same object."""
    if not tensor.is_meta:
        tensor.data = values
        return
    other = _compat.make_subclass(type(tensor), values, tensor.requires_grad)
    other.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, other)


def unset(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a meta tensor: NaN, or for other types a pattern that is as unlikely."""
    if dtype.is_floating_point:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    marks = torch.full([shape.numel() * dtype.itemsize], _MARK, dtype=torch.uint8, device=device)
    return marks.view(dtype).view(shape)


def is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((dense(tensor).reshape(-1).view(torch.uint8) == _MARK).all())
