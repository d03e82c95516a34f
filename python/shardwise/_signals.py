"""Passes the signals that ask a job to stop from the caller of `spawn` on to its launcher."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_ENDING = (signal.SIGTERM, signal.SIGHUP)
_WARNING = (signal.SIGUSR1, signal.SIGUSR2)


def _can_borrow(number: int) -> bool:
    """Whether a signal is heeded, and Python could put its handler back: not one set from C."""
    caught = re.findall(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes())[0]
    has_handler = int(caught, 16) >> (number - 1) & 1
    handler = signal.getsignal(number)
    return callable(handler) or (handler == signal.SIG_DFL and not has_handler)


@contextlib.contextmanager
def passed_on(launcher: int) -> Iterator[None]:
    """A scope in which the launcher gets them too. Only the main thread can catch signals.

    The program's own handlers run as usual. Where it has none, SIGTERM and SIGHUP end it as the
    scope ends, so that the launcher can first write its snapshots.
    """
    postponed: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(launcher, number)
        if callable(handler := before[number]):
            handler(number, frame)
        elif number in _ENDING:
            postponed.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = filter(_can_borrow, (*_ENDING, *_WARNING)) if is_main else []
    before = {int(number): signal.getsignal(number) for number in numbers}
    try:
        for number in before:
            signal.signal(number, pass_on)
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is pass_on:  # A handler may have set another.
                signal.signal(number, handler)
        if postponed:
            signal.raise_signal(postponed[0])
