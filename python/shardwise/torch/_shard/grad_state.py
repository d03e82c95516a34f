"""The state of one engine's gradients, and what `param.grad` shows of it.

The engine takes each gradient as autograd produces it, and keeps only this rank's shard of the sum.
`param.grad` shows what it would under DDP: the average of the passes that were reduced, plus this
rank's own from under `no_sync`. Whatever the program does to it stays on this rank until `commit`,
which comes before the next pass or the norm.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import Communicator, Engine
from ...errors import MismatchError, OrderError
from .. import _compat
from .._tensors import export, stream_of
from .grad_agreement import GradAgreement
from .grad_batcher import GradBatcher
from .grad_shards import GradShards
from .grad_sums import Edit, GradSums
from .hooks import weak_callback
from .params import ParamInfo
from .sharded_grad import ShardedGradient
from .stand_ins import StandIns
from .wholes import Wholes

CHANGED_DIFFERENTLY = (
    "the ranks have changed the averaged gradients in different ways, or by different numbers, so "
    "that under DDP their models would drift apart. Make the same change on all ranks. To divide "
    "by the count of tokens, pass weighted=True to shard()."
)


class Phase(enum.IntEnum):
    """How far this step's gradients have come."""

    EMPTY = enum.auto()
    # They are added up on each rank, under `no_sync`.
    LOCAL = enum.auto()
    # They are summed over the ranks.
    REDUCED = enum.auto()
    # Their norm is known. The update will divide and clip them.
    MEASURED = enum.auto()
    # The shards are divided and clipped, for an optimizer that does not run fused.
    FINAL = enum.auto()


_attached: "weakref.WeakSet[GradState]" = weakref.WeakSet()


def _note_clipping(gradients: list[Tensor]) -> None:
    """Notes the gradients that PyTorch's functions clip while they are still one rank's own."""
    plain = {id(each) for each in gradients if not isinstance(each, ShardedGradient)}
    suspects = [grads for grads in _attached if plain or grads.phase is Phase.LOCAL]
    if suspects and _compat.clipping_limit() not in (None, torch.inf):
        clipped = set(map(id, gradients))
        for grads in suspects:
            own = clipped if grads.phase is Phase.LOCAL else plain
            grads.clipped_alone.update(i for i in grads.trained if id(i.param.grad) in own)


class GradState:
    """The gradients of one engine's trained parameters."""

    # Commits, and reduces the gradients unless a pass has done so. `BackwardHooks` sets it.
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
        self.trained = [info for info in infos if info.is_trained]
        self.device = torch.device(comm.device)
        self.norm_type: float = options["norm_type"]
        self.is_weighted: bool = options["weighted"]
        self.batcher = GradBatcher(engine, self.trained, self.device)
        self.sums = GradSums(comm, engine, infos, shard_ranks)
        self.stand_ins = StandIns(self.trained)
        self._wholes = Wholes[ParamInfo](weak_callback(self._rounded_value))
        self.phase = Phase.EMPTY
        # Whether the engine's sums are part of the gradients, as they still are after a step.
        self.has_sums = False
        # The parameters that would have a `grad` in plain PyTorch after a reduction.
        self.with_grad: set[ParamInfo] = set()
        # The parameters that may have one on some rank, from passes that are not yet reduced.
        self._maybe_with_grad: set[ParamInfo] = set()
        # The parameters that have had a gradient on this rank since theirs was last None.
        self.used_here: set[ParamInfo] = set()
        # The parameters whose gradient is zero, rather than None, if they go unused.
        self.zeroed: set[ParamInfo] = set()
        # The parameters whose gradient the engine still has, though the program has cleared it.
        self._dropped: set[ParamInfo] = set()
        # Gradients that the program has written, which this rank adds to its next pass.
        self.carried: dict[ParamInfo, Tensor] = {}
        # The parameters whose gradient was clipped before it was averaged.
        self.clipped_alone: set[ParamInfo] = set()
        # The parameters that the engine has unscaled, and PyTorch's scaler has yet to come to.
        self._unscaled: set[ParamInfo] = set()
        # Whether a weighted step's gradients were neither cleared nor can be added to.
        self.is_lost = False
        _attached.add(self)
        _compat.watch_clipping(_note_clipping)

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    @property
    def is_measured(self) -> bool:
        return self.phase >= Phase.MEASURED

    def detach(self) -> None:
        """Removes the stand-ins for good, when the engine no longer trains the model."""
        self.stand_ins.take_out()
        self.stand_ins.retire(self.trained, self._wholes.get)
        _attached.discard(self)

    # What the stand-ins do. With `weighted` the average needs the norm, which needs all ranks.

    def value(self, info: ParamInfo) -> Tensor:
        """Returns a copy of a whole gradient, in fp32."""
        values = self._engines_value(info)
        whole = self._wholes.peek(info)
        if whole is None:
            return values
        whole = whole.to(self.device)
        return torch.where(values.to(whole.dtype) == whole, values, whole)

    def _engines_value(self, info: ParamInfo) -> Tensor:
        parts = []
        if self.has_sums and info not in self._dropped:
            parts.append(self.sums.read(info))
        if self.phase is Phase.LOCAL and info not in self._dropped:
            parts.append(self.sums.read(info, "grad/local"))
        if not parts:
            return torch.zeros(info.param.shape, dtype=torch.float32, device=self.device)
        return functools.reduce(Tensor.add_, parts)

    def _rounded_value(self, info: ParamInfo) -> Tensor:
        return self._engines_value(info).to(info.param.dtype)

    def _find_weight(self) -> None:
        if self.is_weighted and self.phase in (Phase.LOCAL, Phase.REDUCED):
            self.norm()

    def whole(self, info: ParamInfo, *, pins: bool = False) -> Tensor:
        self._find_weight()
        return self._wholes.get(info, pins=pins)

    def has_whole(self, info: ParamInfo) -> bool:
        return info in self._wholes

    def note_only_read(self, info: ParamInfo) -> None:
        self._wholes.forget_unless_in_use(info)

    def zero(self, info: ParamInfo) -> None:
        self._dropped.add(info)
        self.sums.edits.pop(info, None)
        self.clipped_alone.discard(info)
        if info in self.used_here:
            self.zeroed.add(info)
        if info in self._wholes:
            self._wholes.refresh([info])

    def _is_in_sums(self, info: ParamInfo) -> bool:
        return self.has_sums and self.phase is not Phase.LOCAL and info not in self._dropped

    def edit(self, infos: list[ParamInfo], edit: Edit) -> None:
        self._find_weight()
        noted = {i for i in infos if self._is_in_sums(i) and not self._wholes.is_changed(i)}
        if noted:
            self.sums.take_over_clipping()
        for info in infos:
            if info in noted:
                self.sums.edits[info].append(edit)
            elif self.phase is Phase.LOCAL or info in self._wholes or not edit.is_scaling:
                edit.apply([self._wholes.get(info)])
        self._wholes.refresh(noted)

    def norms(self, infos: list[ParamInfo], order: float) -> list[Tensor]:
        """Returns the gradients' norms in fp32. Those that are not at hand are read whole."""
        self._find_weight()
        known: list[Tensor | None] = [None] * len(infos)
        if self.has_sums and self.phase is not Phase.LOCAL:
            if order == self.norm_type:
                known = self.sums.norms(infos, None)
            elif order > 0 and _compat.clipping_limit() not in (None, torch.inf):
                known = self.sums.norms(infos, order)  # To clip is to write, as all ranks must.
        norms = []
        for info, norm in zip(infos, known, strict=True):
            if norm is None or info in self._dropped or self._wholes.is_changed(info):
                values = self.value(info) if info.param.numel() else self.sums.total_norm * 0
                norm = torch.linalg.vector_norm(values, order, dtype=torch.float64).float()
            norms.append(norm)
        return norms

    def unscale_some(self, infos: list[ParamInfo], inverse: Tensor) -> Tensor:
        """Unscales for PyTorch's `GradScaler`, which comes once for each type. Returns the norm.

        If the norm is yet to be measured, the first call has the engine unscale all gradients, so
        that it knows how low the scale has fallen.
        """
        if not self.is_measured:
            self.unscale(inverse.reciprocal())
            self._unscaled = set(self.trained)
            self.norm()
        if scaled := [info for info in infos if info not in self._unscaled]:
            self.edit(scaled, Edit("mul", inverse.view(()).clone()))
        self._unscaled.difference_update(infos)
        return self.sums.total_norm

    # Following the passes.

    def note_pass(self) -> None:
        """Notes a backward pass, in which some rank may have used any unfrozen parameter."""
        with _compat.without_subclass_function():
            self._maybe_with_grad.update([i for i in self.trained if i.param.requires_grad])

    def note_end_of_pass(self, *, has_reduced: bool) -> None:
        """After a reduction it finds out which parameters any rank has used.

        That is collective, but only a rank that has left a parameter unused waits for the others.
        """
        self.phase = Phase.REDUCED if has_reduced else Phase.LOCAL
        if has_reduced:
            asked = {info.index: info for info in self._maybe_with_grad - self.with_grad}
            used = self.engine.find_used(list(asked), stream=self.stream)
            self.with_grad.update(asked[index] for index in used)
            self._maybe_with_grad.clear()
            self.clipped_alone.clear()
            self.has_sums = True
            self.sums.note_new_norms()
        self._wholes.refresh()

    def install_stand_ins(self, *, wherever_possible: bool = False) -> None:
        """With `wherever_possible` they serve to notice that the program clears the gradients."""
        unsure = self._maybe_with_grad if wherever_possible or self.is_weighted else self.used_here
        self.stand_ins.install(self, self.with_grad | unsure)

    # Clearing.

    def detect_clearing(self, *, is_zero_grad: bool = False) -> None:
        """Notes what the program has cleared. Collective if that is all that a pass has reduced."""
        if displaced := self.stand_ins.displaced():
            self._note_displaced(displaced)
        # Under `no_sync` the ranks have different gradients, so none knows what all have cleared.
        is_alone = self.phase is Phase.LOCAL and not self.is_weighted
        is_all = bool(self._dropped) and self._dropped.issuperset(self.stand_ins.installed)
        if is_alone and not (is_zero_grad and self.has_sums):
            return
        if is_all or is_zero_grad:
            if self.phase is not Phase.EMPTY:
                self.engine.skip(stream=self.stream)
            self.forget_sums()

    def _note_displaced(self, infos: list[ParamInfo]) -> None:
        self.stand_ins.retire(infos, self._wholes.get)
        if self._wholes or self.sums.edits or self.clipped_alone:
            for info in infos:
                self._wholes.forget(info)
                self.sums.edits.pop(info, None)
                if info.param.grad is None:
                    self.clipped_alone.discard(info)
        self._dropped.update(infos)
        for members in (self.with_grad, self._maybe_with_grad, self.used_here, self.zeroed):
            members.difference_update(infos)

    def forget_sums(self) -> None:
        """Follows the engine, once it has skipped or loaded and so has no gradients."""
        self.phase, self.has_sums, self.is_lost = Phase.EMPTY, False, False
        self._dropped, self._unscaled = set(), set()
        self._maybe_with_grad.clear()
        self.sums.reset()
        if self.engine.stage == 3:
            self.engine.free_grads(stream=self.stream)

    def zero_grad(self, *, set_to_none: bool) -> None:
        with _compat.without_subclass_function():
            for info in self.trained:
                if set_to_none:
                    info.param.grad = None
                elif info.param.grad is not None:
                    info.param.grad.detach().zero_()
        self.clipped_alone.clear()
        self.detect_clearing(is_zero_grad=True)

    # From the passes to the step. These methods are collective.

    def commit(self, *, before_pass: bool) -> None:
        """Gives the engine what the program has made of the gradients, for a pass or for the norm.

        What is written before a pass becomes this rank's own gradient, which the pass averages as
        DDP's would. Otherwise each rank keeps its slice of it.
        """
        if self.is_weighted and self.has_sums and self.phase is Phase.EMPTY:
            self.forget_sums()
            self.is_lost = True
        written = {info: self.value(info) for info in self._wholes.changed()}
        before_pass |= self.phase is Phase.LOCAL
        if not self.has_sums or (before_pass and not self.is_weighted):
            self.carried.update((info, each.to(info.param.dtype)) for info, each in written.items())
            self._dropped.update(written)
            written = {}
        dropped, self._dropped = self._dropped, set()
        if self.phase is Phase.LOCAL:
            for info in dropped:
                self.engine.drop_grad(info.index, stream=self.stream)
        must_reopen = self.phase is Phase.EMPTY or (before_pass and self.is_measured)
        if before_pass or self.phase is Phase.EMPTY:
            self.sums.unedited_norm = None
        elif self.has_sums and (written or self.sums.edits):
            self.sums.keep_norm(self.norm_type)
        if self.has_sums and (must_reopen or dropped or written or self.sums.edits):
            self._edit_sums(dropped, written, keeps_scale=self.is_measured and not before_pass)

    def _edit_sums(
        self, dropped: set[ParamInfo], written: dict[ParamInfo, Tensor], *, keeps_scale: bool
    ) -> None:
        was_unscaled = self.is_measured and self.sums.loss_scale is not None
        try:
            self.sums.begin_edit(self.with_grad | self.used_here)
        except MismatchError as error:
            raise MismatchError(f"{error}\nThat is because {CHANGED_DIFFERENTLY}") from None
        self.phase = Phase.LOCAL if self.phase is Phase.LOCAL else Phase.REDUCED
        agreement = self.sums.apply_edits(dropped, written, keeps_scale=keeps_scale)
        if was_unscaled and not keeps_scale:
            self.engine.unscale(export(torch.ones(1, device=self.device)), stream=self.stream)
        self.engine.join(stream=self.stream)
        # The comparison is also the fence after which a rank may read the others' shards again.
        if agreement.differs(late_flag=self):
            raise MismatchError(CHANGED_DIFFERENTLY)

    def check_clipping(self) -> None:
        """Before the step's own pass: raises if the ranks have clipped different gradients."""
        clipped, self.clipped_alone = self.clipped_alone, set()
        if not clipped:
            return
        agreement, names = GradAgreement(self.comm), []
        for position, info in enumerate(self.trained):
            if info in clipped and info.param.grad is not None:
                agreement.note_values(position, info.param.grad.to_dense())
                names.append(info.name)
        if agreement.differs():
            raise OrderError(
                f'the gradient of "{next(iter(names), "")}" was clipped while it was still this '
                "rank's own, since it was assigned or is from under no_sync. To clip the average, "
                "use optimizer.clip_grad_norm_(), or max_grad_norm or max_grad_value in shard()."
            )

    def norm(self) -> Tensor:
        """Returns the norm of all gradients, before any clipping that is left to the update."""
        self.ensure_reduced(self)
        if not self.is_measured:
            with _compat.profiled("norm"):
                self.engine.norm(export(self.sums.total_norm), stream=self.stream)
            self.phase = Phase.MEASURED
            if self.is_weighted:
                self.sums.divisor = None
            self.sums.note_new_norms()
            self._wholes.refresh()
        return self.sums.total_norm

    def unscale(self, scale: Tensor) -> None:
        """Has the engine divide the gradients by a loss scale. `norm` must follow."""
        self.ensure_reduced(self)
        self.sums.loss_scale = scale.to(self.device, copy=True).view(())
        self.engine.unscale(export(self.sums.loss_scale), stream=self.stream)
        self._wholes.refresh()

    def clip_in_update(self, max_norm: float) -> Tensor:
        """Leaves a limit on the norm to the update, and returns the norm."""
        self.sums.take_over_clipping()
        norm = self.norm().float()
        self.sums.max_norm = max_norm if max_norm != torch.inf else None
        self._wholes.refresh()
        return norm

    def finalize(self) -> GradShards:
        """Divides and clips the shards now, for an optimizer that does not run fused."""
        if self.phase is not Phase.FINAL:
            sums = self.sums
            self.engine.clip(max_norm=sums.max_norm, max_value=sums.max_value, stream=self.stream)
            self.phase = Phase.FINAL
            sums.note_finalized()
        if self._final_shards.device != self.device:
            self.engine.wait()  # The host is about to read what the GPU has sent it.
        return self._final_shards

    @functools.cached_property
    def _final_shards(self) -> GradShards:
        return GradShards(self.engine, self.trained, "grad")

    def end_step(self) -> None:
        """Follows the engine's update, after which the gradients stay until they are cleared."""
        if not self.with_grad:
            self.forget_sums()
        self.phase, self._unscaled = Phase.EMPTY, set()
        self._wholes.refresh()
