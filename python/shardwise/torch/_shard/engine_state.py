"""One engine and the parameters that it holds. A sharded model has one for each optimizer."""

import contextlib
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _exit
from ..._core import Communicator, Engine, Param
from ...errors import FatalError, OrderError
from .. import _compat
from .._tensors import NATIVE, TRAINABLE, bytes_of, copy_into, dense, export, stored_as, stream_of
from . import allocator
from .grad_state import GradState
from .params import ParamInfo, write_marks


def _as_array(values: Tensor) -> Any:
    return export(values if values.dtype in NATIVE else bytes_of(values))


class EngineState:
    """Creates an engine, and moves its parameters' tensors in and out.

    The engine names a parameter's tensors "weights" (what the model computes with), "master" (their
    fp32 values), "grad", "step", and those of the optimizer's state. A `tensor` argument is such a
    name.
    """

    def __init__(
        self,
        comm: Communicator,
        infos: list[ParamInfo],
        compute_dtype: torch.dtype | None,
        options: dict[str, Any],
    ) -> None:
        """Collective. `options` are the keywords of `Engine`."""
        self.comm = comm
        self.device = torch.device(comm.device)
        self.infos = infos
        self.trained = [info for info in infos if info.is_trained]
        # The engine's number for each of the model's units in which it has a parameter.
        self.unit_numbers = {unit: i for i, unit in enumerate(sorted({p.unit for p in infos}))}
        # The type that each parameter has in the engine.
        self.dtypes: dict[ParamInfo, torch.dtype] = {}
        for info in infos:
            is_cast = info.dtype in TRAINABLE and not info.keeps_dtype
            self.dtypes[info] = compute_dtype if compute_dtype and is_cast else info.dtype
        self.allocator = None
        if allocator.is_needed(self.device, options["stage"]):
            self.allocator = allocator.Allocator(self.device)
            self.allocator.trim()  # The engine allocates its permanent memory by itself.
        self._forms = {info: (self.dtypes[info], self.device, info.param.shape) for info in infos}
        params = self._engine_params()
        self.engine = Engine(comm, params, allocator=self.allocator, stream=self.stream, **options)
        shard_ranks = options["shard_ranks"] or (comm.size if self.engine.stage else 1)
        first = comm.rank // shard_ranks * shard_ranks
        # The ranks that have all the shards between them, this one among them.
        self.shard_group = range(first, first + shard_ranks)
        self.grads = GradState(comm, self.engine, infos, shard_ranks, options)
        self._marks: list[tuple[int, int]] = []
        # The storage through which each parameter has last been given the engine's memory.
        self._storages: dict[ParamInfo, weakref.ref[torch.UntypedStorage]] = {}
        # The storages of earlier engines that the program still has, with their parameters' names.
        self.left_behind = weakref.WeakKeyDictionary[torch.UntypedStorage, str]()
        _exit.on_exit(self, EngineState._finish_at_exit)

    def _engine_params(self) -> list[Param]:
        """Describes the parameters for the engine, and fills in their `indices`."""
        params: list[Param] = []
        for info in self.infos:
            dtype, shape = stored_as(self.dtypes[info], info.param.shape)
            frozen = "frozen_with_master" if self.is_rounded(info) else "frozen"
            role = "trained" if info.is_trained else frozen
            unit = self.unit_numbers[info.unit]
            fields: Any = dict(shape=shape, dtype=dtype, group=info.group, unit=unit, role=role)
            for name in info.names:
                info.indices.append(len(params))
                tied_to = None if name == info.name else info.name
                params.append(Param(name, tied_to=tied_to, **fields))
        return params

    def _finish_at_exit(self) -> None:
        """Waits for the queued work, which other ranks count on, unless the program has failed."""
        self.engine.wait_for_save()
        if not hasattr(sys, "last_value"):
            with contextlib.suppress(FatalError):
                self.engine.wait()

    def is_rounded(self, info: ParamInfo) -> bool:
        """Whether mixed precision has taken bits from this parameter."""
        return self.dtypes[info] not in (info.dtype, torch.float32)

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    # Whole tensors. These methods are collective.

    def _dtype_of(self, info: ParamInfo, tensor: str) -> torch.dtype:
        return {"weights": self.dtypes[info], "step": torch.int64}.get(tensor, torch.float32)

    def fetch(
        self, info: ParamInfo, tensor: str, root: int = 0, device: torch.device | str = "cpu"
    ) -> Tensor | None:
        """Returns a copy of the whole tensor on the root, and None on the other ranks."""
        values = array = None
        if self.comm.rank == root:
            shape = () if tensor == "step" else info.param.shape
            values = torch.empty(shape, dtype=self._dtype_of(info, tensor), device=device)
            array = _as_array(values)
        self.engine.get_tensor(info.index, tensor, array, root=root, stream=self.stream)
        return values

    def assign(self, info: ParamInfo, tensor: str, values: Tensor | None, root: int = 0) -> None:
        """Sets the whole tensor to the root's `values`."""
        array = None
        if values is not None and self.comm.rank == root:
            array = _as_array(dense(values.detach().to(self.device, self._dtype_of(info, tensor))))
        self.engine.set_tensor(info.index, tensor, array, root=root, stream=self.stream)

    def fetch_weights(self, info: ParamInfo, root: int = 0) -> Tensor | None:
        """Fetches a parameter's most precise values, in the type that it was given in."""
        values = self.fetch(info, self._most_precise(info), root)
        return None if values is None else values.to(info.dtype)

    def assign_weights(self, info: ParamInfo, values: Tensor | None) -> None:
        self.assign(info, self._most_precise(info), values)

    def take_weights(self, info: ParamInfo, owner: "EngineState", theirs: ParamInfo) -> None:
        """Gives a parameter the precise values that it has as `theirs` in another engine."""
        values = owner.fetch(theirs, owner._most_precise(theirs), device=self.device)
        self.assign_weights(info, values)

    def _most_precise(self, info: ParamInfo) -> str:
        return "master" if info.is_trained or self.is_rounded(info) else "weights"

    # Views of the engine's own memory.

    def shard(self, info: ParamInfo, tensor: str) -> Tensor:
        return torch.from_dlpack(self.engine.shard(info.index, tensor)[0])

    def master_shard(self, info: ParamInfo) -> tuple[Tensor, int]:
        """Returns this rank's shard of the master weights, and its first element's position."""
        self.grads.are_masters_exposed = True
        array, first = self.engine.shard(info.index, "master")
        return torch.from_dlpack(array), first

    def weights(self, info: ParamInfo) -> Tensor:
        raw = torch.from_dlpack(self.engine.weights(info.index, as_bytes=True))
        dtype, shape = self.dtypes[info], info.param.shape
        return raw.view(dtype).view(shape) if len(raw) else raw.new_empty(shape, dtype=dtype)

    # The program's writes to the weights. Up to stage 2 a parameter is a view of the engine's
    # memory, and a change of its address or version counter shows that the program has written.

    def bind(self, info: ParamInfo) -> None:
        """Makes a parameter a view of the engine's weights."""
        info.param.data = self.weights(info)
        self._storages[info] = weakref.ref(info.param.untyped_storage())

    def bind_with_views(self, info: ParamInfo) -> None:
        """As `bind`, for a parameter of an earlier engine, whose views are to follow it."""
        storage = info.param.untyped_storage()
        if _compat.CAN_SWAP_MEMORY and storage.nbytes() == info.param.nbytes:
            _compat.swap_in_memory(storage, self.weights(info))
            self._storages[info] = weakref.ref(storage)
        else:
            self.bind(info)
            self.left_behind[storage] = info.name

    def refuse_stale_views(self) -> None:
        """Raises if the program still has a view that could not follow its parameter."""
        for name in self.left_behind.values():
            raise OrderError(
                f'the program has a view of "{name}", such as its data or a state dict, from '
                "before it changed what is trained, and that would not follow the step. Take it "
                "after the change, keep a clone(), or use PyTorch 2.12 or later."
            )

    def note_weights(self, changed: list[ParamInfo]) -> None:
        """Tells autograd that the engine has written to `changed`, and resets `is_edited`."""
        with _compat.without_subclass_function():
            torch.autograd.graph.increment_version([info.param for info in changed])
            self._marks = self._current_marks()

    def _current_marks(self) -> list[tuple[int, int]]:
        return [] if self.engine.stage == 3 else write_marks(self.infos)

    def is_edited(self) -> bool:
        """Whether a version counter has moved since `note_weights`. Assigned data is taken in."""
        now = self._current_marks()
        if now == self._marks:
            return False
        rows = list(zip(self.infos, now, self._marks, strict=True))
        for info, (address, _), (expected, _) in rows:
            if address != expected:
                self._take_assigned(info)
        return any(version != expected for _, (_, version), (_, expected) in rows)

    def _take_assigned(self, info: ParamInfo) -> None:
        """Turns an assignment to `param.data` into a write to the engine's weights."""
        param = info.param
        if (param.dtype, param.device, param.shape) != self._forms[info]:
            raise OrderError(
                f'"{info.name}" has been given another type, device or shape, as by to() or '
                "half(), and would not be trained. Do that before shard()."
            )
        if self._storages[info]() is not None:
            raise OrderError(
                f'"{info.name}" has been given other memory, while the program still has the old '
                "data, which Shardwise would overwrite. Keep a clone() of it, or assign it back."
            )
        copy_into(self.weights(info), param.detach())
        self.bind(info)

    def adopt_edits(self) -> None:
        """Makes rank 0's writes to the weights those of all ranks, and of the master weights."""
        if self.is_edited():
            self._broadcast_weights()
        else:
            self.grads.reconcile_masters()

    def adopt_weights(self) -> None:
        """Makes rank 0's weights those of all ranks, also where it has assigned `param.data`."""
        for info in self.infos:
            weights = self.weights(info)
            if info.param.data_ptr() != weights.data_ptr():
                weights.copy_(info.param.detach())
                self.bind(info)
        self._broadcast_weights()

    def _broadcast_weights(self) -> None:
        self.engine.gather_begin(writable=True, stream=self.stream)
        self.engine.gather_end(stream=self.stream)
        self.note_weights([])
