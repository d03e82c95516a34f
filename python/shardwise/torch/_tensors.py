"""Converts between PyTorch's tensors and the contiguous arrays that the library takes."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._core import Communicator
from ..errors import ArgumentError
from . import _compat

T = TypeVar("T")
TRAINABLE = (torch.float32, torch.bfloat16, torch.float16)
# The types that the library's collectives can reduce.
NATIVE = (*TRAINABLE, torch.float64, torch.int64, torch.int32, torch.uint8)
_UNSET_BYTE = 0xA5
# PyTorch has few kernels for these, or DLPack has no code, so they are copied and sent as bytes.
_OPAQUE = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype.itemsize == 1
} - {torch.uint8, torch.int8, torch.bool}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored_as(dtype: torch.dtype, shape: torch.Size) -> tuple[str, list[int]]:
    """Returns the library's type and shape for a tensor. Plain bits count as unsigned integers."""
    name = name_of(dtype)
    if dtype == torch.float4_e2m1fn_x2:
        return "float4_e2m1fn", [*shape[:-1], 2 * shape[-1]] if shape else [2]
    if name.startswith("bits") or (dtype in _OPAQUE and not dtype.is_floating_point):
        name = f"uint{8 * dtype.itemsize}"
    return name, list(shape)


def copyable(tensor: Tensor) -> Tensor:
    """Returns a view of the tensor in a type that every release of PyTorch copies and exports."""
    return tensor.view(torch.uint8) if tensor.dtype in _OPAQUE else tensor


def copy_of(tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    if dtype in _OPAQUE and tensor.dtype == dtype and is_strided(tensor):
        return copyable(tensor.detach()).to(device, copy=True).view(dtype)
    return tensor.detach().to(device, dtype, copy=True)


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns a tensor's bytes in a row: a view if the tensor is dense, and otherwise a copy."""
    return copyable(dense(tensor.detach())).reshape(-1).view(torch.uint8)


def widened(dtype: torch.dtype) -> torch.dtype:
    """Returns a type in `NATIVE` that holds the values of any type that is not complex."""
    if dtype in NATIVE:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.uint8 if dtype == torch.bool else torch.int64


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def stream_of(device: torch.device) -> int | None:
    """Returns the address of the device's current CUDA stream, or None for the CPU."""
    stream = current_stream(device)
    return None if stream is None else stream.cuda_stream


def is_strided(value: object) -> bool:
    """Whether `value` is an ordinary tensor, and not a sparse or quantized one."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def with_memory(value: T) -> T:
    """Returns a whole view of a sharded gradient or weight, and anything else as it is."""
    whole = getattr(type(value), "shardwise_whole", None)
    return value if whole is None else cast(T, whole(value))


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor itself if its memory is its values in order, or else such a copy."""
    if type(tensor) is not Tensor:
        tensor = with_memory(tensor)
    if tensor.layout != torch.strided:
        return tensor.detach().to_dense().contiguous()
    if tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj():
        return tensor
    return copyable(tensor.detach().resolve_conj().resolve_neg()).contiguous().view(tensor.dtype)


def export(tensor: Tensor) -> Any:
    """Exports a dense tensor for one call, several times as fast as `Tensor.__dlpack__` does."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ArgumentError(
            f"a {type(tensor).__name__} has no memory of its own: pass a plain tensor"
        )
    return torch.utils.dlpack.to_dlpack(copyable(tensor))


def gather_rows(comm: Communicator, own: Tensor) -> Tensor:
    """Returns every rank's `own`, stacked. Collective, and queued on a GPU's current stream."""
    rows = own.new_empty(comm.size, *own.shape)
    comm.all_gather(export(own), export(rows), stream=stream_of(own.device))
    return rows


def copy_into(target: Tensor, values: Tensor) -> None:
    """Copies `values`, or their bytes, into `target`, even if that is a leaf or for inference."""
    if values is target:
        return
    with torch.inference_mode():
        if values.dtype in (target.dtype, torch.uint8):
            target, values = copyable(target), copyable(values)
        target.copy_(values.reshape(target.shape))


def rebind(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor other memory, also from the meta device. It stays the same object."""
    if not tensor.is_meta:
        tensor.data = values
        return
    other = _compat.make_subclass(type(tensor), values, tensor.requires_grad)
    other.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, other)


def unset(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns memory for a meta tensor, with NaN or a pattern that `is_unset` recognizes."""
    if dtype.is_floating_point and dtype not in _OPAQUE:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    marks = torch.full(
        [shape.numel() * dtype.itemsize], _UNSET_BYTE, dtype=torch.uint8, device=device
    )
    return marks.view(dtype).view(shape)


def is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() and tensor.dtype not in _OPAQUE:
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((bytes_of(tensor) == _UNSET_BYTE).all())
