"""Mixed precision: `state_dict` and `load_state_dict` in the types that the model was given in.

The parameters themselves are rounded, and their precise values are the engine's master shards.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .engine_state import EngineState
from .hooks import HookOwner
from .params import ParamInfo
from .released import is_released
from .subclass import WatchedTensor, shares_memory


class _LinkedCopy:
    """A copy of a parameter's precise values that acts as a view of it, as a state dict's does."""

    def __init__(self, masters: "MasterHooks", param: nn.Parameter) -> None:
        self.param = weakref.ref(param)
        self.link_to(masters, param)
        with torch.inference_mode(False):  # It needs a version counter.
            self.values = masters.read(param)
        self._note_versions(param)

    def link_to(self, masters: "MasterHooks", param: nn.Parameter) -> None:
        self._masters, self._address = weakref.ref(masters), masters.address_of(param)
        masters.links.add(self)

    def _note_versions(self, param: nn.Parameter) -> None:
        self._versions = _compat.version_of(param), _compat.version_of(self.values)

    def synchronize(self) -> None:
        """Carries a write to the copy over to the parameter, or else the other way."""
        masters, param = self._masters(), self.param()
        if not masters or param is None or masters.address_of(param) != self._address:
            return
        if _compat.version_of(self.values) != self._versions[1]:
            masters.keep_precision(param, self.values)
            param.data.copy_(self.values)
        elif _compat.version_of(param) != self._versions[0]:
            self.values.copy_(masters.read(param))
        self._note_versions(param)

    def alias(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` as `MasterWeights` if it is a view of the copy, or else unchanged."""
        if type(tensor) is not Tensor or not shares_memory(tensor, self.values):
            return tensor
        linked = tensor.as_subclass(MasterWeights)
        linked.source = self
        return linked


class MasterWeights(WatchedTensor):
    """A tensor of a state dict, or a view of one. Each use synchronizes it with its parameter."""

    source: _LinkedCopy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _compat.data_property.__get__:
            func = Tensor.detach  # It keeps the version counter.
        leaves = _compat.tree_leaves((args, kwargs))
        sources = {each.source for each in leaves if isinstance(each, cls)}
        for source in sources:
            source.synchronize()
        result = cls.run(func, types, args, kwargs or {})
        for source in sources:
            source.synchronize()
            results = result if isinstance(result, tuple) else [result]
            if any(isinstance(each, Tensor) for each in results):
                result = _compat.tree_map_only(Tensor, source.alias, result)
        return result


def _own_params(masters: "MasterHooks | None", module: nn.Module, prefix: str) -> dict[str, Any]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {prefix + name: param for name, param in named if masters and masters.has(param)}


def _after_state_dict(
    masters: "MasterHooks | None", module: nn.Module, state: dict[str, Any], prefix: str, _: object
) -> None:
    for key, param in _own_params(masters, module, prefix).items():
        value = state.get(key)
        # With keep_vars it is the parameter, and a module may have put something else there.
        if masters and isinstance(value, Tensor) and value is not param:
            if masters.is_view_of(param, value):
                state[key] = masters.for_state_dict(param, state)


def _before_load(
    masters: "MasterHooks | None", module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    for key, param in _own_params(masters, module, prefix).items():
        value = state.get(key)
        fits = isinstance(value, Tensor) and value.shape == param.shape and not value.is_meta
        if masters and fits:
            masters.keep_precision(param, state[key])


class MasterHooks(HookOwner):
    """Hooks `state_dict` and `load_state_dict` of the modules that have rounded parameters."""

    def __init__(self, model: nn.Module, engine_state_of: dict[ParamInfo, EngineState]) -> None:
        """`engine_state_of` has only the parameters that are rounded."""
        super().__init__()
        self.links: weakref.WeakSet[_LinkedCopy] = weakref.WeakSet()
        self._rows = list(engine_state_of.items())
        self._numbers = {id(info.param): number for number, info in enumerate(engine_state_of)}
        for module in model.modules():
            if _own_params(self, module, ""):
                after = functools.partial(_after_state_dict, self)
                before = functools.partial(_before_load, self)
                self._hooks.append(module.register_state_dict_post_hook(after))
                self._hooks.append(module.register_load_state_dict_pre_hook(before))

    def has(self, param: Tensor) -> bool:
        return id(param) in self._numbers

    def take_links(self, old: "MasterHooks") -> None:
        """Keeps the state dicts from before the engines were replaced in step with the model."""
        for link in old.links:
            if (param := link.param()) is not None and self.has(param):
                link.link_to(self, param)

    def for_state_dict(self, param: nn.Parameter, state: dict[str, Any]) -> Tensor:
        """Returns a parameter's entry for `state`. All names of a tied parameter share one."""
        is_tied = len(self._place_of(param)[0].names) > 1
        if is_tied:
            for other in state.values():
                if isinstance(other, MasterWeights) and other.source.param() is param:
                    return other
        source = _LinkedCopy(self, param)
        return source.alias(source.values)

    def _place_of(self, param: Tensor) -> tuple[ParamInfo, EngineState]:
        return self._rows[self._numbers[id(param)]]

    def address_of(self, param: Tensor) -> int | None:
        """Returns what changes when a parameter gets other memory. At stage 3 it has none."""
        return None if self._rows[0][1].engine.stage == 3 else param.data_ptr()

    def is_view_of(self, param: Tensor, tensor: Tensor) -> bool:
        info, engine_state = self._place_of(param)
        return engine_state.is_view_of(info, tensor)

    def read(self, param: Tensor) -> Tensor:
        """Returns a parameter's whole precise values. Those of a released one are on the CPU."""
        info, engine_state = self._place_of(param)
        device = "cpu" if is_released(param) else param.device
        return engine_state.read_precise(info).to(device, info.dtype)

    def keep_precision(self, param: Tensor, values: Tensor) -> None:
        info, engine_state = self._place_of(param)
        engine_state.keep_precision(info, values)
