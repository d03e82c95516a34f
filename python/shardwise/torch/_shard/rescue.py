"""Lets training go on when a rank's pass fails, and the ranks then vote to skip the batch.

The other ranks are in their backward pass by then, or have queued its reductions, and may not reach
the vote until the failed rank has given its gradients. That rank cannot tell at once whether they
will: it might try the batch again, or they might vote before the backward pass. So each rank
announces its passes, with the count of its torch.distributed collectives. Once the failed rank has
begun a collective that another began only after a pass, it has missed that pass, and joins it
without gradients. If it is held up in the vote, a thread does that for it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable

import torch
from torch import nn

from .. import _compat
from .._connect import default_group
from .hooks import HookOwner

_POLL_SECONDS = 0.1


def _before_forward(rescue: "Rescue | None", *_: object) -> None:
    if rescue and not torch.compiler.is_compiling():
        rescue.settle()


def _after_forward(rescue: "Rescue | None", _: nn.Module, __: object, output: object) -> None:
    if rescue and output is None and not torch.compiler.is_compiling():
        if sys.exception() is not None and torch.is_grad_enabled():
            rescue.on_failed_forward()


class Rescue(HookOwner):
    def __init__(
        self,
        model: nn.Module,
        group: object,
        on_failed_forward: Callable[[], None],
        catch_up: Callable[[int], None],
    ) -> None:
        """`catch_up` ends a pass that has failed, and joins those before a position."""
        super().__init__()
        self.on_failed_forward = on_failed_forward
        self._catch_up = catch_up
        self._group = group if isinstance(group, torch.distributed.ProcessGroup) else None
        self._failed_at = 0
        self._thread: threading.Thread | None = None
        self._is_stopping = threading.Event()
        self._error: BaseException | None = None
        weakref.finalize(model, self._is_stopping.set).atexit = False
        before, after = (functools.partial(f, self) for f in (_before_forward, _after_forward))
        self._hooks.append(model.register_forward_pre_hook(before, prepend=True))
        self._hooks.append(model.register_forward_hook(after, always_call=True))

    def position(self) -> int:
        """Returns how far the program has come. Ranks at the same point have the same number."""
        groups = {default_group(), self._group} - {None}
        return sum(map(_compat.collective_count, groups))

    def note_failure(self) -> None:
        if self._thread is None and default_group() is not None:
            self._failed_at = self.position()
            self._is_stopping.clear()
            self._thread = threading.Thread(target=self._watch, name="shardwise", daemon=True)
            self._thread.start()

    def settle(self) -> None:
        """Catches up on the program's own thread, which calls this before it uses the engines."""
        thread = self._thread
        if thread is None or thread is threading.current_thread():
            return
        self._is_stopping.set()
        thread.join()
        self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error
        self._catch_up_after_vote()

    def _catch_up_after_vote(self) -> None:
        if (position := self.position()) > self._failed_at:
            self._catch_up(position)

    def _watch(self) -> None:
        try:
            while not self._is_stopping.wait(_POLL_SECONDS):
                self._catch_up_after_vote()
        except Exception as error:
            self._error = error
