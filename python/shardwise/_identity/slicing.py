"""Finds the statements of a function that bear on its result, which are its *slice*.

That leaves out logging and timing, whose variables may differ between two runs of one training.
"""

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

# Calls of these methods have an effect, as have those whose names end in an underscore.
_EFFECTS = ("backward", "step")
# So have assignments to the parts of arguments, and to parts with one of these names.
_TRAINED_PARTS = {
    *("data", "grad", "requires_grad", "lr", "weight_decay", "lr_scheduler", "model", "config", "p")
}
# With these arguments a callback only reports, or decides when to save and to stop.
_REPORTS = {"control", "logs", "metrics"}

# A simple statement, followed by the conditions and loops that it is under.
_Guarded = tuple[Any, ...]


class Slice(NamedTuple):
    text: str
    # The variables, attributes and texts that it names.
    names: frozenset[str]


class Slices(NamedTuple):
    # What bears on a function's result or on its effects, and whether it has any effect.
    main: Slice
    has_effect: bool
    # One for each other call, which matters only if the function that it calls has an effect.
    calls: list[Slice]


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


def _statements(node: Any, guards: tuple[ast.AST, ...] = ()) -> Iterator[_Guarded]:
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


def _targets_of(statement: Any) -> list[Any]:
    return [statement.target] if hasattr(statement, "target") else getattr(statement, "targets", [])


def _callee_of(statement: Any) -> Any:
    """Returns what a statement calls, if it is nothing but a call."""
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return statement.value.func if is_call else None


class _Slicer:
    def __init__(self, code: types.CodeType, statements: list[_Guarded]) -> None:
        self._statements = statements
        is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        # Anything may be changed through `self`, so only the attribute that is named counts.
        self._itself = {*code.co_varnames[:is_method]}
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._parameters = {*code.co_varnames[is_method : code.co_argcount]} - _REPORTS

    def _has_effect(self, statement: Any) -> bool:
        method = getattr(_callee_of(statement), "attr", "")
        if method in _EFFECTS or (method.endswith("_") and not method.endswith("__")):
            return True
        parts = [
            each
            for each in _targets_of(statement)
            if isinstance(each, ast.Attribute | ast.Subscript)
        ]
        return not _names_in(*parts).isdisjoint({*self._parameters, *_TRAINED_PARTS})

    def _changed_by(self, statement: Any) -> set[str]:
        """Returns what a statement assigns to, or the local variables whose methods it calls."""
        if isinstance(statement, ast.FunctionDef):
            return {statement.name}
        if callee := _callee_of(statement):
            return (_names_in(callee) & self._locals) - self._itself
        return _names_in(*_targets_of(statement)) - self._itself

    def _leading_to(self, ends: list[_Guarded]) -> Slice:
        kept = ends
        while True:
            nodes = [node for each in kept for node in each]
            names = _names_in(*nodes)
            more = [
                each
                for each in self._statements
                if each in ends or names & self._changed_by(each[0])
            ]
            if more == kept:
                return Slice("\n".join(map(ast.dump, nodes)), frozenset(names))
            kept = more

    def slices(self) -> Slices:
        effects = [each for each in self._statements if self._has_effect(each[0])]
        jumps = ast.Return | ast.Break | ast.Continue
        ends = [each for each in self._statements if each in effects or isinstance(each[0], jumps)]
        calls = [each for each in self._statements if _callee_of(each[0]) and each not in effects]
        return Slices(
            self._leading_to(ends), bool(effects), [self._leading_to([each]) for each in calls]
        )


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


@functools.cache
def slices_of(code: types.CodeType, file: str) -> Slices | None:
    """Returns None if there is no source. Code objects of different files may be equal."""
    functions = (each for each in nodes_in(file) if isinstance(each, ast.FunctionDef | ast.Lambda))
    found: list[Any] = [each for each in functions if _first_line(each) == code.co_firstlineno]
    bodies = (
        [ast.Return(each.body)] if isinstance(each, ast.Lambda) else each.body for each in found
    )
    statements = [each for body in bodies for node in body for each in _statements(node)]
    return _Slicer(code, statements).slices() if found else None
