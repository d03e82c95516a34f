"""The tensors that the package itself takes out of a checkpoint, and not through an engine."""

import torch
from torch import Tensor

from .._core import Checkpoint, Param
from ._tensors import NATIVE, TRAINABLE, bytes_of, export, name_of, stored_as, widened


def to_buffer(name: str, tensor: Tensor) -> Param:
    dtype, shape = stored_as(tensor.dtype, tensor.shape)
    values = bytes_of(tensor).cpu()
    return Param(name, values, shape=shape, dtype=dtype, role="buffer")


def is_widened(saved: Param, dtype: torch.dtype) -> bool:
    """Whether it is a tensor of this type as release 1.0 saved it: in a wider type, and a complex
    number as two reals. Consolidated files have the complex types that safetensors lacks so too.
    """
    return dtype not in NATIVE and saved.dtype == name_of(widened(dtype.to_real()))


def shape_of(saved: Param, dtype: torch.dtype) -> torch.Size | None:
    """As a tensor of this type, or None if it cannot be one."""
    shape = list(saved.shape)
    if saved.dtype == stored_as(dtype, torch.Size())[0]:
        is_packed = dtype == torch.float4_e2m1fn_x2
        return torch.Size([*shape[:-1], shape[-1] // 2] if is_packed else shape)
    if is_widened(saved, dtype) and dtype.is_complex:
        return torch.Size(shape[:-1]) if shape[-1:] == [2] else None
    is_cast = dtype in TRAINABLE and saved.dtype in map(name_of, TRAINABLE)
    return torch.Size(shape) if is_cast or is_widened(saved, dtype) else None


def read_as_saved(checkpoint: Checkpoint, saved: Param) -> Tensor:
    packed = torch.float4_e2m1fn_x2
    return read(checkpoint, saved, getattr(torch, saved.dtype, packed))


def read(checkpoint: Checkpoint, saved: Param, dtype: torch.dtype) -> Tensor:
    """On the CPU. `shape_of` has allowed it."""
    shape = shape_of(saved, dtype)
    assert shape is not None
    if saved.dtype == stored_as(dtype, shape)[0]:
        values = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        values = torch.empty(saved.shape, dtype=getattr(torch, saved.dtype), device="cpu")
    checkpoint.read(saved.name, export(bytes_of(values)))
    if dtype.is_complex and not values.is_complex():
        values = torch.view_as_complex(values)
    return values.to(dtype)
