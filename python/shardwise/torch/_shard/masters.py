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
from .master_exchange import MasterExchange
from .params import ParamInfo
from .released import is_released
from .subclass import WatchedTensor, plain, shares_memory


class _LinkedCopy:
    """A copy of a parameter's precise values that acts as a view of it, as a state dict's does."""

    def __init__(self, masters: "MasterHooks", param: nn.Parameter) -> None:
        self.param = weakref.ref(param)
        self.link_to(masters, param)
        with torch.inference_mode(False):  # It needs a version counter.
            self.values = masters.read(param)
        self._note_versions(param)

    def link_to(self, masters: "MasterHooks", param: nn.Parameter) -> None:
        self._masters, self._address = weakref.ref(masters), param.data_ptr()
        masters.links.add(self)

    def _note_versions(self, param: nn.Parameter) -> None:
        self._versions = _compat.version_of(param), _compat.version_of(self.values)

    def synchronize(self) -> None:
        """Carries a write to the copy over to the parameter, or else the other way."""
        masters, param = self._masters(), self.param()
        if not masters or param is None or is_released(param) or param.data_ptr() != self._address:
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
            if shares_memory(value, param):
                state[key] = masters.for_state_dict(param, state)


def _before_load(
    masters: "MasterHooks | None", module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    for key, param in _own_params(masters, module, prefix).items():
        value = state.get(key)
        fits = isinstance(value, Tensor) and value.shape == param.shape and not value.is_meta
        if masters and fits and not is_released(param):
            masters.keep_precision(param, state[key])


class MasterHooks(HookOwner):
    """Hooks `state_dict` and `load_state_dict` of the modules that have rounded parameters."""

    def __init__(self, model: nn.Module, engine_state_of: dict[ParamInfo, EngineState]) -> None:
        """Collective. `engine_state_of` has only the parameters that are rounded."""
        super().__init__()
        self.links: weakref.WeakSet[_LinkedCopy] = weakref.WeakSet()
        self._rows = list(engine_state_of.items())
        self._numbers = {id(info.param): number for number, info in enumerate(engine_state_of)}
        self._shards = [engine_state.master_shard(info) for info, engine_state in self._rows]
        first = self._rows[0][1]
        self._exchange = None
        if len(first.shard_group) > 1:
            # At stage 3 weights are read only in `gathered`, which all ranks leave together.
            comm, group = first.comm, first.shard_group
            serves = first.engine.stage < 3
            self._exchange = MasterExchange(comm, self._shards, group, serves_at_exit=serves)
            weakref.finalize(self, self._exchange.leave).atexit = False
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
        is_tied = len(self._rows[self._numbers[id(param)]][0].names) > 1
        if is_tied:
            for other in state.values():
                if isinstance(other, MasterWeights) and other.source.param() is param:
                    return other
        source = _LinkedCopy(self, param)
        return source.alias(source.values)

    def read(self, param: Tensor) -> Tensor:
        """Returns a parameter's whole precise values. One rank may call it alone."""
        number = self._numbers[id(param)]
        info, engine_state = self._rows[number]
        engine_state.engine.wait()
        master = torch.empty(param.shape, dtype=torch.float32, device=param.device)
        if self._exchange is None:
            master.view(-1).copy_(self._shards[number][0])
        else:
            self._exchange.read(number, master.view(-1))
        # The masters learn of a write to the weights only in the next step.
        weights = plain(param.detach())
        return torch.where(master.to(weights.dtype) == weights, master, weights).to(info.dtype)

    def keep_precision(self, param: Tensor, values: Tensor) -> None:
        """Stores in the master shard the values that are about to be rounded into `param`."""
        shard, first = self._shards[self._numbers[id(param)]]
        shard.copy_(values.detach().reshape(-1)[first : first + len(shard)])
