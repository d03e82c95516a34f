"""Hashes the weights that a training starts from, and those of the other models that it uses."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..torch._frameworks import find_sharding
from .hashing import hash_of

_SAMPLED_BLOCKS = 64


def origin_of(name: str) -> str:
    """Returns a model's name on the Hub, or a hash of blocks from all over its weight files.

    A folder's path does not tell: it may move, and many trainings have a `checkpoint-500`.
    """
    if not os.path.isdir(name):
        return name
    checksum = 0
    for path in sorted(Path(name).glob("*model*.safetensors")) or sorted(
        Path(name).glob("*model*.bin")
    ):
        with path.open("rb") as file:
            for block in range(_SAMPLED_BLOCKS):
                file.seek(path.stat().st_size * block // _SAMPLED_BLOCKS)
                checksum = zlib.crc32(file.read(4096), checksum)
    return f"{checksum:08x}"


def hash_tensors(tensors: Iterable[Tensor], most_elements: int = 1 << 16) -> str:
    """Hashes evenly spaced elements of each tensor that has its values at hand."""
    checksums = []
    for each in tensors:
        is_plain = type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        if is_plain and not (each.is_meta or each.is_quantized):
            elements = each.detach().flatten()[:: each.numel() // most_elements + 1]
            copy = torch.empty(len(elements), dtype=each.dtype, device="cpu").copy_(elements)
            checksums.append(zlib.crc32(copy.view(torch.uint8).numpy().data))
    return hash_of(checksums)


def hash_model(model: nn.Module) -> str:
    """Hashes a model that is not trained, such as a teacher."""
    if name := getattr(getattr(model, "config", None), "name_or_path", ""):
        return hash_of((origin_of(name), hash_start(model)))
    return "" if find_sharding(model) else hash_tensors((*model.parameters(), *model.buffers()))


def hash_all(model: nn.Module) -> str:
    """Hashes a few elements of every weight, if the model still has them."""
    tensors = () if find_sharding(model) else (*model.parameters(), *model.buffers())
    return hash_tensors(tensors, _SAMPLED_BLOCKS)


def hash_start(model: nn.Module) -> str:
    """Hashes those weights that show whether others have been loaded into a model.

    Most weights start random, so they may differ between two runs of one training. Those of norms,
    LoRA's second matrices and the buffers of losses do not.
    """
    if find_sharding(model):
        return ""
    telling: list[Tensor] = []
    for name, module in model.named_modules():
        if "Norm" in type(module).__name__ or "lora_B." in name:
            telling += module.parameters(recurse=False)
        if "Norm" in type(module).__name__ or "Loss" in type(module).__name__:
            telling += module.buffers(recurse=False)
    return hash_tensors(telling)
