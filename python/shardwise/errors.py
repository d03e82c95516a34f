"""One exception for each status of the C API."""


class Error(RuntimeError):
    """The base of all of Shardwise's exceptions."""


class ArgumentError(Error, ValueError):
    """An argument or an environment variable is invalid."""


class OrderError(Error):
    """A call is out of order, or its object is closed or in use by another thread."""


class UnavailableError(Error):
    """This build or this machine lacks what was asked for."""


class OutOfMemoryError(Error):
    """There is not enough memory."""


class FileError(Error):
    """A file is missing or damaged, or cannot be written."""


class WorkerError(Error):
    """A spawned worker or a remote function failed, with no exception that can be raised here."""


class DivergedError(Error):
    """Training no longer advances: its steps are all skipped."""


class FatalError(Error):
    """The base of the errors after which a communicator or an engine has failed for good.

    Later calls on it repeat the error. An `Rpc` stays usable after one of these.
    """


class MismatchError(FatalError):
    """The ranks made different calls."""


class DeadlineError(FatalError):
    """A rank did not arrive, or a call did not return, within the timeout."""


class PeerError(FatalError):
    """A rank died, left, aborted or was interrupted."""


class PlatformError(FatalError):
    """The operating system, CUDA, NCCL, MPI or UCX reported a failure."""


_BY_STATUS: dict[int, type[Error]] = {
    2: ArgumentError,
    3: OrderError,
    4: UnavailableError,
    5: OutOfMemoryError,
    6: FileError,
    7: WorkerError,
    8: DivergedError,
    64: MismatchError,
    65: DeadlineError,
    66: PeerError,
    67: PlatformError,
}
