"""Pickles a function's result or exception, and returns or raises it in another process."""

import io
import marshal
import pickle
import sys
import traceback
import types
from typing import Any

import cloudpickle

from .errors import WorkerError


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process, with its traceback there."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    shares_main = True

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop its file from tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        is_in_main = (
            isinstance(obj, type) and vars(sys.modules["__main__"]).get(obj.__qualname__) is obj
        )
        if is_in_main and self.shares_main:
            return NotImplemented  # By name, since a copy of a class is another class.
        return super().reducer_override(obj)


def dumps(value: object, *, shares_main: bool = True) -> bytes:
    """Pickles by cloudpickle. With `shares_main` the reader has the same main module."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.shares_main = shares_main
    pickler.dump(value)
    return file.getvalue()


def pack_result(value: object) -> bytes:
    return dumps((None, value))


def pack_failure(error: BaseException, where: str) -> bytes:
    text = f"{where}\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        packed = dumps(error)
    except Exception:
        packed = b""
    return pickle.dumps((text, packed))


def unpack(data: bytes) -> Any:
    """Returns the result, or raises the exception."""
    text, value = pickle.loads(data)
    if text is None:
        return value
    try:
        error = pickle.loads(value)
    except Exception:
        error = None
    # SystemExit and the like would end this process too, and without a word.
    if not isinstance(error, Exception):
        raise WorkerError(text)
    raise error from RemoteTraceback(text)
