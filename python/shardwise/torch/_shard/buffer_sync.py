"""Gives all ranks rank 0's buffers when DDP would: before the first forward after a reduction.

Until then each rank has its own buffers, so that the program can combine them. After a reduction
the broadcast is *due*, and every rank joins it at the first of these:

- A forward pass that trains. Only such a pass can be collective, since rank 0 may evaluate alone.
- The next reduction, on a rank that has had no such pass. That rank ignores the values.
- The step, if no hook has ever seen a forward pass, as under `torch.compile(fullgraph=True)`.

For evaluation, each step also brings rank 0's values in advance. A rank takes them at its next
forward pass, except for the buffers that it has changed since.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..._core import Communicator, Engine
from ...errors import MismatchError
from .. import _compat
from .._tensors import bytes_of, export, stream_of
from .buffers import Buffers, overwrite
from .hooks import HookOwner
from .unit_choice import has_forward


def _overwrite_all(tensors: list[Tensor], new_bytes: list[Tensor]) -> None:
    """Gives each tensor its new bytes, with one launch for all that are dense."""
    targets, sources = [], []
    for tensor, new in zip(tensors, new_bytes, strict=True):
        row = bytes_of(tensor)
        if row.data_ptr() == tensor.data_ptr():
            targets.append(row.data)
            sources.append(new)
        else:
            overwrite(tensor, new.view(tensor.dtype).view(tensor.shape))
    if targets:
        with torch.inference_mode():
            _compat.foreach_copy_(targets, sources)


def _outermost_with_buffers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not has_forward(child):
            yield from _outermost_with_buffers(child)
        elif next(child.buffers(), None) is not None:
            yield child


@_compat.uncompiled_function
def _notice_forward(sync: "BufferSync", module: nn.Module) -> None:
    if _compat.current_graph_task() < 0:  # It is not a recomputation.
        sync.before_forward(trains=module.training and torch.is_grad_enabled())


def _before_model(sync: "BufferSync | None", module: nn.Module, _: object) -> None:
    if sync and (not torch.compiler.is_compiling() or _compat.may_break_graph()):
        _notice_forward(sync, module)


def _before_submodule(sync: "BufferSync | None", module: nn.Module, _: object) -> None:
    """The hook for a program that calls the model's submodules, and not the model."""
    if sync and not torch.compiler.is_compiling():
        _notice_forward(sync, module)


class BufferSync(HookOwner):
    def __init__(self, buffers: Buffers, comm: Communicator) -> None:
        super().__init__()
        self._buffers = buffers
        self._comm = comm
        # `Sharding` sets these.
        self.engines: list[Engine] = []
        self._is_on = False
        # Whether all ranks have yet to make the broadcast that follows the latest reduction.
        self._is_due = False
        self._has_seen_forward = False
        # From the latest step: the bytes of this rank's buffers, and of rank 0's.
        self._in_advance: tuple[list[Tensor], list[Tensor]] | None = None

    def start(self, model: nn.Module) -> None:
        """Turns the broadcasts after reductions on, if the job and the model need them."""
        self._is_on = self._comm.size > 1 and bool(self._buffers)
        if not self._is_on:
            return
        for module in (model, *_outermost_with_buffers(model)):
            hook = functools.partial(_before_model if module is model else _before_submodule, self)
            self._hooks.append(module.register_forward_pre_hook(hook, prepend=True))

    def broadcast(self) -> None:
        """Gives all ranks rank 0's buffers now. Collective."""
        tensors = self._tensors()
        _, theirs = self._exchange(tensors)
        if self._comm.rank != 0:
            _overwrite_all(tensors, theirs)

    def before_forward(self, *, trains: bool) -> None:
        self._has_seen_forward = True
        in_advance, self._in_advance = self._in_advance, None
        if self._is_due and trains:
            self._is_due = False
            self.broadcast()
        elif in_advance is not None:
            self._take_unless_changed(*in_advance)

    def before_reduction(self) -> None:
        """Joins a broadcast that is still due, which the other ranks wait in, and ignores it."""
        if self._is_due:
            self._is_due = False
            self._exchange(self._tensors())

    def after_reduction(self) -> None:
        self._is_due, self._in_advance = self._is_on, None

    def at_step(self) -> None:
        """Fetches rank 0's buffers in advance, or sets them if no hook would. Collective."""
        if self._is_due and not self._has_seen_forward:
            self.broadcast()
        elif self._is_due:
            in_advance = self._exchange(self._tensors())
            self._in_advance = in_advance if self._comm.rank != 0 else None

    def forget(self) -> None:
        """Drops the values that were fetched in advance, since the buffers have been loaded."""
        self._in_advance = None

    def _tensors(self) -> list[Tensor]:
        tensors = [t for t in self._buffers.all() if t.numel() > 0] if self._comm.size > 1 else []
        return sorted(tensors, key=lambda tensor: -tensor.element_size())  # Each starts aligned.

    def _exchange(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns copies of the tensors' bytes: this rank's, and rank 0's.

        Two communicators whose kernels run at the same time can deadlock a GPU. So the broadcast
        waits for the engines' reductions, and their later work waits for the broadcast.
        """
        if not tensors:
            return [], []
        device = torch.device(self._comm.device)
        own = torch.cat([bytes_of(tensor).to(device) for tensor in tensors])
        theirs = own if self._comm.rank == 0 else torch.empty_like(own)
        stream = stream_of(device)
        for engine in self.engines:
            engine.join(stream=stream)
        try:
            self._comm.broadcast(export(theirs), stream=stream)
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nThis rank was taking rank 0's buffers. If their sizes differ between "
                "ranks, as a cache's may, pass broadcast_buffers=False to shard(). A rank that "
                "runs the model alone must do so in eval mode or under no_grad."
            ) from None
        for engine in self.engines:
            engine.join(stream=stream)
        sizes = [tensor.nbytes for tensor in tensors]
        return list(own.split(sizes)), list(theirs.split(sizes))

    def _take_unless_changed(self, own: list[Tensor], theirs: list[Tensor]) -> None:
        tensors = self._tensors()
        if [tensor.nbytes for tensor in tensors] != [len(row) for row in own]:
            return
        rows = [bytes_of(t).to(old.device) for t, old in zip(tensors, own, strict=True)]
        new_bytes = [
            torch.where((row == old).all(), new, row)
            for row, old, new in zip(rows, own, theirs, strict=True)
        ]
        _overwrite_all(tensors, new_bytes)
