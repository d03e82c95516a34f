"""Says where in its program a training is, which tells the trainings of one job apart.

A restart runs the same command, but the program may skip trainings that it has begun before.
"""

import argparse
import ast
import dataclasses
import functools
import inspect
import linecache
import os
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from . import program
from .hashing import hash_of
from .settings import is_time

_MOST_MEMBERS = 100
_MOST_DEPTH = 4
# Those of a frame, of a variable and of the call that counts them.
_OWN_REFERENCES = 3


def _frames() -> Iterator[tuple[types.FrameType, list[str], int]]:
    """Yields each frame of the program's own code, with the lines of its file and its line."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if program.owns_file(file := frame.f_code.co_filename):
            yield frame, linecache.getlines(file), line


def calls() -> str:
    """Returns a hash of the lines that are being run. An edit elsewhere does not change it."""
    found = []
    for _, lines, number in _frames():
        # Without the source, the number stands for the text.
        text = lines[number - 1] if number <= len(lines) else str(number)
        found.append((text, lines[:number].count(text)))
    return hash_of(found)


def _assigned(node: ast.AST) -> list[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]


def _variables_of(loop: ast.AST) -> list[str]:
    """Those of a `while` are the first that it assigns. Anything but a loop has none."""
    parts: list[Any] = []
    if isinstance(loop, ast.For):
        parts = [loop.target]
    elif isinstance(loop, ast.While):
        parts = list(filter(_assigned, [loop.test, *loop.body]))[:1]
    elif isinstance(loop, ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp):
        parts = [each.target for each in loop.generators]
    return [name for each in parts for name in _assigned(each)]


@functools.cache
def _loops_in(source: str) -> list[tuple[range, list[str]]]:
    """Returns each loop's lines and variables."""
    try:
        nodes: list[Any] = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # The file is being edited.
        return []
    loops = ((node, names) for node in nodes if (names := _variables_of(node)))
    return [(range(node.lineno, node.end_lineno + 1), names) for node, names in loops]


def _plain(value: Any, depth: int = _MOST_DEPTH) -> Any:
    """Returns the names and numbers in a value, without whatever differs between processes."""
    if isinstance(value, str | int | os.PathLike):
        return value
    if isinstance(value, float):
        return None if is_time(value) else value
    if dataclasses.is_dataclass(value) or isinstance(
        value, argparse.Namespace | types.SimpleNamespace
    ):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and depth > 0:
        return [_plain(each, depth - 1) for each in value[:_MOST_MEMBERS]]
    return None


def _plain_variables(frame: types.FrameType, names: list[str]) -> list[Any]:
    variables = frame.f_locals
    found = [_plain(variables.get(name, frame.f_globals.get(name))) for name in names]
    # Before Python 3.13 a function's frame keeps this copy, and with it any model that the program
    # deletes later. The program has the same copy if it has called `locals()`.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict)
    if is_copy and sys.getrefcount(variables) <= _OWN_REFERENCES:
        variables.clear()
    return found


def turn() -> str:
    """Returns a hash of the variables of the loops that are being run."""
    return hash_of(
        [
            _plain_variables(frame, names)
            for frame, lines, number in _frames()
            for span, names in _loops_in("".join(lines))
            if number in span
        ]
    )
