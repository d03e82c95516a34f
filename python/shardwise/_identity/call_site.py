"""Says where in its program a training is, which tells the trainings of a sweep apart.

A restart or a later job runs the same command, but the program may skip trainings that it has
begun before.
"""

import argparse
import ast
import collections
import dataclasses
import inspect
import linecache
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

from . import program
from .hashing import hash_of
from .settings import is_time
from .slicing import nodes_in

# A time or a UUID in the name of a run.
_STAMP = re.compile(r"[0-9a-f-]{32,}|\d{10}[\d.]*|\d{4}-?\d\d-?\d\d.\d\d.?\d\d[\d:._-]*")
_MOST_MEMBERS = 100
_MOST_DEPTH = 4
# Those of a frame, of a variable and of the call that counts them.
_OWN_REFERENCES = 3


def _frames() -> Iterator[tuple[types.FrameType, int]]:
    """Yields each frame of a rank's own code, with its line. It stops at `spawn`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "shardwise._spawn":
            return
        if program.owns_file(frame.f_code.co_filename):
            yield frame, line


def calls() -> str:
    """Returns a hash of the lines that are being run. An edit elsewhere does not change it."""
    found = []
    for frame, number in _frames():
        lines = linecache.getlines(frame.f_code.co_filename)
        # Without the source, the number stands for the text.
        text = lines[number - 1] if number <= len(lines) else str(number)
        found.append((text, lines[:number].count(text)))
    return hash_of(found)


def command() -> str:
    """Returns a hash of the command's arguments, and of the source files that are being run."""
    files = {frame.f_code.co_filename for frame, _ in _frames()}
    return hash_of((sys.argv[1:], sorted(map(linecache.getlines, files))))


def _assigned(node: ast.AST) -> list[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]


def _without_count(loop: Any) -> ast.AST:
    """Returns a loop's target. The count of `enumerate` shifts when finished turns are left out."""
    is_counted = ast.unparse(loop.iter).startswith("enumerate(") and isinstance(
        loop.target, ast.Tuple
    )
    target: ast.AST = loop.target.elts[-1] if is_counted else loop.target
    return target


def _variables_of(loop: ast.AST) -> list[str]:
    """Those of a `while` are the first that it assigns. Anything but a loop has none."""
    parts: list[Any] = []
    if isinstance(loop, ast.For):
        parts = [_without_count(loop)]
    elif isinstance(loop, ast.While):
        parts = list(filter(_assigned, [loop.test, *loop.body]))[:1]
    elif isinstance(loop, ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp):
        parts = list(map(_without_count, loop.generators))
    return [name for each in parts for name in _assigned(each)]


def _plain(value: Any, depth: int = _MOST_DEPTH) -> Any:
    """Returns the names and numbers in a value, without whatever differs between processes."""
    if isinstance(value, str | os.PathLike):
        return _STAMP.sub("", os.fsdecode(value))
    if isinstance(value, int):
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


def turn() -> dict[str, str]:
    """Returns a hash of the variables of each loop that is being run, by their names."""
    found: dict[str, list[Any]] = collections.defaultdict(list)
    for frame, number in _frames():
        for node in nodes_in(frame.f_code.co_filename):
            if (names := _variables_of(node)) and node.lineno <= number <= node.end_lineno:
                found[", ".join(names)].append(_plain_variables(frame, names))
    return {names: hash_of(values) for names, values in found.items()}
