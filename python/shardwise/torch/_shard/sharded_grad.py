"""What `param.grad` is while the gradient is in the engine, reduced and sharded.

With None there, clipping and unscaling by PyTorch's own functions would silently do nothing, and
`model.zero_grad()` would go unnoticed. So the stand-in does what those functions ask of it, on the
shards, and refuses everything else.
"""

import weakref
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ...errors import OrderError
from .. import _compat
from .params import ParamInfo

if TYPE_CHECKING:
    from .engine_state import EngineState

aten = torch.ops.aten
_ON_EACH_ELEMENT = (aten.mul_, aten.div_, aten.clamp_, aten.clamp_min_, aten.clamp_max_)
_ON_EACH_TENSOR = (_compat.foreach_mul_, _compat.foreach_clamp_min_, _compat.foreach_clamp_max_)
_KEEP_ZERO = (aten.mul_, aten.div_, _compat.foreach_mul_)


@_compat.supports_foreach
class ShardedGradient(Tensor):
    # Weak, since the collector does not see what a parameter holds as its gradient.
    engine_state: "EngineState"
    position: int
    # Set by zero_grad(set_to_none=False).
    is_zeroed: bool

    __torch_function__ = _compat.no_torch_function

    def __new__(cls, engine_state: "EngineState", index: int) -> Self:
        param = engine_state.trained[index].param
        self: Self = _compat.make_wrapper_subclass(
            cls, param.shape, dtype=param.dtype, device=param.device
        )
        self.engine_state, self.position, self.is_zeroed = weakref.proxy(engine_state), index, False
        return self

    def __init__(self, engine_state: "EngineState", index: int) -> None:
        pass

    def check_current(self) -> None:
        info = self.engine_state.trained[self.position]
        if self.engine_state.stand_ins.get(info) is not self:
            raise OrderError(f'this gradient of "{info.name}" has been cleared')

    @property
    def info(self) -> ParamInfo:
        self.check_current()
        return self.engine_state.trained[self.position]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGradient({self.engine_state.trained[self.position].name!r})"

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
        if op in _ON_EACH_TENSOR and not isinstance(rest[0], list):
            return _change_each(func, first, rest[0])
        if isinstance(first, cls) and all(
            not isinstance(a, Tensor | list) or _is_scalar(a) for a in rest
        ):
            if op is aten.linalg_vector_norm and not any(rest[1:]):
                return _norms([first], rest[0] if rest else 2, kwargs.get("dtype"))[0]
            if op in _ON_EACH_ELEMENT:
                for shard in _writable_shards(op, [first], (*rest, *kwargs.values())):
                    func(shard, *(_beside(shard, each) for each in rest), **kwargs)
                return first
        raise OrderError(
            f"{func} needs a whole gradient, but this one is sharded. It can be zeroed, scaled, "
            "clamped and measured by its norm; shardwise.torch.full_grad() gives all of it."
        )


# PyTorch's clipping and unscaling pass lists. Those take a few launches for each optimizer, and may
# also hold plain gradients, which the program has assigned.


def _by_part(gradients: list[Any]) -> list[list[ShardedGradient]]:
    groups: dict[int, list[ShardedGradient]] = {}
    for gradient in gradients:
        if isinstance(gradient, ShardedGradient):
            groups.setdefault(id(gradient.engine_state), []).append(gradient)
    return list(groups.values())


def _plain(gradients: list[Any]) -> list[Tensor]:
    return [gradient for gradient in gradients if not isinstance(gradient, ShardedGradient)]


def _writable_shards(op: Any, gradients: list[ShardedGradient], operands: Any) -> list[Tensor]:
    """Of those gradients, all of one part, that the operation may change."""
    changed = [each for each in gradients if not (each.is_zeroed and op in _KEEP_ZERO)]
    if not changed:
        return []
    engine_state = changed[0].engine_state
    shards = engine_state.writable_gradients([each.info for each in changed])
    engine_state.grad_edits.note((each.position for each in changed), operands)
    return shards


def _beside(shard: Tensor, operand: Any) -> Any:
    return operand.to(shard.device) if isinstance(operand, Tensor) else operand


def _change_each(func: Any, gradients: list[Any], operand: Any) -> None:
    lists = [
        _writable_shards(func.overloadpacket, group, [operand]) for group in _by_part(gradients)
    ]
    for tensors in filter(None, [*lists, _plain(gradients)]):
        func(tensors, _beside(tensors[0], operand))


def _unscale(gradients: list[Any], found_inf: Tensor, inverse: Tensor) -> None:
    for group in _by_part(gradients):
        engine_state = group[0].engine_state
        if not engine_state.is_measured:  # The engine then knows how low the scale has fallen.
            engine_state.unscale(inverse.reciprocal())
            engine_state.unscaled = set(engine_state.trained)
        found_inf.masked_fill_(~engine_state.norm().isfinite(), 1)
        scaled = [each for each in group if each.info not in engine_state.unscaled]
        engine_state.unscaled -= {each.info for each in group}
        _change_each(_compat.foreach_mul_.Tensor, scaled, inverse.view(()))
    if plain := _plain(gradients):
        _compat.foreach_unscale_(plain, found_inf, inverse)


def _norms(
    gradients: list[Any], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for group in _by_part(gradients):
        measured = [each for each in group if not each.is_zeroed]
        for each in measured:
            each.check_current()
        if measured:
            norms = group[0].engine_state.norms(order).to(dtype or torch.float32, copy=True)
            found.update((id(each), norms[each.position]) for each in measured)
    for plain in _plain(gradients):
        found[id(plain)] = torch.linalg.vector_norm(plain, order, dtype=dtype)
    return [
        found[id(each)]
        if id(each) in found
        else torch.zeros((), dtype=dtype or torch.float32, device=each.device)
        for each in gradients
    ]


def _is_scalar(value: object) -> bool:
    return type(value) is Tensor and value.ndim == 0
