"""One engine, with the parameters of one optimizer, and the state of their gradients."""

import contextlib
import enum
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .. import _exit
from .._core import Communicator, Engine, Param
from ..errors import FatalError, OrderError
from . import _allocator, _compat
from ._grad_shards import GradShards
from ._gradient import ShardedGradient
from ._handover import Handover
from ._inventory import Entry
from ._tensors import dense, export, name_of, stream_of


class Phase(enum.IntEnum):
    EMPTY = enum.auto()
    # Added up on each rank, under no_sync.
    LOCAL = enum.auto()
    REDUCED = enum.auto()
    # The norm is known, and the update will divide and clip.
    MEASURED = enum.auto()
    # The shards of the gradient are final, for the program to read and change.
    OPEN = enum.auto()


class Part:
    def __init__(
        self,
        comm: Communicator,
        entries: list[Entry],
        compute_dtype: torch.dtype | None,
        unit_numbers: dict[Any, int],
        buffers: list[Param],
        options: dict[str, Any],
    ) -> None:
        self.comm = comm
        self.device = torch.device(comm.device)
        self.entries = entries
        self.trained = [entry for entry in entries if entry.is_trained]
        self.unit_numbers = unit_numbers
        self.norm_type: float = options["norm_type"]
        self.is_weighted: bool = options["weighted"]
        self.allocator = None
        if _allocator.is_needed(self.device, options["stage"]):
            self.allocator = _allocator.Allocator(self.device)
            self.allocator.trim()  # The engine's lasting memory is its own.
        self.engine = self._create(compute_dtype, buffers, options)
        self.handover = Handover(self.engine, self.trained, self.device)
        self.phase = Phase.EMPTY
        # A limit on the norm that the update has yet to apply.
        self.max_norm: float | None = None
        # Whether a step has used up gradients that plain PyTorch would still be adding to.
        self.is_spent = False
        # Parameters whose gradient is zero rather than None if they go unused.
        self.zeroed: set[Entry] = set()
        self.ever_given: set[Entry] = set()
        # Those that would have a `grad` in plain PyTorch, as far as all ranks know.
        self.with_gradient: set[Entry] = set()
        self.stand_ins: dict[Entry, ShardedGradient] = {}
        self._shown: dict[Entry, ShardedGradient] = {}
        self._norm = torch.zeros((), dtype=torch.float64, device=self.device)
        self._norms: dict[float, Tensor] = {}
        self._replicas = comm.size // (
            options["shard_ranks"] or (comm.size if self.engine.stage else 1)
        )
        self._seen: list[tuple[int, int]] = []
        # Completes the passes so far.
        self.settle: Any = None
        _exit.on_exit(self, Part._finish_at_exit)

    def _finish_at_exit(self) -> None:
        """The other ranks count on the work that is queued, unless the program has failed."""
        self.engine.wait_for_save()
        if not hasattr(sys, "last_value"):
            with contextlib.suppress(FatalError):
                self.engine.wait()

    def _create(
        self, compute_dtype: torch.dtype | None, buffers: list[Param], options: dict[str, Any]
    ) -> Engine:
        params: list[Param] = []
        self.dtypes: dict[Entry, torch.dtype] = {}
        for entry in self.entries:
            param = entry.param
            is_cast = param.is_floating_point() and not entry.keeps_dtype
            dtype = self.dtypes[entry] = compute_dtype if compute_dtype and is_cast else param.dtype
            for name in entry.names:
                entry.indices.append(len(params))
                params.append(
                    Param(
                        name,
                        shape=param.shape,
                        dtype=name_of(dtype),
                        group=entry.group,
                        unit=self.unit_numbers[entry.unit],
                        tied_to=None if name == entry.name else entry.name,
                        role="trained" if entry.is_trained else "frozen",
                    )
                )
        return Engine(
            self.comm, params + buffers, allocator=self.allocator, stream=self.stream, **options
        )

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    # Whole tensors. Both are collective.

    def fetch(self, entry: Entry, tensor: str, root: int = 0, device: Any = "cpu") -> Tensor | None:
        values = None
        if self.comm.rank == root:
            dtype = {"weights": self.dtypes[entry], "step": torch.int64}.get(tensor, torch.float32)
            shape = () if tensor == "step" else entry.param.shape
            values = torch.empty(shape, dtype=dtype, device=device)
        array = None if values is None else export(values)
        self.engine.get_tensor(entry.indices[0], tensor, array, root=root, stream=self.stream)
        return values

    def assign(self, entry: Entry, tensor: str, values: Tensor | None, root: int = 0) -> None:
        array = None
        if values is not None and self.comm.rank == root:
            dtype = {"weights": self.dtypes[entry], "step": torch.int64}.get(tensor, torch.float32)
            array = export(dense(values.detach().to(self.device, dtype)))
        self.engine.set_tensor(entry.indices[0], tensor, array, root=root, stream=self.stream)

    def fetch_weights(self, entry: Entry, root: int = 0) -> Tensor | None:
        """In the type that the parameter was given in."""
        values = self.fetch(entry, "master" if entry.is_trained else "weights", root)
        return None if values is None else values.to(entry.dtype)

    def assign_weights(self, entry: Entry, values: Tensor | None) -> None:
        self.assign(entry, "master" if entry.is_trained else "weights", values)

    def shard(self, entry: Entry, tensor: str) -> Tensor:
        return torch.from_dlpack(self.engine.shard(entry.indices[0], tensor)[0])

    # The weights, which up to stage 2 the program can reach.

    def note_weights(self, changed: list[Entry]) -> None:
        """The engine has written to them behind autograd's back."""
        with _compat.without_subclass_function():
            torch.autograd.graph.increment_version([entry.param for entry in changed])
            self._seen = self._look()

    def _look(self) -> list[tuple[int, int]]:
        if self.engine.stage == 3:
            return []
        return [(entry.param.data_ptr(), _compat.version_of(entry.param)) for entry in self.entries]

    def is_edited(self) -> bool:
        now = self._look()
        if now == self._seen:
            return False
        for entry, (address, _), (expected, _) in zip(self.entries, now, self._seen, strict=True):
            if address != expected:
                raise OrderError(
                    f'"{entry.name}" has been given other memory, as by to(), half() or an '
                    "assignment to its data, and would not be trained. Do that before shard()."
                )
        return True

    def adopt_edits(self, *, surely: bool = False) -> None:
        """Makes rank 0's writes to the weights those of all ranks, and of the master weights."""
        for entry in self.entries if surely else ():
            home = torch.from_dlpack(self.engine.weights(entry.indices[0]))
            if entry.param.data_ptr() != home.data_ptr():
                entry.param.data = home.copy_(entry.param.detach())
        if self.is_edited() or surely:
            self.engine.gather_begin(writable=True, stream=self.stream)
            self.engine.gather_end(stream=self.stream)
            self.note_weights([])

    # What `param.grad` shows.

    def note_pass(self) -> None:
        self.with_gradient.update(entry for entry in self.trained if entry.param.requires_grad)

    def show(self, *, mid_pass: bool = False) -> None:
        is_zero = self.phase is Phase.EMPTY and not self.is_spent and not mid_pass
        for index, entry in enumerate(self.trained):
            if (
                entry in self.with_gradient
                and entry not in self._shown
                and entry.param.grad is None
            ):
                if entry not in self.stand_ins:
                    self.stand_ins[entry] = ShardedGradient(self, index)
                entry.param.grad = self._shown[entry] = self.stand_ins[entry]
                self._shown[entry].is_zeroed = is_zero

    def hide(self) -> None:
        for entry, stand_in in self._shown.items():
            if entry.param.grad is stand_in:
                entry.param.grad = None
        self._shown = {}

    def notice_clearing(self) -> None:
        """Follows what the program has done to `param.grad`, as by `model.zero_grad()`."""
        shown = self._shown
        gone = [
            e for e, stand_in in shown.items() if e.param.grad is not stand_in or stand_in.is_zeroed
        ]
        if len(gone) == len(shown) and gone:
            self.clear(zeroed={entry for entry in gone if entry.param.grad is shown[entry]})
        elif gone and self.phase is not Phase.EMPTY:
            raise OrderError(
                f'the gradient of "{gone[0].name}" was cleared or replaced, but those of one '
                "optimizer are summed together, and can be cleared only together"
            )

    def clear(self, zeroed: set[Entry]) -> None:
        self.hide()
        self.zeroed = zeroed & self.ever_given
        self.ever_given &= zeroed
        self.with_gradient &= zeroed
        self.stand_ins = {entry: each for entry, each in self.stand_ins.items() if entry in zeroed}
        if self.phase is not Phase.EMPTY:
            self.engine.skip(stream=self.stream)
        self.end_step()
        self.is_spent = False
        self.show()

    def end_step(self) -> None:
        self.phase, self.max_norm = Phase.EMPTY, None
        self._norms = {}

    # The reduced gradient. All of this is collective.

    def norm(self) -> Tensor:
        """As it was reduced, before anything has clipped or scaled it."""
        if self.phase < Phase.MEASURED:
            self.settle(self)
            self.engine.norm(export(self._norm), stream=self.stream)
            self.phase = Phase.MEASURED
        return self._norm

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

    def writable_gradients(self, entries: list[Entry]) -> list[Tensor]:
        self.open()
        self._norms = {}
        return [self.grad_shards.of[entry] for entry in entries]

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
            shard_group = rows[: len(rows) // self._replicas]
            self._norms[order] = torch.linalg.vector_norm(shard_group, order, dim=0)
        return self._norms[order]
