"""Finds the statements of a function that bear on its result, which are its *slice*.

That leaves out logging and timing, whose variables may differ between two runs of one training.
"""

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

# A function may have its effect through these methods and attributes, and return nothing.
_EFFECTS = ("backward", "step", "clip_grad_norm_", "clip_grad_value_", "lr_scheduler")


class Slice(NamedTuple):
    text: str
    # The variables, attributes and texts that it names.
    names: frozenset[str]


@functools.cache
def _parsed(source: str) -> list[Any]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # The file is being edited.
        return []


def nodes_in(file: str) -> list[Any]:
    """Returns all nodes of a file's syntax tree, or none if its source is not to be had."""
    return _parsed("".join(linecache.getlines(file)))


def _names_in(*nodes: ast.AST) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    names = (getattr(each, field, None) for each in found for field in ("id", "attr", "value"))
    return {each for each in names if isinstance(each, str)}


def _statements(node: Any, guards: tuple[ast.AST, ...] = ()) -> Iterator[tuple[ast.AST, ...]]:
    """Yields each simple statement, followed by the conditions and loops that it is under."""
    children = list(ast.iter_child_nodes(node))
    blocks = [
        each for each in children if isinstance(each, ast.stmt | ast.excepthandler | ast.match_case)
    ]
    if not blocks or isinstance(node, ast.FunctionDef):
        yield node, *guards
        return
    guards += tuple(each for each in children if each not in blocks)
    for each in blocks:
        yield from _statements(each, guards)


def _changed_by(statement: Any, local_names: set[str]) -> set[str]:
    """Returns what a statement assigns to, or the local variables whose methods it calls."""
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        names = _names_in(statement.value.func)
        return names & {*local_names, *_EFFECTS}
    single = [statement.target] if hasattr(statement, "target") else []
    return _names_in(*getattr(statement, "targets", single))


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def slice_of(function: types.FunctionType) -> Slice | None:
    """Returns None if there is no source."""
    code = function.__code__
    functions = (
        each
        for each in nodes_in(code.co_filename)
        if isinstance(each, ast.FunctionDef | ast.Lambda)
    )
    found: list[Any] = [each for each in functions if _first_line(each) == code.co_firstlineno]
    if not found:
        return None
    bodies = (
        [ast.Return(each.body)] if isinstance(each, ast.Lambda) else each.body for each in found
    )
    statements = [each for body in bodies for node in body for each in _statements(node)]
    # Anything may be changed through `self`, so only the attribute that a statement names counts.
    local_names = {*code.co_varnames, *code.co_cellvars}
    itself = (
        {*code.co_varnames[:1]} if "." in code.co_qualname.rpartition("<locals>.")[2] else set()
    )
    needed, kept = set(_EFFECTS), None
    while True:
        earlier, kept = (
            kept,
            [
                each
                for each in statements
                if isinstance(each[0], ast.Return | ast.Break | ast.Continue)
                or needed & _changed_by(each[0], local_names) - itself
            ],
        )
        nodes = [node for each in kept for node in each]
        if kept == earlier:
            return Slice("\n".join(map(ast.dump, nodes)), frozenset(_names_in(*nodes)))
        needed |= _names_in(*nodes)
