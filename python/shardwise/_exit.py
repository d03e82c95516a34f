"""What must be finished while the interpreter is whole. A spawned worker runs no `atexit`."""

import atexit
import os
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _core

T = TypeVar("T")

_duties: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def on_exit(subject: T, finish: Callable[[T], object]) -> None:
    """Calls `finish(subject)` at the end, if the subject is still there."""
    _duties[subject] = finish


def finish_all() -> None:
    while _duties:
        subject, finish = _duties.popitem()
        finish(subject)


def _finish_at_exit() -> None:
    while _duties:
        try:
            finish_all()
        except Exception:
            _core.fail_at_exit()
            traceback.print_exc()


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_duties.clear)
