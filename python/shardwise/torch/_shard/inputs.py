"""Mixed precision: a float input is rounded to the weights' type only where it meets them.

Rounding all inputs at the start would also round labels and time steps: 999 is 1000 in bf16. So
the model's pre-hook only marks them, as `WideInput`. An operation that has both a marked and a
16-bit operand runs in 16 bits if it is a product or has a weight, and otherwise in fp32.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .hooks import HookOwner
from .subclass import WatchedTensor, plain

_NARROW = (torch.bfloat16, torch.float16)
_WIDE = (torch.float32, torch.float64)
# Operations that are the reason for 16 bits, or that need all their operands in the weights' type.
_PRODUCT = re.compile("matmul|mm$|mv$|einsum|tensordot|linear|conv|attention|_norm$|lstm|gru|rnn")
# Operations that write to an operand, or take only a type, a shape or a graph from one.
_LEFT_ALONE = re.compile(r"[^_]_$|^__(i[a-z]+|set|setitem)__$|^(to|backward|grad)$|_as$|^new_")
_NOT_COMPUTED = torch.overrides.get_default_nowrap_functions()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(_compat.base_of(tensor), nn.Parameter)


def _in_one_type(name: str, operands: Any) -> Any:
    """Casts the operands of the operation `name` to one type, if some have 16 bits."""
    tensors = [each for each in _compat.tree_leaves(operands) if isinstance(each, Tensor)]
    narrow = [tensor for tensor in tensors if tensor.dtype in _NARROW]
    if not narrow or _LEFT_ALONE.search(name):
        return operands
    if _PRODUCT.search(name) or any(_is_weight(tensor) for tensor in narrow):
        return _compat.tree_map_only(WideInput, lambda t: t.to(narrow[0].dtype), operands)
    return _compat.tree_map_only(Tensor, lambda t: t.float() if t.dtype in _NARROW else t, operands)


def _marked(tensor: Tensor) -> Tensor:
    is_plain_and_wide = type(tensor) is Tensor and tensor.dtype in _WIDE
    is_dense = is_plain_and_wide and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.as_subclass(WideInput) if is_dense else tensor


class WideInput(WatchedTensor):
    """An fp32 or fp64 input, or what has been computed from one without any weight."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.without_subclass_function():
            args, kwargs = _in_one_type(getattr(func, "__name__", ""), (args, kwargs or {}))
        result = cls.run(func, types, args, kwargs)
        if isinstance(result, Tensor):
            return result if func in _NOT_COMPUTED else _marked(result)
        if type(result) in (tuple, list):
            return type(result)(_marked(r) if isinstance(r, Tensor) else r for r in result)
        return result


def _mark_inputs(caster: "InputCaster | None", _: nn.Module, args: Any, kwargs: Any) -> Any:
    return caster.mark((args, kwargs)) if caster else None


def _round_inputs(caster: "InputCaster | None", _: nn.Module, args: Any, kwargs: Any) -> Any:
    if caster is None:
        return None
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor and args[0].dtype not in _WIDE:
        return None
    return _compat.tree_map_only(Tensor, caster.rounded, (args, kwargs))


def _unmark_output(_: nn.Module, args: Any, output: Any) -> Any:
    return plain(output) if isinstance(output, WideInput) else None


class InputCaster(HookOwner):
    """Hooks a model so that its float inputs fit weights of the type `dtype`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        mark = functools.partial(_mark_inputs, self)
        self._hooks = [
            model.register_forward_pre_hook(mark, with_kwargs=True),
            model.register_forward_hook(_unmark_output),
        ]
        # PyTorch's layers also get what a model has made in an input's type, which has no mark.
        for module in model.modules():
            is_layer = type(module).forward.__module__.startswith("torch.nn.modules")
            if is_layer and any(p.dtype == dtype for p in module.parameters(recurse=False)):
                round_all = functools.partial(_round_inputs, self)
                self._hooks.append(module.register_forward_pre_hook(round_all, with_kwargs=True))

    def mark(self, inputs: Any) -> Any:
        """Marks the floats in `inputs`. Those that cannot have a mark are cast at once."""

        def one(tensor: Tensor) -> Tensor:
            if self._dtype in _NARROW:
                tensor = _marked(tensor)
            return tensor if isinstance(tensor, WideInput) else self.rounded(tensor)

        return _compat.tree_map_only(Tensor, one, inputs)

    def rounded(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in _WIDE + _NARROW:
            return tensor
        return (plain(tensor) if isinstance(tensor, WideInput) else tensor).to(self._dtype)
