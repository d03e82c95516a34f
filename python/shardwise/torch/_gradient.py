"""What `param.grad` is while the gradient is in the engine, reduced and sharded.

With None there, clipping and unscaling by PyTorch's own functions would silently do nothing, and
`model.zero_grad()` would go unnoticed. So the stand-in does what those functions ask of it, on the
shards, and refuses everything else.
"""

import weakref
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..errors import OrderError
from ._inventory import Entry

if TYPE_CHECKING:
    from ._part import Part

aten = torch.ops.aten
_ON_EACH_ELEMENT = (aten.mul_, aten.div_, aten.clamp_, aten.clamp_min_, aten.clamp_max_)


class ShardedGradient(Tensor):
    # Weak, since the collector does not see what a parameter holds as its gradient.
    part: "Part"
    position: int
    # Set by zero_grad(set_to_none=False).
    is_zeroed: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, part: "Part", index: int) -> Self:
        param = part.trained[index].param
        self = Tensor._make_wrapper_subclass(
            cls, param.shape, dtype=param.dtype, device=param.device
        )
        self.part, self.position, self.is_zeroed = weakref.proxy(part), index, False
        return self

    def __init__(self, part: "Part", index: int) -> None:
        pass

    @property
    def entry(self) -> Entry:
        entry = self.part.trained[self.position]
        if self.part.stand_ins.get(entry) is not self:
            raise OrderError(f'this gradient of "{entry.name}" has been cleared')
        return entry

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGradient({self.part.trained[self.position].name!r})"

    def __deepcopy__(self, memo: object) -> None:
        return None

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # As after `grad.data /= n`.
            raise OrderError("a sharded gradient cannot be replaced, but only be changed in place")

    def detach(self) -> Tensor:
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, first, rest, kwargs = func.overloadpacket, args[0], args[1:], kwargs or {}
        if op is aten._amp_foreach_non_finite_check_and_unscale_:
            found_inf, inverse = rest
            for gradient in first:
                found_inf.masked_fill_(~gradient.part.norm().isfinite(), 1)
                gradient._apply(aten.mul_.Tensor, inverse)
            return None
        if op in (aten._foreach_zero_, aten.zero_):
            for gradient in first if isinstance(first, list) else [first]:
                gradient.is_zeroed = True
            return None if isinstance(first, list) else first
        if op is aten._foreach_norm:
            return [gradient._norm(*rest, **kwargs) for gradient in first]
        if op is aten._foreach_mul_ and not isinstance(rest[0], list):
            for gradient in first:
                gradient._apply(aten.mul_.Tensor, rest[0])
            return None
        if isinstance(first, cls) and all(
            not isinstance(a, Tensor | list) or _is_scalar(a) for a in rest
        ):
            if op is aten.linalg_vector_norm and not any(rest[1:]):
                return first._norm(rest[0] if rest else 2, kwargs.get("dtype"))
            if op in _ON_EACH_ELEMENT:
                return first._apply(func, *rest, **kwargs)
        raise OrderError(
            f"{func} needs a whole gradient, but this one is sharded. It can be zeroed, scaled, "
            "clamped and measured by its norm; shardwise.torch.full_grad() gives all of it."
        )

    def _norm(self, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
        if self.is_zeroed:
            return torch.zeros((), dtype=dtype or torch.float32, device=self.device)
        return self.part.norm_of(self.entry, order).to(dtype or torch.float32)

    def _apply(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_zeroed and func.overloadpacket in (aten.mul_, aten.div_):
            return self
        shard = self.part.writable_gradient(self.entry)
        func(shard, *(a.to(shard.device) if isinstance(a, Tensor) else a for a in args), **kwargs)
        return self


def _is_scalar(value: object) -> bool:
    return type(value) is Tensor and value.ndim == 0
