"""Parameters whose values are still in a model's published files.

A *deferred* parameter has its shape, type and device, and no memory. If it is still so when its
model is sharded, each rank reads only its shard. Any earlier use of its values reads it whole, and
makes it plain. So what a program does to the model first has the same result as on a loaded one.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _compat
from .._shard import meta
from .._shard.released import is_deferred, needs_values
from .._tensors import copy_of, rebind
from .initializers import initializers
from .published import PublishedWeights

_ORIGIN = "_shardwise_origin"
# For the few uses that no class can intercept, such as `other.data = param`.
_UNREAD = "this pretrained parameter has not been read yet: use its detach() in its place"
_CONVERSIONS = {"to", "cuda", "cpu", "type", "half", "bfloat16", "float", "double"}


@dataclass(frozen=True)
class Origin:
    """Where a parameter is stored. It keeps this once it is read, since rank 0 may defer it."""

    weights: PublishedWeights
    # The model's names under which `weights` has it.
    names: list[str]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def origin_of(param: Tensor) -> Origin | None:
    return vars(param).get(_ORIGIN)


def _make_plain(param: Tensor) -> None:
    if is_deferred(param):
        param.__class__ = type(param).__bases__[0]


def forget(param: Tensor) -> None:
    """Makes a parameter plain without reading it. The caller gives it its values."""
    _make_plain(param)
    vars(param).pop(_ORIGIN, None)


def _defer(param: Tensor, origin: Origin, dtype: torch.dtype, device: torch.device) -> None:
    _make_plain(param)
    with torch.inference_mode(False):
        rebind(param, torch.empty((), dtype=dtype, device=device).expand(param.shape))
    _compat.require_access_errors()
    _compat.forbid_access(param.untyped_storage(), _UNREAD)
    vars(param)[_ORIGIN] = origin
    param.__class__ = _deferred_class(type(param))


def _read_whole(param: Tensor) -> None:
    origin: Origin = vars(param)[_ORIGIN]
    with torch.inference_mode(False):
        values = copy_of(origin.weights.read(origin.names[0]), param.device, param.dtype)
        _make_plain(param)
        param.data = values.contiguous()


def _call(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, name = kwargs or {}, getattr(func, "__name__", "")
    if not needs_values(func, args, kwargs):
        with _compat.without_subclass_function():
            return func(*args, **kwargs)
    if name in _CONVERSIONS and _compat.is_converting_module():  # That changes it in place.
        param = args[0]
        probe = func(param.new_empty([1] * param.dim()), *args[1:], **kwargs)
        if not probe.is_meta:
            _defer(param, vars(param)[_ORIGIN], probe.dtype, probe.device)
            return param
    if name == "detach" and _compat.is_listing_names():
        return torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
    if name == "__set__":
        _make_plain(args[0])
    for tensor in _compat.tree_leaves((args, kwargs)):
        if is_deferred(tensor):
            _read_whole(tensor)
    return func(*args, **kwargs)


@functools.cache
def _deferred_class(kind: type) -> type:
    def deep_copy(param: Tensor, memo: dict[int, Any]) -> Tensor:
        empty = torch.empty(param.shape, dtype=param.dtype, device="meta")
        twin: Tensor = _compat.make_subclass(kind, empty, param.requires_grad)
        vars(twin).update(vars(param))
        _defer(twin, vars(param)[_ORIGIN], param.dtype, param.device)
        return twin

    def reduce(param: Tensor, protocol: Any) -> Any:
        _read_whole(param)
        return param.__reduce_ex__(protocol)

    members = {"__torch_function__": classmethod(_call), "__deepcopy__": deep_copy}
    return type(
        kind.__name__,
        (kind,),
        {**members, "__reduce_ex__": reduce, "__slots__": (), "is_deferred": True},
    )


def defer_weights(model: nn.Module, weights: PublishedWeights) -> None:
    """Moves a model off the meta device: it defers what is stored, and initializes the rest."""
    cpu, tensors = torch.device("cpu"), meta.tensors_of(model)
    absent = {id(each) for each in tensors if each.is_meta and id(each) not in weights.loaded}
    steps = meta.by_reset_parameters(model, absent, initializers(model, absent))
    meta.initialize(steps, [], cpu, commit=lambda _: None)
    for tensor in tensors:
        if names := weights.loaded.get(id(tensor)):
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                _defer(tensor, Origin(weights=weights, names=names), tensor.dtype, cpu)
            else:
                rebind(tensor, copy_of(weights.read(names[0]), cpu, tensor.dtype))
