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
    rpc: "Rpc"
    caller: str


_request: ContextVar[RpcRequest] = ContextVar("request")


class RpcFuture:
    """A call that has been started."""

    def __init__(self, call: _core.RpcCall, signer: Signer) -> None:
        self._call = call
        self._signer = signer
        self._outcome: bytes | Error | None = None

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the call has ended, after at most `timeout` seconds."""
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
        """What `Rpc.call` would have returned or raised."""
        self.wait(timeout)
        if self._outcome is None:
            raise DeadlineError(f"the call is still running after {timeout} s")
        if isinstance(self._outcome, Error):
            raise self._outcome
        return _outcome.unpack(self._signer.verified(self._outcome))


class Rpc:
    """Makes a worker of each rank of `comm`, which serves `functions`. Collective.

    Arguments and results are pickled, so across machines the job needs a SHARDWISE_TOKEN. Any
    thread may use it, handlers too. At the end of a `with` block it is shut down, unless the block
    has failed, and closed.

    With a `port` of -1 the system chooses this worker's socket. So it does with 0, except that rank
    0 takes RPC_MASTER_PORT if that is set.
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
        """In a handler: this worker, for nested calls, and the name of the caller."""
        request = _request.get(None)
        if request is None:
            raise OrderError("only a handler has a request")
        return request

    def call(self, worker: str, function: str, *args: Any, timeout: float | None = None) -> Any:
        """Returns what that worker's function does, or raises its exception."""
        data = self._signer.sign(_outcome.dumps(args))
        reply = self._worker.call(worker, function, data, timeout)
        return _outcome.unpack(self._signer.verified(reply))

    def start(
        self, worker: str, function: str, *args: Any, timeout: float | None = None
    ) -> RpcFuture:
        data = self._signer.sign(_outcome.dumps(args))
        return RpcFuture(self._worker.start(worker, function, data, timeout), self._signer)

    def barrier(
        self, name: str = "", workers: Sequence[str] | None = None, timeout: float | None = None
    ) -> None:
        """Waits until these workers, or all, have called it with the same name."""
        self._worker.barrier(name, workers, timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        """Serves until every worker has called this and no call is in flight anywhere."""
        self._worker.shutdown(timeout)

    def close(self) -> None:
        """Waits for the handlers that are running. Later calls, to it or from it, fail."""
        if _request.get(None) is not None:
            raise OrderError("a handler cannot close its worker")
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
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
