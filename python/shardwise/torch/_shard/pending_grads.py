"""Carries the gradients between two steps over, when a model's engines are replaced."""

import itertools

import torch
from torch import Tensor, nn

from ..._core import Communicator
from ...errors import OrderError
from .._objects import all_or_none
from .._tensors import bytes_of, export, stream_of
from .backward import BackwardHooks
from .engine_state import EngineState
from .grad_state import Phase
from .params import ParamInfo


def check_same_start(comm: Communicator, new_params: list[nn.Parameter]) -> None:
    """Raises if the ranks have computed gradients with different values of parameters. Collective.

    A parameter that is added after `shard` gets rank 0's values only when an engine takes it.
    """
    if not new_params:
        return
    own = torch.cat([bytes_of(param).to(comm.device) for param in new_params])
    theirs = own.clone()
    comm.broadcast(export(theirs), stream=stream_of(own.device))
    comm.wait()
    differs = not torch.equal(own, theirs)

    def check() -> None:
        if differs and any(param.grad is not None for param in new_params):
            raise OrderError(
                "parameters that were added after shard() have been trained with other values on "
                "this rank than on rank 0. After adding them, call optimizer.zero_grad() before "
                "the forward pass."
            )

    all_or_none(comm, check)


class PendingGrads:
    """What `param.grad` stands for in the old engines. Parameters are known by their `id`."""

    def __init__(self, model: nn.Module, engine_states: list[EngineState]) -> None:
        """Takes all gradients out of the model. Collective."""
        summing = [e for e in engine_states if e.grads.phase > Phase.EMPTY]
        summing = [e for e in summing if e.trained and not e.grads.is_consumed]
        if any(each.grads.is_weighted for each in summing):
            raise OrderError(
                "with weighted=True, the parameters that are trained can change only while there "
                "are no gradients. Call model.zero_grad(), and optimizer.zero_grad() after the "
                "change."
            )
        for each in summing:
            each.grads.finalize()
            each.grads.edits.compare()
        # The engine that has a gradient's average, or None for one that was zeroed.
        self._averages: dict[int, tuple[ParamInfo, EngineState | None]] = {}
        self._consumed: set[int] = set()
        for each in engine_states:
            for info in each.grads.with_grad:
                if each.grads.is_consumed:
                    self._consumed.add(id(info.param))
                else:
                    self._averages[id(info.param)] = info, each if each in summing else None
            each.grads.detach()
        # What no engine has taken: it was assigned, or its parameter was not trained.
        self._own = [(param, param.grad) for param in model.parameters() if param.grad is not None]
        for param, _ in self._own:
            param.grad = None

    def restore_averages(self, engine_states: list[EngineState], backward: BackwardHooks) -> None:
        """Gives the new engines the averages, of which one unit's are whole at a time."""
        for owner in engine_states:
            if any(id(info.param) in self._consumed for info in owner.trained):
                continue  # They can only be cleared, along with those.
            infos = [info for info in owner.trained if id(info.param) in self._averages]
            infos.sort(key=lambda info: info.unit)
            for _, unit in itertools.groupby(infos, key=lambda info: info.unit):
                for info in unit:
                    info.param.grad = self._average(info, owner).to(owner.dtypes[info])
                backward.reduce_assigned()

    def restore_own(
        self, engine_states: list[EngineState], backward: BackwardHooks, *, ends_pass: bool
    ) -> None:
        """Puts the rest back. With `ends_pass` a backward pass has left them, and reduces them."""
        for param, gradient in self._own:
            param.grad = gradient.to(param.device, param.dtype)
        if ends_pass or self._averages:
            backward.reduce_assigned()
        for owner in engine_states:
            if consumed := {info for info in owner.trained if id(info.param) in self._consumed}:
                owner.grads.is_consumed = True
                owner.grads.with_grad |= consumed
                owner.grads.install_stand_ins()

    def _average(self, info: ParamInfo, owner: EngineState) -> Tensor:
        old, source = self._averages[id(info.param)]
        values = source.fetch(old, "grad", device=owner.device) if source else None
        if values is None:
            values = torch.zeros(info.param.shape, dtype=torch.float32, device=owner.device)
        owner.engine.wait()  # No two communicators may run on a GPU at the same time.
        owner.comm.broadcast(export(values), stream=owner.stream)
        owner.comm.wait()
        return values
