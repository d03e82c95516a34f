"""Runs a communicator's calls in order, on the caller's thread or in the background."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _core, _exit
from ...errors import DeadlineError, PeerError
from .._compat import uncompiled_class
from .collectives import Collectives
from .side_stream import SideStream

Call = Callable[[Collectives], None]
Progress = concurrent.futures.Future[None]


def _new_future(tensors: list[torch.Tensor]) -> torch.futures.Future[Any]:
    gpus: list[Any] = list({tensor.device for tensor in tensors if tensor.is_cuda})
    return torch.futures.Future(devices=gpus)


def future_of(progress: Progress, tensors: list[torch.Tensor]) -> "torch.Future[Any]":
    """Returns a future of PyTorch's that gives `tensors` once `progress` is done."""
    done = _new_future(tensors)
    # DDP would take what set_exception stores for tensors, and crash. What a callback raises does
    # reach the user.
    future = done.then(lambda _: progress.result() or tensors)
    progress.add_done_callback(lambda _: done.set_result(None))
    return future


@uncompiled_class
class Work(dist.Work):
    """A call's handle. Without `progress` the call is done, or queued on the current stream."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        work_queue: "WorkQueue | None" = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__()
        self.source = -1
        self._tensors = tensors
        self._work_queue = work_queue
        self._progress = progress
        self._future: torch.Future[Any] | None = None
        self._gpu = tensors[0].device if tensors and tensors[0].is_cuda and not progress else None
        self._event = torch.cuda.current_stream(self._gpu).record_event() if self._gpu else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._event is not None:
            torch.cuda.current_stream(self._gpu).wait_event(self._event)
        if self._work_queue is not None and self._progress is not None:
            self._work_queue.wait(self._progress, timeout)
        return True

    def is_completed(self) -> bool:
        if self._event is not None:
            return bool(self._event.query())
        return self._progress is None or self._progress.done()

    def exception(self) -> BaseException | None:
        return self._progress.exception() if self._progress and self._progress.done() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def _source_rank(self) -> int:
        return self.source

    def get_future(self) -> Any:
        if self._future is None and self._progress is not None:
            self._future = future_of(self._progress, self._tensors)
        elif self._future is None:
            self._complete(done := _new_future(self._tensors))
            self._future = done
        return self._future

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        self.wait()
        future.set_result(self._tensors)


@uncompiled_class
class SideStreamWork(Work):
    """The handle of a call on a side stream, which other streams wait for only in `wait`."""

    def __init__(
        self, tensors: list[torch.Tensor], side: SideStream, end: torch.cuda.Event
    ) -> None:
        super().__init__([])
        self._tensors, self._side, self._end = tensors, side, end

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._side.wait(self._end)
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        # Whoever uses the future will wait for the stream that is current here.
        with self._side.as_current():
            future.set_result(self._tensors)


class WorkQueue:
    """Owns a communicator, which connects at the first call, and keeps its calls in order.

    A blocking call runs on the caller's thread if nothing is queued. Any other goes to a thread,
    which starts when it is first needed.
    """

    def __init__(self, connect: Callable[[], _core.Communicator]) -> None:
        self._connect = connect
        self._collectives: Collectives | None = None
        self._cancel_token = _core.CancelToken()
        self._is_aborted = False
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[tuple[Call, Progress] | None] = queue.SimpleQueue()
        self._last: Progress | None = None
        self._thread: threading.Thread | None = None
        self._side: SideStream | None = None
        _exit.on_exit(self, WorkQueue.abort)

    @property
    def _is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def run(self, call: Call, tensors: list[torch.Tensor], *, in_background: bool) -> Work:
        with self._lock:
            if self._is_aborted:
                raise PeerError("the process group has been aborted or destroyed")
            if not in_background and self._is_idle:
                self._perform(call)
                return Work(tensors)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="shardwise", daemon=True)
                self._thread.start()
            progress = self._last = Progress()
            self._queue.put((call, progress))
        self._serve_if_own_thread(progress)
        return Work(tensors, self, progress)

    def run_on_side_stream(
        self, call: Call, tensors: list[torch.Tensor], gpu: torch.device
    ) -> Work:
        with self._lock:
            self._side = self._side or SideStream(gpu)
            with self._side.after_current(holder=call) as end:
                self.run(call, [], in_background=False)
        return SideStreamWork(tensors, self._side, end)

    def wait(self, progress: Progress, timeout: timedelta | None) -> None:
        self._serve_if_own_thread(progress)
        try:
            progress.result(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise DeadlineError(f"the work is still running after {timeout}") from None
        except BaseException:
            if not progress.done():  # After a signal, the program's exit would wait for the work.
                self._cancel_token.cancel()
            raise

    def _close_when_done(self) -> None:
        """Has the thread disconnect once the queued work is done, and does not wait for that."""
        self._queue.put(None)

    def close(self) -> None:
        """Finishes the queued work, and disconnects."""
        self._close_when_done()
        if self._thread is None:
            self._disconnect()
        elif self._thread is not threading.current_thread():
            self._thread.join()

    def abort(self) -> None:
        """Cancels the work that waits for other ranks, and disconnects."""
        self._is_aborted = True
        self._cancel_token.cancel()
        self.close()

    def _disconnect(self) -> None:
        self._is_aborted = True
        if self._collectives is not None:
            self._cancel_token.run(self._collectives.comm.close)  # It waits for open sends.

    def _perform(self, call: Call) -> None:
        def connected() -> None:
            self._collectives = self._collectives or Collectives(self._connect())
            call(self._collectives)

        self._cancel_token.run(connected)

    def _serve_if_own_thread(self, progress: Progress) -> None:
        """On the queue's own thread, runs calls until `progress` is done.

        A future's callback runs on that thread, and may wait for more work, as PowerSGD's does.
        """
        while threading.current_thread() is self._thread and not progress.done():
            if not self._serve_one():
                self._close_when_done()

    def _serve_one(self) -> bool:
        task = self._queue.get()
        if task is None:
            return False
        call, progress = task
        try:
            if self._is_aborted:
                raise PeerError("the process group has been aborted")
            self._perform(call)
        except Exception as error:
            progress.set_exception(error)
        else:
            progress.set_result(None)
        return True

    def _serve(self) -> None:
        while self._serve_one():
            pass
        self._disconnect()
