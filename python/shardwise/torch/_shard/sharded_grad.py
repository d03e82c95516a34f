"""The stand-in that `param.grad` is while the gradient is in the engine, reduced and sharded.

It is a tensor with the parameter's shape and no memory, so every operation on it comes to
`__torch_dispatch__`. None of these needs another rank, apart from those of PyTorch's `GradScaler`:

- Zeroing, and scaling or clamping by a number, are only noted.
- A norm is one that the engine has already.
- Anything else runs on a whole copy.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ...errors import OrderError
from .. import _compat
from .grad_sums import Edit
from .params import ParamInfo

aten = torch.ops.aten
_EDITS: dict[Any, Any] = {
    **{aten.mul_: "mul", aten.div_: "div", aten.clamp_min_: "clamp_min"},
    **{aten.clamp_max_: "clamp_max", _compat.foreach_mul_: "mul", _compat.foreach_div_: "div"},
    **{_compat.foreach_clamp_min_: "clamp_min", _compat.foreach_clamp_max_: "clamp_max"},
}


class GradOwner(Protocol):
    """What a stand-in needs of the `GradState` that has made it."""

    trained: list[ParamInfo]

    def whole(self, info: ParamInfo, *, pins: bool = False) -> Tensor: ...
    def has_whole(self, info: ParamInfo) -> bool: ...
    def note_only_read(self, info: ParamInfo) -> None: ...
    def zero(self, info: ParamInfo) -> None: ...
    def edit(self, infos: list[ParamInfo], edit: Edit) -> None: ...
    def norms(self, infos: list[ParamInfo], order: float) -> list[Tensor]: ...
    def unscale_some(self, infos: list[ParamInfo], inverse: Tensor) -> Tensor: ...


def _on_whole(name: str, *, pins: bool = False) -> Callable[..., Any]:
    """Returns a method for what does not go through the dispatcher, since it needs the memory."""
    return lambda self, *args, **kwargs: getattr(self.whole(pins=pins), name)(*args, **kwargs)


@_compat.supports_foreach
class ShardedGradient(Tensor):
    """Stands in for the gradient of `owner.trained[position]`."""

    # A weak proxy, since the collector does not see what a parameter holds as its gradient.
    owner: GradOwner
    position: int
    # Its own values, if the program has kept it after it was the parameter's gradient.
    kept: Tensor | None

    __torch_function__ = _compat.no_torch_function

    def __new__(cls, owner: GradOwner, position: int) -> Self:
        param = owner.trained[position].param
        with torch.inference_mode(False):
            self: Self = _compat.make_wrapper_subclass(
                cls, param.shape, dtype=param.dtype, device=param.device
            )
        self.owner, self.position, self.kept = weakref.proxy(owner), position, None
        return self

    def __init__(self, owner: GradOwner, position: int) -> None:
        """Takes the arguments of `__new__`, which has done the work."""

    @property
    def info(self) -> ParamInfo:
        return self.owner.trained[self.position]

    def whole(self, *, pins: bool = False) -> Tensor:
        """Returns a plain tensor that acts as a view of the gradient."""
        return self.owner.whole(self.info, pins=pins) if self.kept is None else self.kept.data

    shardwise_whole = whole
    numpy, tolist, __dlpack__ = map(_on_whole, ("numpy", "tolist", "__dlpack__"))
    __repr__, __format__ = map(_on_whole, ("__repr__", "__format__"))  # type: ignore[assignment]
    __reduce_ex__, __deepcopy__ = map(_on_whole, ("__reduce_ex__", "__deepcopy__"))
    data_ptr = _on_whole("data_ptr", pins=True)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `grad.data /= n` assigns the stand-in itself.
            self.whole().copy_(value.detach())

    def detach(self) -> Tensor:
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, kwargs = func.overloadpacket, kwargs or {}
        is_list = bool(args) and isinstance(args[0], list)
        tensors, rest = args[0] if is_list else list(args[:1]), args[1:]
        if op in (aten.zero_, _compat.foreach_zero_):
            _zero(tensors)
        elif op is _compat.foreach_unscale_:
            _unscale(tensors, *rest)
        elif op is _compat.foreach_norm:
            return _norms(tensors, *rest, **kwargs)
        elif op is aten.linalg_vector_norm and not any(rest[1:]):
            return _norms(tensors, rest[0] if rest else 2, kwargs.get("dtype"))[0]
        elif edits := _edits_of(op, rest, kwargs):
            for edit in edits:
                _edit(tensors, edit)
        else:
            return _run_on_wholes(func, args, kwargs)
        return None if is_list else args[0]


def _run_on_wholes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = _compat.written_arguments(func, args, kwargs)
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], ShardedGradient):
        raise OrderError(f"{func} would change the shape or the memory of a parameter's gradient")
    # The operators of torch.distributed do not say what they write to.
    only_read = [
        each
        for each in _compat.tree_leaves((args, kwargs))
        if _is_live(each) and func.namespace == "aten" and not each.owner.has_whole(each.info)
        if not any(each is other for other in written)
    ]
    plain = _compat.tree_map_only(ShardedGradient, ShardedGradient.whole, (args, kwargs))
    result = func(*plain[0], **plain[1])
    del plain
    for each in only_read:
        each.owner.note_only_read(each.info)
    return result


def _edits_of(op: Any, operands: Any, kwargs: dict[str, Any]) -> list[Edit]:
    """Returns the edits that an operation amounts to, if it scales or clamps by numbers."""
    kinds: Any = ("clamp_min", "clamp_max") if op is aten.clamp_ else [_EDITS.get(op)]
    given = [(k, each) for k, each in zip(kinds, operands, strict=False) if each is not None]
    if not kinds[0] or kwargs or not all(_is_number(each) for _, each in given):
        return []
    return [Edit(kind, _fixed(each)) for kind, each in given]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.ndim == 0)


def _fixed(number: float | Tensor) -> float | Tensor:
    return number.clone() if isinstance(number, Tensor) and not number.is_cpu else float(number)


# PyTorch's clipping and unscaling pass lists, which take only a few launches for each optimizer.
# A list may also hold gradients that have values of their own.


def _is_live(value: object) -> bool:
    return isinstance(value, ShardedGradient) and value.kept is None


def _by_owner(gradients: list[Any]) -> list[list[ShardedGradient]]:
    groups: dict[int, list[ShardedGradient]] = {}
    for gradient in filter(_is_live, gradients):
        groups.setdefault(id(gradient.owner), []).append(gradient)
    return list(groups.values())


def _own_values(gradient: Tensor) -> Tensor:
    return gradient.whole() if isinstance(gradient, ShardedGradient) else gradient


def _plain(gradients: list[Tensor]) -> list[Tensor]:
    return [_own_values(gradient) for gradient in gradients if not _is_live(gradient)]


def _zero(gradients: list[Any]) -> None:
    for gradient in gradients:
        if _is_live(gradient):
            gradient.owner.zero(gradient.info)
        else:
            _own_values(gradient).zero_()


def _edit(gradients: list[Tensor], edit: Edit) -> None:
    """Leaves out what changes nothing, so that one rank may clip to infinity to log the norm."""
    is_number = not isinstance(edit.operand, Tensor)
    if edit.is_scaling and (edit.operand == 1 if is_number else _clips_to_infinity()):
        return
    for group in _by_owner(gradients):
        group[0].owner.edit([each.info for each in group], edit)
    if plain := _plain(gradients):
        edit.apply(plain)


def _clips_to_infinity() -> bool:
    return _compat.clipping_limit() == torch.inf


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for group in _by_owner(gradients):
        norm = group[0].owner.unscale_some([each.info for each in group], inverse)
        found_inf.masked_fill_(~norm.isfinite(), 1)
    if plain := _plain(gradients):
        _compat.foreach_unscale_(plain, found_inf, inverse)


def _norms(
    gradients: list[Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    found = {
        id(each): torch.linalg.vector_norm(_own_values(each), order, dtype=dtype)
        for each in gradients
        if not _is_live(each)
    }
    for group in _by_owner(gradients):
        norms = group[0].owner.norms([each.info for each in group], order)
        for each, norm in zip(group, norms, strict=True):
            found[id(each)] = norm.to(dtype) if dtype else norm
    return [found[id(each)] for each in gradients]
