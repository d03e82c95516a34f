"""PEFT's wrappers: how they rename a base model's tensors, and how adapters are initialized."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ...errors import ArgumentError
from .._state_dicts import live_state
from . import compat

# What PEFT puts into the names of the modules that it wraps.
_WRAPPERS = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.\w+)\.")


def base_of(model: Any) -> nn.Module:
    """Returns the model that PEFT has wrapped, or else the model itself."""
    base: nn.Module = model.get_base_model() if compat.is_peft_model(model) else model
    return base


def parts_of(layer: Any) -> Iterator[nn.Module]:
    """Yields the modules that PEFT has added to an adapted layer."""
    for name in (*layer.adapter_layer_names, *layer.other_param_names):
        if isinstance(holder := getattr(layer, name, None), nn.Module):
            yield from holder.modules()


def base_tensors(base: nn.Module) -> dict[str, list[Tensor]]:
    """Returns a model's state without adapters, under the names that it had before PEFT.

    A name has several tensors if PEFT trains a copy of its module.
    """
    added = {
        id(tensor)
        for layer in filter(compat.is_adapted_layer, base.modules())
        for part in parts_of(layer)
        for tensor in (*part.parameters(), *part.buffers())
    }
    is_adapted = hasattr(base, "peft_config") or bool(added)
    tensors: dict[str, list[Tensor]] = {}
    for name, value in live_state(base).items():
        if isinstance(value, Tensor) and id(value) not in added:
            tensors.setdefault(_WRAPPERS.sub("", name) if is_adapted else name, []).append(value)
    return tensors


def refuse_on_meta(kind: str) -> ArgumentError:
    return ArgumentError(
        f"PEFT's {kind} is on the meta device, where it has lost its first values. Shardwise can "
        "make those of LoRA without DoRA, if init_lora_weights is True, False or 'gaussian'. For "
        "others, use shardwise.transformers.from_pretrained, or pass a param_init_fn."
    )


def initializer(layer: Any, configs: dict[str, Any]) -> Callable[[], None]:
    """Returns a function that gives a layer's adapters the first values that PEFT would."""
    if not compat.is_lora_layer(layer):
        raise refuse_on_meta(type(layer).__module__.removeprefix("peft.tuners.").split(".")[0])
    for name in layer.r:
        if configs[name].init_lora_weights not in (True, False, "gaussian") or layer.use_dora[name]:
            raise refuse_on_meta(f'adapter "{name}"')

    def initialize() -> None:
        for name in layer.r:
            if name in layer.lora_A:
                layer.lora_A[name].reset_parameters()
                layer.lora_B[name].reset_parameters()
            else:
                nn.init.normal_(layer.lora_embedding_A[name])
                nn.init.normal_(layer.lora_embedding_B[name])
            layer.reset_lora_parameters(name, configs[name].init_lora_weights)

    return initialize
