"""Starting the ranks of a job from Python.

A launcher process, which has one thread, forks the workers. It is a new interpreter or a fork of
the caller. The caller itself only waits, so its threads and signal handlers go on as usual.
"""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, NoReturn, TypeVar

from . import _core, _exit, _outcome, _signals
from .errors import _BY_STATUS, ArgumentError, OrderError, WorkerError

T = TypeVar("T")

# The path comes first, since the package itself may be found only through it.
_BOOT = """import pickle, sys
request, answer = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb")
sys.path[:], sys.argv[:] = pickle.load(request)
pickle.load(request).launch(answer)"""


@dataclass
class _Job:
    """The arguments of `spawn`, as they go to the launcher process."""

    task: bytes | tuple[Callable[..., Any], Sequence[Any]]
    workers: int
    machines: int
    machine: int
    master: str | None
    timeout: float | None
    grace: float
    max_restarts: int
    min_machines: int | None
    caller: int

    def launch(self, answer: IO[bytes]) -> NoReturn:
        """The launcher's main function: runs the workers, and pickles their outcome to `answer`."""
        status = 1
        try:
            _core.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if os.getppid() == self.caller:
                place = (self.machines, self.machine, self.master, self.timeout, self.grace)
                restarts = (self.max_restarts, self.min_machines)
                pickle.dump(_core.spawn(self._work, self.workers, *place, *restarts), answer)
                answer.flush()
                status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _work(self, local_rank: int, variables: Sequence[bytes]) -> tuple[int, bytes]:
        """A worker's main function. Returns its exit status, and its result or exception."""
        gc.freeze()  # A collection would copy every page of the objects that a fork has shared.
        os.environb.clear()
        os.environb.update(e.partition(b"=")[::2] for e in variables if e.find(b"=") > 0)
        rank = int(os.environ["RANK"])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threads = max(1, _core.usable_cores() // self.workers)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # A forked OpenMP would wait for threads that are gone.
        try:
            fn, args = pickle.loads(self.task) if isinstance(self.task, bytes) else self.task
            value = _call_as_main(fn, rank, *args)
            result = _outcome.pack_result(value if local_rank == 0 else None)
            _exit.finish_all()
            gc.collect()  # An engine finishes its save as it goes.
            _flush()
            return 0, result
        except BaseException as error:
            with contextlib.suppress(Exception):  # The first exception is the one to report.
                _flush()
            # The launcher shows what comes before the NUL, in its log and on the other machines.
            text = "".join(traceback.format_exception(error)).rstrip().replace("\0", " ")
            packed = _outcome.pack_failure(error, f"raised on rank {rank}")
            return 1, text.encode(errors="replace") + b"\0" + packed


def _call_as_main(fn: Callable[..., T], *args: Any) -> T | None:
    """Calls `fn` and ends as a program does: stops daemon processes, and waits for threads."""
    if processes := sys.modules.get("multiprocessing.process"):
        processes._children.clear()  # The fork has inherited the caller's children.
    value = None
    try:
        value = fn(*args)
    except SystemExit as leaving:
        if leaving.code:
            raise
    if utilities := sys.modules.get("multiprocessing.util"):
        utilities._exit_function()
    threading._shutdown()  # type: ignore[attr-defined]
    return value


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()


def _memory_file() -> IO[bytes]:
    return open(_core.memory_file(), "w+b")


def _run_fresh(job: _Job, answer: IO[bytes]) -> int:
    with _memory_file() as request:
        pickle.dump((sys.path, sys.argv), request)
        pickle.dump(job, request)
        request.seek(0)
        files = [request.fileno(), answer.fileno()]
        launcher = subprocess.Popen([sys.executable, "-c", _BOOT, *map(str, files)], pass_fds=files)
    status = _wait(launcher.pid)
    launcher.poll()
    return status


def _run_forked(job: _Job, answer: IO[bytes]) -> int:
    launcher = os.fork()
    if launcher == 0:
        gc.freeze()  # What is inherited is not ours to collect, or to copy page by page.
        # A notebook's streams need threads, which a fork does not have.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        job.launch(answer)
    return _wait(launcher)


def _wait(launcher: int) -> int:
    """Returns the launcher's exit status, or the negated number of the signal that ended it."""
    try:
        with _signals.passed_on(launcher):
            return os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
    except ChildProcessError:
        return 0  # The program ignores SIGCHLD, and the launcher has ended.
    except BaseException:
        os.kill(launcher, signal.SIGTERM)
        os.waitpid(launcher, 0)
        raise


def spawn(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    start_method: Literal["spawn", "fork"] = "spawn",
    machines: int = 1,
    machine: int = 0,
    master: str | None = None,
    timeout: float | None = None,
    grace: float = 30.0,
    max_restarts: int = 0,
    min_machines: int | None = None,
) -> T:
    """Calls `fn(rank, *args)` in new processes, which get torchrun's environment variables.

    In each of them `Communicator()` joins the job. The first rank to fail stops the rest, and its
    exception is raised here, with its traceback as the cause. Called on the main thread, it passes
    SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 on to the ranks.

    Args:
        fn: The function that each rank runs.
        nprocs: The number of ranks on this machine.
        args: The arguments after the rank.
        start_method: With "spawn" the ranks are new interpreters, which get `fn` and `args` by
            cloudpickle and do not import the main module. With "fork" they have the caller's
            memory, and start sooner.
        machines: The number of machines in the job. Each calls `spawn`.
        machine: This machine's number among them.
        master: "host:port" on machine 0, where the machines meet.
        timeout: The seconds that the machines wait for each other there. By default it is
            `SHARDWISE_TIMEOUT`, or 600.
        grace: The seconds between asking a rank to stop and killing it.
        max_restarts: How often to call `fn` again, in new ranks, after a rank has failed or a
            machine is lost. The exception is raised only when none is left.
        min_machines: With restarts, the job goes on without lost machines while it has this many.
            By default it waits for all of them.

    Returns:
        What `fn` returns in this machine's first rank.

    Raises:
        WorkerError: A rank has failed with no exception that can be raised here, as when it was
            killed.
    """
    if start_method not in ("spawn", "fork"):
        raise ArgumentError(f'start_method is {start_method!r}, but must be "spawn" or "fork"')
    place = (machines, machine, master, timeout, grace)
    job = _Job((fn, args), nprocs, *place, max_restarts, min_machines, os.getpid())
    if start_method == "spawn":
        try:
            job.task = _outcome.dumps(job.task, shares_main=False)
        except Exception as error:
            raise ArgumentError(
                f'fn or args cannot be pickled ({error}). start_method="fork" needs no pickling.'
            ) from error
    elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        raise OrderError(
            "CUDA has been initialized, so a forked worker could not use it: use "
            'start_method="spawn"'
        )

    _flush()
    with _memory_file() as answer:
        run = _run_fresh if start_method == "spawn" else _run_forked
        ending = run(job, answer)
        if -ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            raise WorkerError(f"the job was stopped by {signal.Signals(-ending).name}")
        if answer.seek(0, os.SEEK_END) == 0:
            raise WorkerError("the process that starts the workers has failed or was killed")
        answer.seek(0)
        status, message, outcome = pickle.load(answer)
    if status != 0:
        outcome = outcome.partition(b"\0")[2]
    if not outcome.startswith(pickle.PROTO):  # The library itself has reported a failure.
        raise _BY_STATUS.get(status, WorkerError)(message or "the first worker exited by itself")
    result: T = _outcome.unpack(outcome)
    return result
