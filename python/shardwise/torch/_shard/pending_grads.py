"""Carries the gradients between two steps over, when a model's engines are replaced."""

import torch
from torch import nn

from ..._core import Communicator
from ...errors import OrderError
from .._objects import all_or_none
from .._tensors import bytes_of, export, stream_of
from .backward import BackwardHooks
from .engine_state import EngineState
from .grad_state import GradState, Phase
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
        summing = [each.grads for each in engine_states if each.grads.phase > Phase.EMPTY]
        if any(grads.is_weighted and grads.trained for grads in summing):
            raise OrderError(
                "with weighted=True, the parameters that are trained can change only while there "
                "are no gradients. Call model.zero_grad(), and optimizer.zero_grad() after the "
                "change."
            )
        for grads in summing:
            if grads.phase is Phase.LOCAL:
                grads.ensure_reduced(grads)
        # Where each average is.
        self._averages: dict[int, tuple[GradState, ParamInfo]] = {}
        for grads in (each.grads for each in engine_states):
            if not grads.is_weighted:
                self._averages.update((id(info.param), (grads, info)) for info in grads.with_grad)
            grads.detach()
        # What no engine has taken: it was assigned, or its parameter was not trained.
        self._own = [(param, param.grad) for param in model.parameters() if param.grad is not None]
        for param, _ in self._own:
            param.grad = None

    def restore(
        self, engine_states: list[EngineState], backward: BackwardHooks, *, ends_pass: bool
    ) -> None:
        """Puts the gradients back. With `ends_pass` a backward pass has left some to reduce."""
        for grads in (each.grads for each in engine_states):
            if infos := [info for info in grads.trained if id(info.param) in self._averages]:
                grads.sums.begin_edit(infos)
                for info in infos:
                    old, theirs = self._averages[id(info.param)]
                    grads.sums.store(info, old.value(theirs), unit=1 / grads.comm.size)
                grads.phase, grads.has_sums = Phase.REDUCED, True
                grads.with_grad, grads.used_here = set(infos), set(infos)
        for param, gradient in self._own:
            param.grad = gradient.to(param.device, param.dtype)
        if ends_pass or self._averages:
            backward.reduce_assigned()
