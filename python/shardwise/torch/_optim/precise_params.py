"""Runs an optimizer's own methods on fp32 values, when the parameters have 16 bits.

Its state is in fp32. A method that moves the weights there and back, as a schedule-free optimizer's
`eval` and `train` do, would otherwise fail on the types, or round the master weights.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo
from .._shard.wholes import have_same_bits
from .state_view import StateView


class _Proxies:
    def __init__(self, owner: EngineState, state: StateView) -> None:
        self._owner, self._state = owner, state
        self._made: dict[ParamInfo, nn.Parameter] = {}

    def of(self, param: Tensor) -> Tensor:
        info = self._state.infos.get(id(param))
        if info is None or param.dtype == torch.float32:
            return param
        if info not in self._made:
            with torch.no_grad():
                proxy = self._made[info] = nn.Parameter(self._owner.read_precise(info))
                proxy.grad = None if param.grad is None else param.grad.float()
            self._state.infos[id(proxy)] = info
        return self._made[info]

    @torch.no_grad()
    def write_back(self) -> None:
        for info, proxy in self._made.items():
            del self._state.infos[id(proxy)]
            if not have_same_bits(proxy, self._owner.read_precise(info)):
                self._owner.keep_precision(info, proxy)
                info.param.data.copy_(proxy)


class _LazyParams(list[Tensor]):
    """A group's parameters, which become whole only if the method goes through them."""

    def __init__(self, params: list[Tensor], proxies: _Proxies) -> None:
        super().__init__(params)
        self._proxies = proxies

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._proxies.of, super().__iter__())


@contextlib.contextmanager
def precise_params(optimizer: Optimizer, owner: EngineState, state: StateView) -> Iterator[None]:
    proxies = _Proxies(owner, state)
    originals = [(group, group["params"]) for group in optimizer.param_groups]
    for group, params in originals:
        group["params"] = _LazyParams(params, proxies)
    try:
        yield
    finally:
        for group, params in originals:
            group["params"] = params
        proxies.write_back()
