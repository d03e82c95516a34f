"""One engine and the parameters that it holds. A sharded model has one for each optimizer."""

import contextlib
import itertools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _exit
from ..._core import Communicator, Engine, Param
from ...errors import FatalError, MismatchError, OrderError
from .. import _compat
from .._tensors import (
    NATIVE,
    TRAINABLE,
    bytes_of,
    copy_into,
    dense,
    export,
    gather_rows,
    rebind,
    stored_as,
    stream_of,
)
from . import allocator
from .grad_state import GradState
from .hooks import weak_callback
from .params import ParamInfo, owners, write_marks
from .subclass import plain, shares_memory
from .wholes import Wholes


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
        # Whether the weights of a pass may only approximate the masters.
        self.compresses = options["compress"] is not None and comm.interface is not None
        # Whether a rank can change its master weights alone, in a shard of fp32.
        self._has_plain_masters = options["state_bits"] != 8 and not self.compresses
        self.allocator = None
        if allocator.is_needed(self.device, options["stage"]):
            self.allocator = allocator.Allocator(self.device)
            self.allocator.trim()  # The engine allocates its permanent memory by itself.
        self._forms = {info: (self.dtypes[info], self.device, info.param.shape) for info in infos}
        params = self._engine_params()
        self.engine = Engine(comm, params, allocator=self.allocator, stream=self.stream, **options)
        shard_ranks = options["shard_ranks"] or (comm.size if self.engine.stage else 1)
        self.grads = GradState(comm, self.engine, infos, shard_ranks, options)
        # At stage 3, the weights that the program has touched outside their unit's calls.
        self.wholes = Wholes[ParamInfo](weak_callback(self._read_weights))
        # The precise values of 16-bit weights that the program has written, until they are adopted.
        self._precise: dict[ParamInfo, Tensor] = {}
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

    def claim_params(self) -> None:
        owners.update((id(info.param), self) for info in self.infos)

    def release_params(self) -> None:
        for info in self.infos:
            if owners.get(id(info.param)) is self:
                del owners[id(info.param)]

    # Whole tensors, which one rank may read alone.

    def _dtype_of(self, info: ParamInfo, tensor: str) -> torch.dtype:
        if tensor in ("weights", "weights/pass"):
            return self.dtypes[info]
        return torch.int64 if tensor == "step" else torch.float32

    def read(self, info: ParamInfo, tensor: str) -> Tensor:
        shape = () if tensor == "step" else info.param.shape
        values = torch.empty(shape, dtype=self._dtype_of(info, tensor), device=self.device)
        with _compat.profiled(f'read "{info.name}"'):
            self.engine.read(info.index, tensor, _as_array(values), stream=self.stream)
        return values

    def _read_weights(self, info: ParamInfo) -> Tensor:
        return self.read(info, "weights")

    def read_precise(self, info: ParamInfo) -> Tensor:
        """Returns the fp32 values of 16-bit weights, with all that the program has written."""
        kept = self._precise.get(info)
        master = self.read(info, "master") if kept is None else kept.to(self.device)
        weights = plain(info.param.detach())
        is_unwritten = master.to(weights.dtype) == weights
        if self.compresses and kept is None and self.engine.stage < 3:
            is_unwritten |= weights == self.weights(info)  # The engine knows of writes to those.
        return torch.where(is_unwritten, master, weights)

    def keep_precision(self, info: ParamInfo, values: Tensor) -> None:
        """Keeps for the master weights the values that are about to be rounded into a parameter."""
        self._precise[info] = plain(values.detach()).to("cpu", torch.float32, copy=True)

    def is_view_of(self, info: ParamInfo, tensor: Tensor) -> bool:
        whole = self.wholes.peek(info)
        return any(each is not None and shares_memory(tensor, each) for each in (info.param, whole))

    # Whole tensors for one rank, or from one. These methods are collective.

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

    def assign_weights(self, info: ParamInfo, values: Tensor | None, root: int = 0) -> None:
        self.assign(info, self._most_precise(info), values, root)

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
        rebind(info.param, self.weights(info))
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

    def take_over_views(self, old: "EngineState") -> None:
        """Goes on looking after the views that the program has of an earlier engine's weights."""
        old.release_params()
        self.left_behind.update(old.left_behind)
        own = {id(info.param): info for info in self.infos}
        old.wholes.move_to(
            self.wholes, {i: own[id(i.param)] for i in old.infos if id(i.param) in own}
        )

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
        if self.wholes:
            self.wholes.refresh(set(changed))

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

    def check_form(self, info: ParamInfo, values: Tensor) -> None:
        """Raises unless `values` can be assigned to a parameter's data."""
        if (values.dtype, values.device, values.shape) != self._forms[info]:
            raise OrderError(
                f'"{info.name}" has been given another type, device or shape, as by to() or '
                "half(), and would not be trained. Do that before shard()."
            )

    def _take_assigned(self, info: ParamInfo) -> None:
        """Turns an assignment to `param.data` into a write to the engine's weights."""
        param = info.param
        self.check_form(info, param)
        if self._storages[info]() is not None:
            raise OrderError(
                f'"{info.name}" has been given other memory, while the program still has the old '
                "data, which Shardwise would overwrite. Keep a clone() of it, or assign it back."
            )
        copy_into(self.weights(info), param.detach())
        self.bind(info)

    def wait_for_readers(self) -> None:
        """Waits until no rank is reading the shards, with the engine's cheapest collective."""
        self.engine.find_used([], stream=self.stream)
        self.engine.wait()

    def adopt_edits(self) -> None:
        """Makes rank 0's writes to the weights those of all ranks, and of the master weights.

        Collective, and no rank may still be reading the old values.
        """
        while self._precise and self._has_plain_masters:
            info, whole = self._precise.popitem()
            shard, first = self.master_shard(info)
            own = slice(first, first + len(shard))
            precise = whole.reshape(-1)[own].to(shard.device)
            weights = plain(info.param.detach()).reshape(-1)[own].to(shard.device)
            torch.where(precise.to(weights.dtype) == weights, precise, shard, out=shard)
        changed = self.wholes.changed()
        try:
            for unit in sorted({info.unit for info in changed}):
                self.write_unit(unit, {i: each for i, each in changed.items() if i.unit == unit})
            if self.is_edited():
                self._broadcast_weights()
            if self._precise:
                self._assign_precise([info for info in self.infos if info in self._precise])
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nThis rank has written to weights that another has left alone. If only "
                "rank 0 knows the values, write them in gathered(model, writable=True)."
            ) from None
        self.wholes.refresh()

    def _assign_precise(self, infos: list[ParamInfo]) -> None:
        """Gives masters the values that rank 0 has kept, once the weights have them. Collective."""
        for info in infos:
            values = None
            if self.comm.rank == 0:
                precise, weights = self._precise[info].to(self.device), self.read(info, "weights")
                fits = precise.to(weights.dtype) == weights
                values = torch.where(fits, precise, self.read(info, "master"))
            self.assign(info, "master", values)
        self._precise.clear()

    def adopt_precision(self) -> None:
        """Ends a scope in which rank 0 alone may have written. Collective."""
        if self._has_plain_masters:
            return
        kept = [info in self._precise for info in self.infos]
        self.engine.wait()  # No two communicators may run on a GPU at the same time.
        rows = gather_rows(self.comm, torch.tensor(kept, dtype=torch.uint8, device=self.device))
        self._assign_precise(list(itertools.compress(self.infos, rows[0].tolist())))

    def write_unit(self, unit: int, values: dict[ParamInfo, Tensor]) -> None:
        """Stage 3: makes rank 0's `values` the weights. Collective, and no unit may be held."""
        self.engine.gather_begin(self.unit_numbers[unit], writable=True, stream=self.stream)
        for info, whole in values.items():
            copy_into(self.weights(info), whole.detach().to(self.dtypes[info]))
        self.engine.gather_end(stream=self.stream)
        self.wholes.refresh(values)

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
