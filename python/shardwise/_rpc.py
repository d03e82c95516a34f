"""Calls between the ranks of a job, with Python's arguments, results and exceptions."""

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from . import _core, _exit, _outcome
from ._secret import Signer
from .errors import ArgumentError, DeadlineError, Error, OrderError


@dataclass(frozen=True)
class RpcRequest:
    """The call that a handler is serving, which `Rpc.request` returns.

    Attributes:
        rpc: The worker that the handler runs in, through which it can make calls of its own.
        caller: The name of the worker that has made the call.
    """

    rpc: "Rpc"
    caller: str


_request: ContextVar[RpcRequest] = ContextVar("request")


class RpcFuture:
    """A call that `Rpc.start` has started. Dropping it does not cancel the call."""

    def __init__(self, call: _core.RpcCall, signer: Signer) -> None:
        self._call = call
        self._signer = signer
        self._outcome: bytes | Error | None = None

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the call to end, without raising its exception.

        Args:
            timeout: The most seconds to wait. 0 only polls. By default it waits until the call
                ends.

        Returns:
            Whether the call has ended.
        """
        if timeout is not None and not timeout >= 0:
            raise ArgumentError(f"timeout must be at least 0, but is {timeout}")
        if self._outcome is None:
            try:
                self._outcome = self._call.wait(timeout)
            except OrderError:  # Another thread is waiting.
                raise
            except Error as error:
                self._outcome = error
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the call, and returns the function's result or raises its exception.

        Args:
            timeout: The most seconds to wait. By default it waits until the call ends.

        Returns:
            What the function has returned.

        Raises:
            DeadlineError: The call has outlasted its own timeout, or this one. In the second case
                it goes on, and you can ask again.
        """
        self.wait(timeout)
        if self._outcome is None:
            raise DeadlineError(f"the call is still running after {timeout} s")
        if isinstance(self._outcome, Error):
            raise self._outcome
        return _outcome.unpack(self._signer.verified(self._outcome))


class Rpc:
    """Makes each rank a worker that serves functions to the others. Every rank must create it.

    Arguments and results are pickled, so across machines the job needs a `SHARDWISE_TOKEN`. Any
    thread may use it, handlers too. A timeout or a lost worker fails only the calls it concerns.

    The end of a `with` block calls `shutdown`, unless the block has raised or has done so itself,
    and then `close`. That shutdown gives up after `timeout`, so a worker that only serves should
    call `shutdown(math.inf)` inside the block.

    Args:
        comm: The ranks. The communicator stays free for other calls.
        functions: The handlers that this worker serves, by name.
        name: This worker's name. By default it is "worker" and the rank.
        threads: How many handlers can run at once.
        timeout: The seconds that a call may take, unless it has a timeout of its own.
        port: The TCP port to listen on. With -1 or 0 the system chooses, except that with 0 rank 0
            takes `RPC_MASTER_PORT` if that is set.

    Attributes:
        name: This worker's name.
        workers: The names of all workers, in the order of their ranks.
    """

    name: str
    workers: list[str]

    def __init__(
        self,
        comm: _core.Communicator,
        functions: Mapping[str, Callable[..., Any]],
        *,
        name: str | None = None,
        threads: int = 8,
        timeout: float = 60.0,
        port: int = 0,
    ) -> None:
        self._signer = Signer(comm)
        self._signer.require_trust("Rpc unpickles what other ranks send")
        self._is_made = threading.Event()
        self._is_shut_down = False
        handlers = {key: self._handler(function) for key, function in functions.items()}
        try:
            self._worker = _core.RpcWorker(comm, handlers, name, threads, timeout, port)
            self.workers = self._worker.names
            self.name = self.workers[comm.rank]
        finally:
            self._is_made.set()
        _exit.on_exit(self, Rpc.close)

    @staticmethod
    def request() -> RpcRequest:
        """Tells a handler about the call that it is serving.

        Returns:
            The handler's worker and the caller's name.

        Raises:
            OrderError: The calling code does not run in a handler.
        """
        request = _request.get(None)
        if request is None:
            raise OrderError("only a handler has a request")
        return request

    def call(self, worker: str, function: str, *args: Any, timeout: float | None = None) -> Any:
        """Calls a worker's function, and returns its result or raises its exception.

        Args:
            worker: The name of the worker to run it on.
            function: Its name in that worker's `functions`.
            *args: Its arguments.
            timeout: The seconds that the call may take. By default they are the constructor's.

        Returns:
            What the function has returned.

        Raises:
            ArgumentError: There is no such worker or function.
            DeadlineError: The timeout has passed. The handler goes on, and its result is dropped.
            PeerError: The worker is lost.
        """
        data = self._signer.sign(_outcome.dumps(args))
        reply = self._worker.call(worker, function, data, timeout)
        return _outcome.unpack(self._signer.verified(reply))

    def start(
        self, worker: str, function: str, *args: Any, timeout: float | None = None
    ) -> RpcFuture:
        """Starts a call of a worker's function, and does not wait for it.

        Args:
            worker: The name of the worker to run it on.
            function: Its name in that worker's `functions`.
            *args: Its arguments.
            timeout: The seconds that the call may take. By default they are the constructor's.

        Returns:
            The future that gives the function's result.
        """
        data = self._signer.sign(_outcome.dumps(args))
        return RpcFuture(self._worker.start(worker, function, data, timeout), self._signer)

    def barrier(
        self, name: str = "", workers: Sequence[str] | None = None, timeout: float | None = None
    ) -> None:
        """Waits until a set of workers have all called it.

        Args:
            name: A label for this point of the program, which all of these workers must give.
            workers: The names of those that take part, with this one's. By default all take part.
            timeout: The most seconds to wait. By default they are the constructor's.

        Raises:
            DeadlineError: The timeout has passed. This worker still counts as having come, and its
                next barrier with these workers goes on waiting.
        """
        self._worker.barrier(name, workers, timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        """Serves until no call is in flight anywhere. Every worker must call it.

        It returns once all workers have called it. Later calls fail. A handler cannot call it.

        Args:
            timeout: The most seconds to wait. By default they are the constructor's, so a worker
                that serves for as long as the others work passes `math.inf`.

        Raises:
            DeadlineError: The timeout has passed. The worker still serves, and can call it again.
            PeerError: A worker was lost, and the others have shut down without it.
        """
        self._worker.shutdown(timeout)
        self._is_shut_down = True

    def close(self) -> None:
        """Waits for the handlers that are running, and ends this worker. It needs no other rank.

        Later calls, to it or from it, fail. A handler cannot call it.
        """
        if _request.get(None) is not None:
            raise OrderError("a handler cannot close its worker")
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and not self._is_shut_down:
                self.shutdown()
        finally:
            self.close()

    def _handler(self, function: Callable[..., Any]) -> Callable[[str, bytes], bytes]:
        def serve(caller: str, data: bytes) -> bytes:
            self._is_made.wait(1)
            token = _request.set(RpcRequest(self, caller))
            try:
                args = pickle.loads(self._signer.verified(data))
                reply = _outcome.pack_result(function(*args))
            except BaseException as error:
                reply = _outcome.pack_failure(error, f"raised on {self.name}")
            finally:
                _request.reset(token)
            return self._signer.sign(reply)

        return serve
