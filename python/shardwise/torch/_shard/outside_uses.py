"""Stage 3: operations on released parameters that autograd does not record, outside any call.

Each runs on whole copies of its parameters, which this rank reads alone. What the program writes to
a copy counts in this rank's passes at once, and reaches the shards in the next step or save.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._tensors import copy_of
from .engine_state import EngineState
from .params import ParamInfo
from .released import is_released

# These give out the memory in a way that keeps no tensor alive.
_PINNING = {"data_ptr", "untyped_storage", "storage"}
_NOT_RECORDED = {*_PINNING, "detach", "numpy", "tolist", "item", "equal", "__array__", "__dlpack__"}


def is_recorded(func: Any, tensors: list[Tensor]) -> bool:
    """Whether autograd may record an operation on these tensors."""
    is_data = getattr(func, "__self__", None) is _compat.data_property
    if is_data or getattr(func, "__name__", "") in _NOT_RECORDED:
        return False
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class OutsideUses:
    def __init__(self, engine_states: list[EngineState]) -> None:
        # By each parameter's `id`.
        self.places: dict[int, tuple[EngineState, ParamInfo]] = {
            id(info.param): (owner, info) for owner in engine_states for info in owner.infos
        }

    def has(self, tensor: object) -> bool:
        return id(tensor) in self.places and is_released(tensor)

    def whole(self, param: Tensor, *, pins: bool = False) -> Tensor:
        owner, info = self.places[id(param)]
        return owner.wholes.get(info, pins=pins)

    def snapshot(self, param: Tensor) -> Tensor:
        """Returns a copy of a parameter's values on the CPU."""
        owner, info = self.places[id(param)]
        whole = owner.wholes.peek(info)
        if whole is None:
            return owner.read(info, "weights").cpu()
        return copy_of(whole, "cpu", whole.dtype)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and self.has(args[0]):
            return self._assign(args[0], args[1])
        if name == "detach" and _compat.is_listing_names():
            return torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        if name == "detach" and _compat.is_making_state_dict():  # A GPU might not hold it all.
            owner, info = self.places[id(args[0])]
            return owner.wholes.get(info, on_host=True).cpu()
        params = {id(each): each for each in _compat.tree_leaves((args, kwargs)) if self.has(each)}
        places = {key: self.places[key] for key in params}
        new = [key for key, (owner, info) in places.items() if info not in owner.wholes]
        wholes = {key: self.whole(param, pins=name in _PINNING) for key, param in params.items()}
        result = _call_with(wholes, func, args, kwargs)
        written = {key for key, whole in wholes.items() if _compat.version_of(whole) > 0}
        # An operation in place returns its operand, which must be the parameter itself.
        result = next((params[key] for key in wholes if wholes[key] is result), result)
        wholes.clear()
        with _compat.without_subclass_function():
            torch.autograd.graph.increment_version([params[key] for key in written])
        # A collective writes without moving the version counter.
        if not getattr(func, "__module__", None) or "distributed" not in func.__module__:
            for owner, info in (places[key] for key in new if key not in written):
                owner.wholes.forget_unless_in_use(info)
        return result

    def _assign(self, param: Tensor, values: Tensor) -> None:
        owner, info = self.places[id(param)]
        owner.check_form(info, values)
        owner.wholes.put(info, values)

    def link_view(self, view: Tensor, info: ParamInfo, offset: int) -> Tensor:
        """Returns the same view of a whole copy. It starts `offset` elements into the parameter."""
        whole = self.whole(info.param)
        return whole.as_strided(view.shape, view.stride(), int(whole.storage_offset()) + offset)


def _call_with(wholes: dict[int, Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = _compat.tree_map_only(Tensor, lambda t: wholes.get(id(t), t), (args, kwargs))
    return func(*args, **kwargs)
