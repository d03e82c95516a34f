"""The state of one engine's gradients between two steps, and what `param.grad` shows of it.

The engine takes each gradient as autograd produces it, and keeps only this rank's shard of the sum.
Between backward passes `param.grad` is therefore a stand-in, a `ShardedGradient`, exactly where
plain PyTorch would have a gradient. During a pass the stand-ins are taken out, so that autograd
does not add to them.

No hook runs when the program sets `param.grad` to None, as `model.zero_grad()` does. So before each
use of the gradients, `detect_clearing` compares every `param.grad` with the stand-in that was put
there, and drops the engine's sums if the program has cleared them all.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import Communicator, Engine
from ...errors import OrderError
from .. import _compat
from .._tensors import export, gather_rows, stream_of
from .grad_batcher import GradBatcher
from .grad_edits import GradEdits
from .grad_shards import GradShards
from .params import ParamInfo
from .sharded_grad import ShardedGradient


class Phase(enum.IntEnum):
    """How far this step's gradients have come."""

    EMPTY = enum.auto()
    # They are added up on each rank, under `no_sync`.
    LOCAL = enum.auto()
    # They are summed over the ranks.
    REDUCED = enum.auto()
    # Their norm is known. The update will divide and clip them.
    MEASURED = enum.auto()
    # The shards are already divided and clipped, for the program to read and change.
    FINAL = enum.auto()


_attached: "weakref.WeakSet[GradState]" = weakref.WeakSet()


def _refuse_unaveraged(gradients: list[Tensor]) -> None:
    """Keeps PyTorch's clipping functions from a gradient that the program has assigned."""
    plain = {id(each) for each in gradients if not isinstance(each, ShardedGradient)}
    if not plain:
        return
    for info in (info for grads in _attached if grads.comm.size > 1 for info in grads.infos):
        if id(info.param.grad) in plain:
            raise OrderError(
                f'the gradient that was assigned to "{info.name}" is still this rank\'s own, '
                "and is averaged only in the step. To clip the average, use "
                "optimizer.clip_grad_norm_(), or max_grad_norm or max_grad_value in shard()."
            )


class GradState:
    """The gradients of one engine's trained parameters."""

    # Reduces the gradients unless a backward pass has done so. `BackwardHooks` sets it.
    ensure_reduced: Callable[["GradState"], None]

    def __init__(
        self,
        comm: Communicator,
        engine: Engine,
        infos: list[ParamInfo],
        shard_ranks: int,
        options: dict[str, Any],
    ) -> None:
        self.comm = comm
        self.engine = engine
        self.infos = infos
        self.trained = [info for info in infos if info.is_trained]
        self.device = torch.device(comm.device)
        self.norm_type: float = options["norm_type"]
        self.is_weighted: bool = options["weighted"]
        self._shard_ranks = shard_ranks
        self.batcher = GradBatcher(engine, self.trained, self.device)
        self.edits = GradEdits(comm)
        self.phase = Phase.EMPTY
        # A limit on the norm that the update has yet to apply.
        self.max_norm: float | None = None
        # Whether a step has used up gradients that plain PyTorch would still be adding to.
        self.is_consumed = False
        # Whether anything but the engine reads the master shards.
        self.are_masters_exposed = False
        # The parameters that have had a gradient on this rank since theirs was last None.
        self.used_here: set[ParamInfo] = set()
        # The parameters whose gradient is zero, rather than None, if they go unused.
        self.zeroed: set[ParamInfo] = set()
        # The parameters that would have a `grad` in plain PyTorch.
        self.with_grad: set[ParamInfo] = set()
        # The parameters that may have one on some rank, from passes that are not yet reduced.
        self._maybe_with_grad: set[ParamInfo] = set()
        # The parameters that the engine has unscaled, and PyTorch's scaler has yet to come to.
        self.unscaled: set[ParamInfo] = set()
        # The stand-ins that are valid, and those of them that have been put in `param.grad`.
        self.stand_ins: dict[ParamInfo, ShardedGradient] = {}
        self._installed: dict[ParamInfo, ShardedGradient] = {}
        self._norm = torch.zeros((), dtype=torch.float64, device=self.device)
        self._norms_by_order: dict[float, Tensor] = {}
        _attached.add(self)
        _compat.watch_clipping(_refuse_unaveraged)

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    def detach(self) -> None:
        """Removes the stand-ins for good, when the model is no longer sharded."""
        self.with_grad.clear()
        self._maybe_with_grad.clear()
        self.remove_stand_ins()
        _attached.discard(self)

    # What `param.grad` shows.

    def note_pass(self) -> None:
        """Notes a backward pass, in which some rank may have used any unfrozen parameter."""
        self._maybe_with_grad.update(info for info in self.trained if info.param.requires_grad)

    def note_reduction(self) -> None:
        """Finds out which parameters any rank has used.

        Collective, but only a rank that has left a parameter unused waits for the others.
        """
        asked = {info.index: info for info in self._maybe_with_grad - self.with_grad}
        used = self.engine.find_used(list(asked), stream=self.stream)
        self.with_grad.update(asked[index] for index in used)
        self._maybe_with_grad.clear()

    def install_stand_ins(self, *, mid_pass: bool = False) -> None:
        """Puts a stand-in in each empty `param.grad` that should have a gradient."""
        is_zero = self.phase is Phase.EMPTY and not self.is_consumed and not mid_pass
        for position, info in enumerate(self.trained):
            has_grad = info in self.with_grad or info in self._maybe_with_grad
            if has_grad and info not in self._installed and info.param.grad is None:
                if info not in self.stand_ins:
                    self.stand_ins[info] = ShardedGradient(self, position)
                info.param.grad = self._installed[info] = self.stand_ins[info]
                self._installed[info].is_zeroed = is_zero

    def remove_stand_ins(self) -> None:
        for info, stand_in in self._installed.items():
            if info.param.grad is stand_in:
                info.param.grad = None
        self._installed = {}

    def detect_clearing(self) -> None:
        """Drops the sums if the program has cleared `param.grad`, as `model.zero_grad()` does."""
        ours = self._installed
        gone = [i for i, grad in ours.items() if i.param.grad is not grad or grad.is_zeroed]
        if gone and len(gone) == len(ours):
            self.clear(zeroed={info for info in gone if info.param.grad is ours[info]})
        elif gone and self.phase is not Phase.EMPTY:
            raise OrderError(
                f'the gradient of "{gone[0].name}" was cleared or replaced, but those of one '
                "optimizer are summed together, and can be cleared only together"
            )

    def assigned(self) -> list[ParamInfo]:
        """Returns the parameters that the program has given a gradient in place of None."""
        return [i for i in self.trained if i not in self._installed and i.param.grad is not None]

    def clear(self, zeroed: set[ParamInfo]) -> None:
        """Drops all gradients. Those of `zeroed` then count as zero, and the rest as None."""
        self.remove_stand_ins()
        self.zeroed = zeroed & self.used_here
        self.used_here &= zeroed
        self.with_grad = (self.with_grad | self._maybe_with_grad) & zeroed
        self._maybe_with_grad.clear()
        self.stand_ins = {info: grad for info, grad in self.stand_ins.items() if info in zeroed}
        self.reconcile_masters()
        if self.phase is not Phase.EMPTY:
            self.engine.skip(stream=self.stream)
        self.end_step()
        self.is_consumed = False
        self.install_stand_ins()

    def end_step(self) -> None:
        """Follows the engine, once it has stepped, skipped or loaded and so has no gradients."""
        self.phase, self.max_norm = Phase.EMPTY, None
        self._norms_by_order, self.unscaled = {}, set()
        self.edits.clear()

    def reconcile_masters(self) -> None:
        """Brings writes through `param.data` into the master shards.

        The engine does so by itself, except for a write that follows `finalize`.
        """
        if self.phase is Phase.FINAL and self.are_masters_exposed:
            self.engine.reconcile(stream=self.stream)

    # The reduced gradients. These methods are collective.

    @property
    def is_measured(self) -> bool:
        return self.phase >= Phase.MEASURED

    def norm(self) -> Tensor:
        """Returns the norm of all gradients as they were reduced, before any clipping or edit."""
        if not self.is_measured:
            self.ensure_reduced(self)
            with _compat.profiled("norm"):
                self.engine.norm(export(self._norm), stream=self.stream)
            self.phase = Phase.MEASURED
        return self._norm

    def unscale(self, scale: Tensor) -> None:
        """Has the engine divide the gradients by a loss scale. It must come before `norm`."""
        self.ensure_reduced(self)
        self.engine.unscale(export(scale.to(self.device)), stream=self.stream)

    def finalize(self, max_value: float | None = None) -> None:
        """Divides and clips the shards now, which costs a pass, rather than in the update."""
        if self.is_consumed and self.phase is Phase.EMPTY:
            raise OrderError(
                "the step has used up its gradients: look at them before it, or take their norm "
                "from optimizer.report()"
            )
        if self.phase is not Phase.FINAL:
            self.norm()
            self.engine.clip(max_norm=self.max_norm, max_value=max_value, stream=self.stream)
            if self.shards.device != self.device:
                self.engine.wait()  # The host is about to read what the GPU has sent it.
            self.phase, self.max_norm = Phase.FINAL, None

    @functools.cached_property
    def shards(self) -> GradShards:
        return GradShards(self.engine, self.trained)

    def shards_to_edit(self, gradients: list[ShardedGradient], operands: Any) -> list[Tensor]:
        """Returns the shards behind stand-ins that are about to be changed by `operands`."""
        infos = [gradient.checked_info() for gradient in gradients]
        self.finalize()
        self._norms_by_order = {}
        self.edits.note((gradient.position for gradient in gradients), operands)
        return [self.shards.of[info] for info in infos]

    def norms(self, order: float) -> Tensor:
        """Returns the norm of each trained parameter's whole gradient, in fp64."""
        if order not in self._norms_by_order:
            if not order > 0:
                raise OrderError(
                    f"the norm of a sharded gradient needs an order above 0, not {order}"
                )
            self.finalize()
            rows = gather_rows(self.comm, self.shards.norms(order).to(self.device))
            one_replica = rows[: self._shard_ranks]
            self._norms_by_order[order] = torch.linalg.vector_norm(one_replica, order, dim=0)
        return self._norms_by_order[order]
