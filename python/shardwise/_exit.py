"""Runs clean-ups before the interpreter shuts down, also in a worker, which runs no `atexit`."""

import atexit
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _core

T = TypeVar("T")

_pending: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def on_exit(subject: T, finish: Callable[[T], object]) -> None:
    """Calls `finish(subject)` at the exit, unless the subject has been collected by then."""
    _pending[subject] = finish


def finish_all() -> None:
    while _pending:
        subject, finish = _pending.popitem()
        finish(subject)


def _finish_at_exit() -> None:
    while _pending:
        try:
            finish_all()
        except Exception:
            _core.fail_at_exit()
            traceback.print_exc()


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_pending.clear)
