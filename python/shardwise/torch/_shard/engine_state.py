"""One engine, with the parameters of one optimizer, and the state of their gradients."""

import contextlib
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _exit
from ..._core import Communicator, Engine, Param
from ...errors import FatalError, OrderError
from .. import _compat
from .._tensors import NATIVE, TRAINABLE, bytes_of, dense, export, stored_as, stream_of
from . import allocator
from .grad_batcher import GradBatcher
from .grad_edits import GradEdits
from .grad_shards import GradShards
from .params import ParamInfo
from .sharded_grad import ShardedGradient


class Phase(enum.IntEnum):
    EMPTY = enum.auto()
    # Added up on each rank, under no_sync.
    LOCAL = enum.auto()
    REDUCED = enum.auto()
    # The norm is known, and the update will divide and clip.
    MEASURED = enum.auto()
    # The shards of the gradient are final, for the program to read and change.
    OPEN = enum.auto()


def _as_array(values: Tensor) -> Any:
    return export(values if values.dtype in NATIVE else bytes_of(values))


_live: "weakref.WeakSet[EngineState]" = weakref.WeakSet()


def _refuse_own_gradients(gradients: list[Tensor]) -> None:
    plain = {id(each) for each in gradients if not isinstance(each, ShardedGradient)}
    for engine_state in _live if plain else ():
        for info in engine_state.trained if engine_state.comm.size > 1 else ():
            if id(info.param.grad) in plain:
                raise OrderError(
                    f'the gradient that was assigned to "{info.name}" is still this rank\'s own, '
                    "and is averaged only in the step. To clip the average, use "
                    "optimizer.clip_grad_norm_(), or max_grad_norm or max_grad_value in shard()."
                )


class EngineState:
    def __init__(
        self,
        comm: Communicator,
        infos: list[ParamInfo],
        compute_dtype: torch.dtype | None,
        unit_numbers: dict[int, int],
        options: dict[str, Any],
    ) -> None:
        self.comm = comm
        self.device = torch.device(comm.device)
        self.infos = infos
        self.trained = [info for info in infos if info.is_trained]
        self.unit_numbers = unit_numbers
        self.norm_type: float = options["norm_type"]
        self.is_weighted: bool = options["weighted"]
        self.allocator = None
        if allocator.is_needed(self.device, options["stage"]):
            self.allocator = allocator.Allocator(self.device)
            self.allocator.trim()  # The engine's lasting memory is its own.
        self.engine = self._create(compute_dtype, options)
        self.grad_batcher = GradBatcher(self.engine, self.trained, self.device)
        self.grad_edits = GradEdits(comm)
        self.phase = Phase.EMPTY
        # A limit on the norm that the update has yet to apply.
        self.max_norm: float | None = None
        # Whether a step has used up gradients that plain PyTorch would still be adding to.
        self.is_spent = False
        # Parameters whose gradient is zero rather than None if they go unused.
        self.zeroed: set[ParamInfo] = set()
        self.ever_given: set[ParamInfo] = set()
        # Those that would have a `grad` in plain PyTorch.
        self.with_gradient: set[ParamInfo] = set()
        # Those that may have one on some rank, in passes that have not been reduced.
        self._in_doubt: set[ParamInfo] = set()
        # Those that PyTorch's scaler has yet to come to, though the engine has unscaled them all.
        self.unscaled: set[ParamInfo] = set()
        self._lends_masters = False
        self.stand_ins: dict[ParamInfo, ShardedGradient] = {}
        self._shown: dict[ParamInfo, ShardedGradient] = {}
        self._norm = torch.zeros((), dtype=torch.float64, device=self.device)
        self._norms: dict[float, Tensor] = {}
        sharers = options["shard_ranks"] or (comm.size if self.engine.stage else 1)
        first = comm.rank // sharers * sharers
        # The ranks that have all the shards between them, this one among them.
        self.shard_group = range(first, first + sharers)
        self._seen: list[tuple[int, int]] = []
        # Completes the passes so far.
        self.settle: Callable[[EngineState], None]
        _exit.on_exit(self, EngineState._finish_at_exit)
        _live.add(self)
        _compat.watch_clipping(_refuse_own_gradients)

    def detach(self) -> None:
        """The parameters are no longer the engine's."""
        self.with_gradient.clear()
        self._in_doubt.clear()
        self.hide()
        _live.discard(self)

    def _finish_at_exit(self) -> None:
        """The other ranks count on the work that is queued, unless the program has failed."""
        self.engine.wait_for_save()
        if not hasattr(sys, "last_value"):
            with contextlib.suppress(FatalError):
                self.engine.wait()

    def _create(self, compute_dtype: torch.dtype | None, options: dict[str, Any]) -> Engine:
        params: list[Param] = []
        self.dtypes: dict[ParamInfo, torch.dtype] = {}
        for info in self.infos:
            is_cast = info.dtype in TRAINABLE and not info.keeps_dtype
            self.dtypes[info] = compute_dtype if compute_dtype and is_cast else info.dtype
            dtype, shape = stored_as(self.dtypes[info], info.param.shape)
            frozen = "frozen_with_master" if self.is_rounded(info) else "frozen"
            for name in info.names:
                info.indices.append(len(params))
                params.append(
                    Param(
                        name,
                        shape=shape,
                        dtype=dtype,
                        group=info.group,
                        unit=self.unit_numbers[info.unit],
                        tied_to=None if name == info.name else info.name,
                        role="trained" if info.is_trained else frozen,
                    )
                )
        return Engine(self.comm, params, allocator=self.allocator, stream=self.stream, **options)

    def is_rounded(self, info: ParamInfo) -> bool:
        """Whether mixed precision has taken bits from its parameter."""
        return self.dtypes[info] not in (info.dtype, torch.float32)

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    # Whole tensors. Both are collective.

    def fetch(
        self, info: ParamInfo, tensor: str, root: int = 0, device: Any = "cpu"
    ) -> Tensor | None:
        values = None
        if self.comm.rank == root:
            dtype = {"weights": self.dtypes[info], "step": torch.int64}.get(tensor, torch.float32)
            shape = () if tensor == "step" else info.param.shape
            values = torch.empty(shape, dtype=dtype, device=device)
        array = None if values is None else _as_array(values)
        self.engine.get_tensor(info.indices[0], tensor, array, root=root, stream=self.stream)
        return values

    def assign(self, info: ParamInfo, tensor: str, values: Tensor | None, root: int = 0) -> None:
        array = None
        if values is not None and self.comm.rank == root:
            dtype = {"weights": self.dtypes[info], "step": torch.int64}.get(tensor, torch.float32)
            array = _as_array(dense(values.detach().to(self.device, dtype)))
        self.engine.set_tensor(info.indices[0], tensor, array, root=root, stream=self.stream)

    def fetch_weights(self, info: ParamInfo, root: int = 0) -> Tensor | None:
        """In the type that the parameter was given in."""
        values = self.fetch(info, self._most_precise(info), root)
        return None if values is None else values.to(info.dtype)

    def assign_weights(self, info: ParamInfo, values: Tensor | None) -> None:
        self.assign(info, self._most_precise(info), values)

    def _most_precise(self, info: ParamInfo) -> str:
        return "master" if info.is_trained or self.is_rounded(info) else "weights"

    # The engine's own memory.

    def shard(self, info: ParamInfo, tensor: str) -> Tensor:
        return torch.from_dlpack(self.engine.shard(info.indices[0], tensor)[0])

    def master_shard(self, info: ParamInfo) -> tuple[Tensor, int]:
        """With the position of its first element."""
        self._lends_masters = True
        array, first = self.engine.shard(info.indices[0], "master")
        return torch.from_dlpack(array), first

    def weights(self, info: ParamInfo) -> Tensor:
        raw = torch.from_dlpack(self.engine.weights(info.indices[0], as_bytes=True))
        dtype, shape = self.dtypes[info], info.param.shape
        return raw.view(dtype).view(shape) if len(raw) else raw.new_empty(shape, dtype=dtype)

    # The weights, which up to stage 2 the program can reach.

    def note_weights(self, changed: list[ParamInfo]) -> None:
        """The engine has written to them behind autograd's back."""
        with _compat.without_subclass_function():
            torch.autograd.graph.increment_version([info.param for info in changed])
            self._seen = self._look()

    def _look(self) -> list[tuple[int, int]]:
        if self.engine.stage == 3:
            return []
        return [(info.param.data_ptr(), _compat.version_of(info.param)) for info in self.infos]

    def is_edited(self) -> bool:
        now = self._look()
        if now == self._seen:
            return False
        for info, (address, _), (expected, _) in zip(self.infos, now, self._seen, strict=True):
            if address != expected:
                raise OrderError(
                    f'"{info.name}" has been given other memory, as by to(), half() or an '
                    "assignment to its data, and would not be trained. Do that before shard()."
                )
        return True

    def adopt_edits(self, *, surely: bool = False) -> None:
        """Makes rank 0's writes to the weights those of all ranks, and of the master weights."""
        for info in self.infos if surely else ():
            home = self.weights(info)
            if info.param.data_ptr() != home.data_ptr():
                info.param.data = home.copy_(info.param.detach())
        if self.is_edited() or surely:
            self.engine.gather_begin(writable=True, stream=self.stream)
            self.engine.gather_end(stream=self.stream)
            self.note_weights([])
        elif self.phase is Phase.OPEN:
            self._reconcile()

    def _reconcile(self) -> None:
        """The engine finds writes through `data` by itself, but for this phase."""
        if self._lends_masters:
            self.engine.reconcile(stream=self.stream)

    # What `param.grad` shows.

    def note_pass(self) -> None:
        self._in_doubt.update(info for info in self.trained if info.param.requires_grad)

    def note_reduction(self) -> None:
        """Collective. Only a rank that has left a parameter unused waits for the others."""
        asked = {info.indices[0]: info for info in self._in_doubt - self.with_gradient}
        used = self.engine.find_used(list(asked), stream=self.stream)
        self.with_gradient.update(asked[index] for index in used)
        self._in_doubt.clear()

    def show(self, *, mid_pass: bool = False) -> None:
        is_zero = self.phase is Phase.EMPTY and not self.is_spent and not mid_pass
        for index, info in enumerate(self.trained):
            if (
                (info in self.with_gradient or info in self._in_doubt)
                and info not in self._shown
                and info.param.grad is None
            ):
                if info not in self.stand_ins:
                    self.stand_ins[info] = ShardedGradient(self, index)
                info.param.grad = self._shown[info] = self.stand_ins[info]
                self._shown[info].is_zeroed = is_zero

    def hide(self) -> None:
        for info, stand_in in self._shown.items():
            if info.param.grad is stand_in:
                info.param.grad = None
        self._shown = {}

    def notice_clearing(self) -> None:
        """Follows what the program has done to `param.grad`, as by `model.zero_grad()`."""
        shown = self._shown
        gone = [
            e for e, stand_in in shown.items() if e.param.grad is not stand_in or stand_in.is_zeroed
        ]
        if len(gone) == len(shown) and gone:
            self.clear_grads(zeroed={info for info in gone if info.param.grad is shown[info]})
        elif gone and self.phase is not Phase.EMPTY:
            raise OrderError(
                f'the gradient of "{gone[0].name}" was cleared or replaced, but those of one '
                "optimizer are summed together, and can be cleared only together"
            )

    def clear_grads(self, zeroed: set[ParamInfo]) -> None:
        self.hide()
        self.zeroed = zeroed & self.ever_given
        self.ever_given &= zeroed
        self.with_gradient = (self.with_gradient | self._in_doubt) & zeroed
        self._in_doubt.clear()
        self.stand_ins = {info: each for info, each in self.stand_ins.items() if info in zeroed}
        if self.phase is Phase.OPEN:
            self._reconcile()
        if self.phase is not Phase.EMPTY:
            self.engine.skip(stream=self.stream)
        self.end_step()
        self.is_spent = False
        self.show()

    def end_step(self) -> None:
        self.phase, self.max_norm = Phase.EMPTY, None
        self._norms, self.unscaled = {}, set()
        self.grad_edits.clear()

    # The reduced gradient. All of this is collective.

    @property
    def is_measured(self) -> bool:
        return self.phase >= Phase.MEASURED

    def norm(self) -> Tensor:
        """As it was reduced, before anything has clipped or scaled it."""
        if self.phase < Phase.MEASURED:
            self.settle(self)
            self.engine.norm(export(self._norm), stream=self.stream)
            self.phase = Phase.MEASURED
        return self._norm

    def unscale(self, scale: Tensor) -> None:
        """Before the norm."""
        self.settle(self)
        self.engine.unscale(export(scale.to(self.device)), stream=self.stream)

    def open(self, max_value: float | None = None) -> None:
        if self.is_spent and self.phase is Phase.EMPTY:
            raise OrderError(
                "the step has used up its gradients: look at them before it, or take their norm "
                "from optimizer.report()"
            )
        if self.phase is not Phase.OPEN:
            self.norm()
            self.engine.clip(max_norm=self.max_norm, max_value=max_value, stream=self.stream)
            if self.grad_shards.device != self.device:
                self.engine.wait()  # The host is about to read what the GPU has sent it.
            self.phase, self.max_norm = Phase.OPEN, None

    @functools.cached_property
    def grad_shards(self) -> GradShards:
        return GradShards(self.engine, self.trained)

    def writable_gradients(self, infos: list[ParamInfo]) -> list[Tensor]:
        self.open()
        self._norms = {}
        return [self.grad_shards.of[info] for info in infos]

    def norms(self, order: float) -> Tensor:
        """Of each trained parameter's whole gradient, in fp64."""
        if order not in self._norms:
            if not order > 0:
                raise OrderError(
                    f"the norm of a sharded gradient needs an order above 0, not {order}"
                )
            self.open()
            own = self.grad_shards.norms(order).to(self.device)
            rows = own.new_empty(self.comm.size, len(own))
            self.comm.all_gather(export(own), export(rows), stream=self.stream)
            shard_group = rows[: len(self.shard_group)]
            self._norms[order] = torch.linalg.vector_norm(shard_group, order, dim=0)
        return self._norms[order]
