"""Reads from a data set in a forked process, so that the data set stays exactly as it was.

The child has its own copy of the memory and of each open file's position. It ends as soon as it is
about to change anything that it shares: to write or remove a file, or to connect. What it prints,
or appends to a file, is discarded.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import gc
import mmap
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from transformers import set_seed

from .. import _core
from .files import Accesses, memory_maps

_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}
_MOST_COPIED_BYTES = 1 << 16
_MAP_FIXED = 0x10


@dataclasses.dataclass
class Reading:
    """What the child has reported. It has not ended if it has failed or run out of time."""

    values: list[Any] = dataclasses.field(default_factory=list)
    has_ended: bool = False
    accesses: Accesses = dataclasses.field(default_factory=Accesses)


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


def _unshare_descriptors(*kept: int) -> None:
    """Gives the child a read-only descriptor for each readable file, and cuts off all others."""
    useless, discarding = os.open("/", os.O_PATH), os.open(os.devnull, os.O_WRONLY)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {*kept, useless, discarding}:
        with contextlib.suppress(OSError):  # That of the listing has been closed.
            path, flags = f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL)
            is_output = number in (1, 2) or flags & os.O_ACCMODE == os.O_WRONLY
            if not is_output and os.path.isfile(path):
                with open(path, "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number)
            else:
                os.dup2(discarding if is_output else useless, number)


def _run_child(parent: Connection, log: int, values: Callable[[], Iterator[Any]]) -> NoReturn:
    def end_before_process(event: str, arguments: Any) -> None:
        if event in _PROCESS_EVENTS:
            os.write(log, b"eanother process\0")
            os._exit(0)

    try:
        gc.disable()  # The garbage is the parent's, and its destructors may remove files.
        _core.die_with_parent()
        _unshare_memory()
        _unshare_descriptors(parent.fileno(), log)
        sys.dont_write_bytecode = True
        torch.set_num_threads(1)  # A forked OpenMP would wait for threads that are gone.
        set_seed(0)
        sys.addaudithook(end_before_process)
        _core.watch_system_calls(log)
        for value in values():
            parent.send((value,))
        parent.send(())
    finally:
        os._exit(0)


def _collect(child: Connection, most: int, seconds: float) -> Reading:
    reading, deadline = Reading(), time.monotonic() + seconds
    with contextlib.suppress(EOFError):
        while len(reading.values) < most and (left := deadline - time.monotonic()) > 0:
            if child.poll(left):
                reading.values += (sent := child.recv())
                reading.has_ended = not sent
    return reading


def read(values: Callable[[], Iterator[Any]], most: int, seconds: float) -> Reading:
    """Returns up to `most` of the values that a child yields in time. Its generators are seeded."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, open(_core.memory_file(), "rb") as log:
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)  # The child's threads write to it at once.
        if (child := os.fork()) == 0:
            _run_child(sender, log.fileno(), values)
        try:
            sender.close()
            reading = _collect(receiver, most, seconds)
        finally:
            with contextlib.suppress(
                ProcessLookupError, ChildProcessError
            ):  # SIGCHLD may be ignored.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        log.seek(0)
        reading.accesses = Accesses.parse(log.read())
        return reading
