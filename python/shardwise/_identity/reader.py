"""Reads from a data set in a forked process, so that the data set stays exactly as it was.

The child has its own copy of the memory and of each open file's position. It ends as soon as Python
code is about to change anything that it shares: to write or remove a file, or to connect. What it
prints, or appends to a file, is discarded.
"""

import builtins
import contextlib
import ctypes
import dataclasses
import fcntl
import gc
import importlib
import io
import mmap
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import set_seed

from .. import _core
from .files import Accesses, is_channel, is_installed, memory_maps

_CONNECTIONS = {"socket.connect", "subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}
_CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.truncate"}
_WRITING_SECONDS = 60.0
_MOST_COPIED_BYTES = 1 << 16
_MAP_FIXED = 0x10


@dataclasses.dataclass
class Reading:
    """What the child has reported. It has not ended if it has failed or run out of time."""

    values: list[Any] = dataclasses.field(default_factory=list)
    has_ended: bool = False
    accesses: Accesses = dataclasses.field(default_factory=Accesses)
    imports: list[str] = dataclasses.field(default_factory=list)


def _unshare_memory() -> None:
    """Gives the child a copy of each small piece of shared memory, and makes the rest read-only.

    Locks between processes are such pieces. Killed while it held one, as it does for each tqdm bar,
    the child would block its parent for good.
    """
    libc = ctypes.CDLL(None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A write to the rest ends the child.
    for each in [each for each in memory_maps() if each.mode == "rw-s"]:
        start, size = ctypes.c_void_p(each.addresses.start), ctypes.c_size_t(len(each.addresses))
        if size.value > _MOST_COPIED_BYTES or not each.file.startswith(("/dev/shm/", "/dev/zero")):
            libc.mprotect(start, size, mmap.PROT_READ)
            continue
        saved = ctypes.string_at(start, size.value)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, saved, size.value)


def _unshare_descriptors(kept: int) -> None:
    """Gives the child its own descriptor for each file that is read, and cuts off all others."""
    useless, discarding = os.open("/", os.O_PATH), os.open(os.devnull, os.O_WRONLY)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {kept, useless, discarding}:
        with contextlib.suppress(OSError):  # That of the listing has been closed.
            path, flags = f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and os.path.isfile(path):
                with open(path, "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number)
            else:
                is_output = number in (1, 2) or flags & os.O_ACCMODE == os.O_WRONLY
                os.dup2(discarding if is_output else useless, number)


def _discard_logs(parent: Connection) -> None:
    real_open, discarding = io.open, os.open(os.devnull, os.O_WRONLY)

    def discarding_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" in mode and not isinstance(file, int):
            parent.send(("written", os.path.abspath(os.fsdecode(file))))
            return real_open(discarding, mode, closefd=False)
        return real_open(file, mode, *args, **kwargs)

    for module in (builtins, io):
        vars(module)["open"] = discarding_open


def _audit(parent: Connection, event: str, arguments: tuple[Any, ...]) -> None:
    is_on_file = (event == "open" or event in _CHANGES) and not isinstance(arguments[0], int)
    path = os.path.abspath(os.fsdecode(arguments[0])) if is_on_file else None
    if event == "import":
        parent.send(("imported", arguments[0]))
    if event in _CONNECTIONS or (path and is_channel(path)):
        parent.send(("connected", None))
        os._exit(0)
    if path is None or path == os.devnull:
        return
    if event in _CHANGES or arguments[2] & (os.O_ACCMODE | os.O_CREAT):
        parent.send(("written", path))
        os._exit(0)
    if not is_installed(path) and not path.endswith((".py", ".pyc")):
        parent.send(("read", path))


def _run_child(
    parent: Connection, values: Callable[[], Iterator[Any]], sealed_after: Sequence[str] | None
) -> NoReturn:
    try:
        gc.disable()  # The garbage is the parent's, and its destructors may remove files.
        _core.die_with_parent()
        _unshare_memory()
        _unshare_descriptors(parent.fileno())
        _discard_logs(parent)
        sys.dont_write_bytecode = True
        torch.set_num_threads(1)  # A forked OpenMP would wait for threads that are gone.
        set_seed(0)
        if sealed_after is not None:
            for name in sealed_after:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        sys.addaudithook(lambda event, arguments: _audit(parent, event, arguments))
        for value in values():
            parent.send(("value", value))
        parent.send(("ended", None))
    finally:
        os._exit(0)


def _is_writing(child: int) -> bool:
    """Whether it has a file open for writing, as compiled code can without an audit event."""
    with contextlib.suppress(OSError):
        links = Path(f"/proc/{child}/fd").iterdir()
        return any(each.lstat().st_mode & 0o200 and each.is_file() for each in links)
    return False


def _end(child: int) -> None:
    deadline = time.monotonic() + _WRITING_SECONDS
    while _is_writing(child) and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.suppress(ProcessLookupError, ChildProcessError):  # SIGCHLD may be ignored.
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _collect(child: Connection, most: int, seconds: float) -> Reading:
    reading, deadline = Reading(), time.monotonic() + seconds
    accesses = reading.accesses
    lists = {"value": reading.values, "imported": reading.imports}
    lists |= {"read": accesses.read, "written": accesses.written}
    with contextlib.suppress(EOFError):
        while len(reading.values) < most and (left := deadline - time.monotonic()) > 0:
            if child.poll(left):
                kind, value = child.recv()
                lists.get(kind, []).append(value)
                reading.has_ended |= kind == "ended"
                accesses.has_connected |= kind == "connected"
    return reading


def read(
    values: Callable[[], Iterator[Any]],
    most: int,
    seconds: float,
    sealed_after: Sequence[str] | None = None,
) -> Reading:
    """Returns up to `most` of the values that a child yields in time, with its generators seeded.

    With `sealed_after`, the child imports those modules, and can then open no file at all.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        if (child := os.fork()) == 0:
            _run_child(sender, values, sealed_after)
        try:
            sender.close()
            return _collect(receiver, most, seconds)
        finally:
            _end(child)
