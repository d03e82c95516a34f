"""An engine's summed gradients as the program sees them: averaged, unscaled and edited.

Scaling and clamping by a number are only noted here, and applied to whatever is read. They reach
the shards later, in a call that all ranks make, since until then another rank may be reading those.
"""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..._core import Communicator, Engine
from .. import _compat
from .._tensors import export, gather_rows, stream_of
from .grad_agreement import GradAgreement
from .grad_shards import GradShards
from .params import ParamInfo

_ON_LISTS = {
    "mul": _compat.foreach_mul_,
    "div": _compat.foreach_div_,
    "clamp_min": _compat.foreach_clamp_min_,
    "clamp_max": _compat.foreach_clamp_max_,
}


@dataclass(eq=False, frozen=True)
class Edit:
    kind: Literal["mul", "div", "clamp_min", "clamp_max"]
    # A number, or a tensor of one that nothing else will change.
    operand: float | Tensor

    @property
    def is_scaling(self) -> bool:
        return self.kind in ("mul", "div")

    def apply(self, tensors: list[Tensor], unit: float = 1) -> None:
        """Edits tensors whose values count `unit` times."""
        operand = self.operand if self.is_scaling else float(self.operand) / unit
        if isinstance(operand, Tensor):
            operand = operand.to(tensors[0].device)
        _ON_LISTS[self.kind](tensors, operand)

    def on_norm(self, norm: Tensor) -> Tensor:
        operand = self.operand
        factor = operand.abs().to(norm.device) if isinstance(operand, Tensor) else abs(operand)
        return norm * factor if self.kind == "mul" else norm / factor


class GradSums:
    """A gradient is its sum times `_unit`, clipped as the update will, and then with its edits."""

    def __init__(
        self, comm: Communicator, engine: Engine, infos: list[ParamInfo], shard_ranks: int
    ) -> None:
        self._comm = comm
        self._engine = engine
        self._trained = [info for info in infos if info.is_trained]
        self._positions = {info: position for position, info in enumerate(self._trained)}
        self._index_count = sum(len(info.indices) for info in infos)
        self._shard_ranks = shard_ranks
        self._device = torch.device(comm.device)
        # The norm of all gradients, from the engine's latest measurement.
        self.total_norm = torch.zeros((), dtype=torch.float64, device=self._device)
        # The norm that they had before the program changed them, if it has.
        self.unedited_norm: Tensor | None = None
        self.reset()

    def reset(self) -> None:
        """The sums are plain sums over the ranks."""
        # What they are divided by. None stands for the weight of the engine's latest report.
        self.divisor: float | None = self._comm.size
        self.loss_scale: Tensor | None = None
        # The limits that the update applies, or has applied, without changing the sums.
        self.max_norm: float | None = None
        self.max_value: float | None = None
        self.edits: defaultdict[ParamInfo, list[Edit]] = defaultdict(list)
        self.note_new_norms()

    def note_new_norms(self) -> None:
        # The edits that the sums have had since the engine took their norms.
        self._since_norms: list[Edit] = []
        self._engine_norms: Tensor | None = None
        self._shard_norms: dict[float, Tensor] = {}

    def note_finalized(self) -> None:
        """Follows the engine's `clip`, which divides and clips the sums themselves."""
        since_norms = [*self._unscaling(), *self._clipping()]
        self.reset()
        self.divisor, self._since_norms = 1, since_norms

    def _unscaling(self) -> list[Edit]:
        divisor = self._engine.report().weight if self.divisor is None else self.divisor
        edits = [Edit("div", divisor or torch.inf)]
        return edits if self.loss_scale is None else [*edits, Edit("div", self.loss_scale)]

    def _clipping(self) -> list[Edit]:
        edits = []
        if self.max_norm is not None:
            factor = (self.max_norm / (self.total_norm + 1e-6)).clamp(max=1)
            edits.append(Edit("mul", factor.float()))
        if self.max_value is not None:
            edits += [Edit("clamp_min", -self.max_value), Edit("clamp_max", self.max_value)]
        return edits

    def take_over_clipping(self) -> None:
        """Turns the limits that were left to the update into edits, so that others can follow."""
        if clipping := self._clipping():
            for info in self._trained:
                self.edits[info][:0] = clipping
        self.max_norm = self.max_value = None

    # Reading, which needs no other rank.

    def read(self, info: ParamInfo, tensor: str = "grad/sum") -> Tensor:
        """Returns a whole gradient in fp32. With "grad/local" it is what is not yet reduced."""
        values = torch.empty(info.param.shape, dtype=torch.float32, device=self._device)
        self._engine.read(info.index, tensor, export(values), stream=stream_of(self._device))
        if tensor == "grad/sum":
            for edit in (*self._unscaling(), *self._clipping(), *self.edits.get(info, ())):
                edit.apply([values])
        return values

    def norms(self, infos: list[ParamInfo], order: float | None) -> list[Tensor | None]:
        """Returns each gradient's norm in fp32, or None for one that has been clamped.

        With an `order` they come from the shards, which is collective. Without, they are the
        engine's.
        """
        shared = [*(() if order else self._since_norms), *self._unscaling(), *self._clipping()]
        norms = self._of_shards(order) if order else self._of_engine()
        if not all(edit.is_scaling for edit in shared):
            return [None] * len(infos)
        norms = functools.reduce(lambda values, edit: edit.on_norm(values), shared, norms).float()
        found: list[Tensor | None] = []
        for info in infos:
            norm, own = (
                norms[self._positions[info] if order else info.index],
                self.edits.get(info, []),
            )
            is_known = all(edit.is_scaling for edit in own)
            found.append(
                functools.reduce(lambda n, e: e.on_norm(n), own, norm) if is_known else None
            )
        return found

    def _of_engine(self) -> Tensor:
        if self._engine_norms is None:
            norms = torch.empty(self._index_count, dtype=torch.float64, device=self._device)
            self._engine.grad_norms(export(norms), stream=stream_of(self._device))
            self._engine_norms = norms
        return self._engine_norms

    def _of_shards(self, order: float) -> Tensor:
        if order not in self._shard_norms:
            self._wait_for_engine()
            rows = gather_rows(self._comm, self._shards.norms(order).to(self._device))
            one_replica = rows[: self._shard_ranks]
            self._shard_norms[order] = torch.linalg.vector_norm(one_replica, order, dim=0)
        return self._shard_norms[order]

    @functools.cached_property
    def _shards(self) -> GradShards:
        return GradShards(self._engine, self._trained, "grad/sum")

    def _wait_for_engine(self) -> None:
        self._engine.join(stream=stream_of(self._device))
        if self._shards.device != self._device:
            self._engine.wait()

    def keep_norm(self, order: float) -> None:
        """Notes the norm of all gradients, before the first change of a step reaches the shards."""
        if self.unedited_norm is None:
            norms = self._of_engine()[self._indices]
            norm = torch.linalg.vector_norm(norms, order)
            self.unedited_norm = functools.reduce(
                lambda n, e: e.on_norm(n), self._unscaling(), norm
            )

    @functools.cached_property
    def _indices(self) -> Tensor:
        indices = torch.tensor([info.index for info in self._trained], device="cpu")
        return indices.to(self._device, non_blocking=True)

    # Writing, which is collective.

    def begin_edit(self, used: Collection[ParamInfo]) -> None:
        """Lets this rank write to its shards. Only the parameters in `used` have gradients."""
        self._engine.edit_grads([info.index for info in used], stream=stream_of(self._device))
        self._wait_for_engine()

    def store(self, info: ParamInfo, values: Tensor, unit: float) -> None:
        """Stores this rank's slice of a whole gradient, in sums whose values count `unit` times."""
        shard, first = self._shards.of[info], self._shards.first[info]
        shard.copy_(values.reshape(-1)[first : first + len(shard)]).div_(unit)

    def _make_plain(self) -> None:
        """Undoes a loss scale, and the division that an update has left in the sums."""
        edits = [] if self.loss_scale is None else [Edit("div", self.loss_scale)]
        if self.divisor is not None and self.divisor != self._comm.size:
            edits.append(Edit("mul", self._comm.size / self.divisor))
            self.divisor = self._comm.size
        for edit in edits:
            edit.apply(list(self._shards.of.values()))
        self.loss_scale = None

    def apply_edits(
        self, dropped: set[ParamInfo], wholes: dict[ParamInfo, Tensor], *, keeps_scale: bool
    ) -> GradAgreement:
        """After `begin_edit`, makes the shards what the program has made of the gradients.

        Unless the step `keeps_scale`, the sums become plain ones, to which a pass can add.
        """
        self.take_over_clipping()
        shards, agreement = self._shards.of, GradAgreement(self._comm)
        if not keeps_scale:
            self._make_plain()
        groups: defaultdict[tuple[Edit, ...], list[ParamInfo]] = defaultdict(list)
        for info, own in self.edits.items():
            groups[tuple(own)].append(info)
        unit = 1.0
        if wholes or not all(edit.is_scaling for edits in groups for edit in edits):
            for edit in self._unscaling():
                unit /= float(edit.operand)
        for edits, infos in groups.items():
            for edit in edits:
                edit.apply([shards[info] for info in infos], unit)
                agreement.note_edit((self._positions[info] for info in infos), edit.operand)
        if dropped:
            _compat.foreach_zero_([shards[info] for info in dropped])
        for info, values in wholes.items():
            self.store(info, values, unit)
            agreement.note_values(self._positions[info], values)
        self.edits.clear()
        self.note_new_norms()
        return agreement
