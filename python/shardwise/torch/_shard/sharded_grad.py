"""The stand-in that `param.grad` is while the gradient is in the engine, reduced and sharded.

With None there, clipping and unscaling by PyTorch's own functions would silently do nothing, and
`model.zero_grad()` would go unnoticed. The stand-in is a tensor with the parameter's shape and no
memory, so every operation on it comes to `__torch_dispatch__`:

- Zeroing only sets a flag, which `GradState.detect_clearing` finds later.
- Scaling and clamping by a number are done to this rank's shard.
- A norm is computed from all ranks' shards, for all parameters in one collective.
- Anything else needs the whole gradient, and is an error.
"""

import weakref
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ...errors import OrderError
from .. import _compat
from .params import ParamInfo

aten = torch.ops.aten
_EDITS = (aten.mul_, aten.div_, aten.clamp_, aten.clamp_min_, aten.clamp_max_)
_LIST_EDITS = (_compat.foreach_mul_, _compat.foreach_clamp_min_, _compat.foreach_clamp_max_)
_KEEP_ZERO = (aten.mul_, aten.div_, _compat.foreach_mul_)


class GradOwner(Protocol):
    """What a stand-in needs of the `GradState` that has made it."""

    trained: list[ParamInfo]
    unscaled: set[ParamInfo]
    stand_ins: dict[ParamInfo, "ShardedGradient"]

    @property
    def is_measured(self) -> bool: ...
    def norm(self) -> Tensor: ...
    def norms(self, order: float) -> Tensor: ...
    def unscale(self, scale: Tensor) -> None: ...
    def shards_to_edit(self, gradients: list["ShardedGradient"], operands: Any) -> list[Tensor]: ...


@_compat.supports_foreach
class ShardedGradient(Tensor):
    """Stands in for the gradient of `owner.trained[position]`."""

    # A weak proxy, since the collector does not see what a parameter holds as its gradient.
    owner: GradOwner
    position: int
    # Set by zero_grad(set_to_none=False).
    is_zeroed: bool

    __torch_function__ = _compat.no_torch_function

    def __new__(cls, owner: GradOwner, position: int) -> Self:
        param = owner.trained[position].param
        self: Self = _compat.make_wrapper_subclass(
            cls, param.shape, dtype=param.dtype, device=param.device
        )
        self.owner, self.position, self.is_zeroed = weakref.proxy(owner), position, False
        return self

    def __init__(self, owner: GradOwner, position: int) -> None:
        """Takes the arguments of `__new__`, which has done the work."""

    def checked_info(self) -> ParamInfo:
        """Returns the parameter, unless the program has kept this stand-in past a clearing."""
        info = self.owner.trained[self.position]
        if self.owner.stand_ins.get(info) is not self:
            raise OrderError(f'this gradient of "{info.name}" has been cleared')
        return info

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGradient({self.owner.trained[self.position].name!r})"

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the parameter has no gradient."""

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `grad.data /= n` assigns the stand-in itself.
            raise OrderError("a sharded gradient cannot be replaced, but only be changed in place")

    def detach(self) -> Tensor:
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, first, rest, kwargs = func.overloadpacket, args[0], args[1:], kwargs or {}
        if op is aten.zero_:
            first.is_zeroed = True
            return first
        if op is _compat.foreach_unscale_:
            return _unscale(first, *rest)
        if op is _compat.foreach_zero_:
            for gradient in first:
                gradient.zero_()
            return None
        if op is _compat.foreach_norm:
            return _norms(first, *rest, **kwargs)
        if op in _LIST_EDITS and not isinstance(rest[0], list):
            return _edit_list(func, first, rest[0])
        if isinstance(first, cls) and all(map(_is_scalar, rest)):
            if op is aten.linalg_vector_norm and not any(rest[1:]):
                return _norms([first], rest[0] if rest else 2, kwargs.get("dtype"))[0]
            if op in _EDITS:
                for shard in _shards_to_edit(op, [first], (*rest, *kwargs.values())):
                    func(shard, *(_on_device_of(shard, each) for each in rest), **kwargs)
                return first
        raise OrderError(
            f"{func} needs a whole gradient, but this one is sharded. It can be zeroed, scaled, "
            "clamped and measured by its norm; shardwise.torch.full_grad() gives all of it."
        )


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Tensor | list) or (type(value) is Tensor and value.ndim == 0)


def _on_device_of(shard: Tensor, operand: Any) -> Any:
    return operand.to(shard.device) if isinstance(operand, Tensor) else operand


# PyTorch's clipping and unscaling pass lists, which take only a few launches for each optimizer.
# A list may also hold plain gradients, which the program has assigned.


def _by_owner(gradients: list[Tensor]) -> list[list[ShardedGradient]]:
    groups: dict[int, list[ShardedGradient]] = {}
    for gradient in gradients:
        if isinstance(gradient, ShardedGradient):
            groups.setdefault(id(gradient.owner), []).append(gradient)
    return list(groups.values())


def _plain(gradients: list[Tensor]) -> list[Tensor]:
    return [gradient for gradient in gradients if not isinstance(gradient, ShardedGradient)]


def _shards_to_edit(op: Any, gradients: list[ShardedGradient], operands: Any) -> list[Tensor]:
    """Returns the shards of one owner's gradients, without zeroed ones that `op` leaves zero."""
    changed = [each for each in gradients if not (each.is_zeroed and op in _KEEP_ZERO)]
    return changed[0].owner.shards_to_edit(changed, operands) if changed else []


def _edit_list(func: Any, gradients: list[Any], operand: Any) -> None:
    lists = [_shards_to_edit(func.overloadpacket, each, [operand]) for each in _by_owner(gradients)]
    for tensors in filter(None, [*lists, _plain(gradients)]):
        func(tensors, _on_device_of(tensors[0], operand))


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Does the unscaling of PyTorch's `GradScaler`, which passes one list for each type.

    If the norm is yet to be measured, the first list has the engine unscale all gradients, so that
    it knows how low the scale has fallen. `owner.unscaled` keeps them from being unscaled twice.
    """
    for group in _by_owner(gradients):
        owner = group[0].owner
        if not owner.is_measured:
            owner.unscale(inverse.reciprocal())
            owner.unscaled = set(owner.trained)
        found_inf.masked_fill_(~owner.norm().isfinite(), 1)
        scaled = [each for each in group if each.checked_info() not in owner.unscaled]
        owner.unscaled -= {each.checked_info() for each in group}
        _edit_list(_compat.foreach_mul_.Tensor, scaled, inverse.view(()))
    if plain := _plain(gradients):
        _compat.foreach_unscale_(plain, found_inf, inverse)


def _norms(
    gradients: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    found = {id(g): torch.linalg.vector_norm(g, order, dtype=dtype) for g in _plain(gradients)}
    for group in _by_owner(gradients):
        measured = []
        for each in group:
            if each.is_zeroed:
                found[id(each)] = torch.zeros((), dtype=dtype or torch.float32, device=each.device)
            else:
                each.checked_info()
                measured.append(each)
        if measured:
            norms = group[0].owner.norms(order).to(dtype or torch.float32, copy=True)
            found.update((id(each), norms[each.position]) for each in measured)
    return [found[id(each)] for each in gradients]
